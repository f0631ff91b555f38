"""Fused attention over pages on Apple GPUs. docs/kernels-metal.md explains it."""
