"""The device that MLX runs on."""

import os
from types import ModuleType

import mlx.core as mx
import numpy as np
import platformdirs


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
        # That check counts a process's new graph shapes, never resets, and aborts at 800.
        os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
