"""Attention over pages in MLX operations, on any device. docs/kernels-portable.md explains it."""
