"""Fused attention over pages on Apple GPUs. docs/internals/kernels-metal.md explains it."""
