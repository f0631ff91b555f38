"""What this machine offers: MLX's device, and how much memory to plan on."""

import contextlib
import os
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import platformdirs
import psutil

_FREED_BUFFER_BYTES = 2 << 30


class UsableMemory(NamedTuple):
    """Bytes for weights and caches together, leaving room for activations and other programs."""

    planned: int  # on an otherwise idle machine
    free: int  # at this moment


def kind() -> str:
    """Name MLX's default device: metal, cuda or cpu."""
    if mx.default_device().type != mx.gpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def chip() -> str:
    """Name the processor that MLX runs on, such as "Apple M2 Pro"."""
    return str(mx.device_info().get("device_name") or kind())


def array_library() -> ModuleType:
    """Return the module to sample with: NumPy on a CPU, where MLX sorts and reduces slowly."""
    return np if kind() == "cpu" else mx


def prepare() -> None:
    """Change the MLX defaults that a long-lived process cannot run with."""
    if kind() == "cuda":
        # MLX's default is a temporary folder, and some kernels take a minute to compile.
        compiled = platformdirs.user_cache_path("kvmem-kernels") / mx.__version__
        os.environ.setdefault("MLX_PTX_CACHE_DIR", str(compiled))
        # It counts a process's new graph shapes, never resets, and aborts at 800.
        os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
    # MLX keeps freed buffers, and with ever-changing shapes they would fill the device.
    if (previous := mx.set_cache_limit(_FREED_BUFFER_BYTES)) < _FREED_BUFFER_BYTES:
        mx.set_cache_limit(previous)


def usable_memory() -> UsableMemory:
    """Measure the default device's memory."""
    if kind() == "cuda":
        free = int(0.85 * mx.device_info()["free_memory"])
        return UsableMemory(free, free)
    host = psutil.virtual_memory()
    free = int(0.85 * host.available)
    if kind() == "metal":
        return UsableMemory(int(0.85 * mx.device_info()["max_recommended_working_set_size"]), free)
    total = host.total
    with contextlib.suppress(OSError, ValueError):  # a container's limit
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return UsableMemory(total // 2, free)
