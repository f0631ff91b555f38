"""Attention and weight products on Linux CPUs. docs/internals/kernels-cpu.md explains them."""
