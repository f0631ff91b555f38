"""Kernels for Linux CPUs, compiled by Numba. `docs/kernels-cpu.md` says how they work."""

from kvmem_core.kernels.cpu.group import CpuKernels

__all__ = ["CpuKernels"]
