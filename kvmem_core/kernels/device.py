"""What this machine offers: which kernels to run, and how much memory to plan on."""

import contextlib
import os
from pathlib import Path

import mlx.core as mx
import platformdirs

from kvmem_core.cache.spec import GroupSpec
from kvmem_core.errors import InvalidRequestError
from kvmem_core.kernels.base import GroupKernels
from kvmem_core.kernels.portable import PortableKernels

_FREED_BUFFER_BYTES = 2 << 30


def kind() -> str:
    """One of metal, cuda and cpu."""
    if mx.default_device().type != mx.gpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def choose_kernels(requested: str | None) -> str:
    best = "cuda" if kind() == "cuda" else "portable"
    if kind() == "cpu" and os.uname().sysname == "Linux":
        best = "cpu"
    if requested not in (None, "portable", best):
        raise InvalidRequestError(
            f"the {requested} kernels cannot run here, where MLX uses its {kind()} device"
        )
    return requested or best


def make_kernels(name: str, spec: GroupSpec) -> GroupKernels:
    if name == "cpu":
        from kvmem_core.kernels.cpu import CpuKernels

        return CpuKernels(spec)
    if name == "cuda":
        from kvmem_core.kernels.cuda import CudaKernels

        return CudaKernels(spec)
    return PortableKernels(spec)


def prepare() -> None:
    if kind() == "cuda":
        # MLX's default is a temporary folder, and some kernels take a minute to compile.
        compiled = platformdirs.user_cache_path("kvmem-kernels") / mx.__version__
        os.environ.setdefault("MLX_PTX_CACHE_DIR", str(compiled))
        # It counts a process's new graph shapes, never resets, and aborts at 800.
        os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
    # MLX keeps freed buffers, and with ever-changing shapes they would fill the device.
    if (previous := mx.set_cache_limit(_FREED_BUFFER_BYTES)) < _FREED_BUFFER_BYTES:
        mx.set_cache_limit(previous)


def usable_memory() -> int:
    """Bytes for weights and cache together, leaving room for activations and other programs."""
    if kind() == "cpu":
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with contextlib.suppress(OSError, ValueError):  # a container's limit
            total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return total // 2
    info = mx.device_info()
    names = ("max_recommended_working_set_size", "free_memory", "total_memory", "memory_size")
    return int(0.85 * next(info[name] for name in names if name in info))
