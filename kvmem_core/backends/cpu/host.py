"""Activations in NumPy's memory, and their way to and from MLX."""

import threading
from collections.abc import Callable
from typing import Any, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from kvmem_core.backends.cpu.replay.symbols import Symbol
from kvmem_core.backends.interface import Array

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

FLOAT32 = np.dtype(np.float32)
_dtype_of = vars(np.ndarray)["dtype"].__get__


def _widening(operator: Callable[[Any, Any], Any]) -> Any:
    """Let an operand be one of the model's own arrays: NumPy cannot read bfloat16."""
    return lambda x, y: operator(x, to_floats(y) if isinstance(y, mx.array) else y)


class HostArray(np.ndarray):
    """An array that model code can take for an `mx.array`. `np.asarray` gives a plain view."""

    __add__, __iadd__ = _widening(np.ndarray.__add__), _widening(np.ndarray.__iadd__)
    __mul__, __imul__ = _widening(np.ndarray.__mul__), _widening(np.ndarray.__imul__)

    @property
    def dtype(self) -> Any:
        # Model code hands this to MLX's casts and constructors.
        name = _dtype_of(self).name
        return getattr(mx, "bool_" if name == "bool" else name)

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        if not isinstance(dtype, mx.Dtype):
            return np.asarray(self).astype(dtype, *args, **options)
        return self if dtype == self.dtype else to_mlx(self).astype(dtype)

    def flatten(self, start_axis: int = 0, end_axis: int = -1) -> Any:  # type: ignore[override]
        return self.reshape(*self.shape[:start_axis], -1, *self.shape[end_axis:][1:])

    def moveaxis(self, source: int, destination: int) -> Any:
        return np.moveaxis(self, source, destination)

    def mean(self, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        return np.asarray(np.asarray(self).mean(*args, **options)).view(HostArray)

    @property
    def at(self) -> "_At":
        return _At(self)

    def __matmul__(self, other: Any) -> Any:  # type: ignore[override]
        # Not `np.matmul`: BLAS's threads would go on spinning against the kernels' own.
        other = np.asarray(other) if isinstance(other, HostArray) else to_floats(other)
        return np.einsum("...ij,...jk->...ik", np.asarray(self), other).view(HostArray)

    def __repr__(self) -> str:
        return f"HostArray({np.asarray(self)})"

    __str__ = __repr__


class _At:
    def __init__(self, array: HostArray, index: Any = ...) -> None:
        self._array, self._index = array, index

    def __getitem__(self, index: Any) -> "_At":
        return _At(self._array, index)

    def multiply(self, factor: Any) -> HostArray:
        result = self._array.copy(order="K")
        result[self._index] *= factor
        return result


def to_floats(x: Array) -> Floats:
    """Contiguous float32, without a copy where it is that already."""
    if isinstance(x, Symbol):
        return cast(Floats, x.tape.contiguous(x))
    if isinstance(x, mx.array) and x.dtype != mx.float32:
        x = x.astype(mx.float32)
    return np.ascontiguousarray(x, FLOAT32)


def to_mlx(x: Array) -> mx.array:
    return mx.array(np.ascontiguousarray(x).reshape(x.shape)) if isinstance(x, np.ndarray) else x


def blank(shape: tuple[int, ...], source: Array) -> HostArray:
    """Room for a result that comes from `source`."""
    if isinstance(source, Symbol):
        return cast(HostArray, source.tape.blank(shape))
    return HostArray(shape, FLOAT32)


def like(result: HostArray, source: Array) -> Array:
    """The result as the kind of array that `source` is."""
    if isinstance(source, Symbol):
        return result
    if isinstance(source, np.ndarray):
        return result if isinstance(source, HostArray) else np.asarray(result)
    return to_mlx(result).astype(source.dtype)


class _Scratch(threading.local):
    def __init__(self) -> None:
        self.memory: Bytes = np.empty(0, np.uint8)


_scratch = _Scratch()


def scratch(size: int) -> Bytes:
    """Aligned memory, of this size or more, that every operation of this thread may overwrite."""
    if size > len(_scratch.memory):
        memory = np.zeros(size + 64, np.uint8)
        _scratch.memory = memory[-memory.ctypes.data % 64 :]
    return _scratch.memory
