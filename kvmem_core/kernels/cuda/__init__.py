"""Attention over pages on NVIDIA GPUs. docs/kernels-cuda.md says how it works."""

from kvmem_core.kernels.cuda.group import CudaKernels

__all__ = ["CudaKernels"]
