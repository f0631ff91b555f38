"""Attention and weight products on Linux CPUs. docs/kernels-cpu.md explains them."""
