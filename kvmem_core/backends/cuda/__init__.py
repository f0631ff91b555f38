"""Attention and weight products on NVIDIA GPUs. docs/kernels-cuda.md explains them."""
