"""Attention over pages in MLX operations, on any device: docs/internals/kernels-portable.md."""
