"""The little of CUDA's driver that MLX does not expose."""

import ctypes
from dataclasses import dataclass
from functools import cache, partial

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

# Values of CUdevice_attribute.
_PROCESSORS, _MAJOR, _MINOR, _SHARED_PER_PROCESSOR = 16, 75, 76, 81
_INTEGRATED = 18
_PORTABLE_AND_MAPPED = 3
_RESERVED_SHARED = 1024  # what CUDA keeps of a processor's shared memory for each block


@dataclass(frozen=True)
class Device:
    capability: tuple[int, int]
    processors: int
    shared_bytes: int  # of one processor
    mma: bool  # the tensor core instructions of Ampere and later
    wgmma: bool  # those of Hopper alone
    integrated: bool = False  # it shares the host's memory, as in a DGX Spark

    def blocks_in(self, shared_bytes: int) -> int:
        """Count the blocks of this much shared memory that fit in a processor."""
        return self.shared_bytes // (shared_bytes + _RESERVED_SHARED)


@cache
def _library(keeps_gil: bool) -> ctypes.CDLL:
    return (ctypes.PyDLL if keeps_gil else ctypes.CDLL)("libcuda.so.1")


def _call(keeps_gil: bool, name: str, *arguments: object) -> None:
    if status := getattr(_library(keeps_gil), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


call = partial(_call, False)
# For a call that returns at once. It keeps the GIL, which a busy thread is slow to give back.
queue = partial(_call, True)


def _enter_context() -> None:
    """A launch makes MLX's context the current one of this thread."""
    mx.eval(mx.zeros(16))


def current_device() -> Device:
    _enter_context()
    device = ctypes.c_int()
    call("cuCtxGetDevice", ctypes.byref(device))

    def attribute(key: int) -> int:
        value = ctypes.c_int()
        call("cuDeviceGetAttribute", ctypes.byref(value), key, device)
        return value.value

    capability = attribute(_MAJOR), attribute(_MINOR)
    sizes = attribute(_PROCESSORS), attribute(_SHARED_PER_PROCESSOR)
    return Device(
        capability,
        *sizes,
        mma=capability >= (8, 0),
        wgmma=capability == (9, 0),
        integrated=bool(attribute(_INTEGRATED)),
    )


def pinned_bytes(size: int) -> NDArray[np.uint8]:
    """Host memory that kernels can use at the same address. It is never freed."""
    _enter_context()
    pointer = ctypes.POINTER(ctypes.c_uint8)()
    call("cuMemHostAlloc", ctypes.byref(pointer), ctypes.c_size_t(size), _PORTABLE_AND_MAPPED)
    return np.ctypeslib.as_array(pointer, (size,))
