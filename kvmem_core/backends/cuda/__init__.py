"""Attention and weight products on NVIDIA GPUs. docs/internals/kernels-cuda.md explains them."""
