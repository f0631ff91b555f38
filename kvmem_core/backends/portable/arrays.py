"""Slots held in MLX arrays: one array for each field of each layer."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from kvmem_core.cache.spec import Field
from kvmem_core.cache.storage import Rows


def to_bytes(array: mx.array) -> mx.array:
    """`[n, ...]` of any dtype as `[n, bytes]`."""
    return array.reshape(array.shape[0], math.prod(array.shape[1:])).view(mx.uint8)


def from_bytes(rows: Rows, fields: Sequence[Field]) -> list[mx.array]:
    """Cut rows into their fields. Each array has its own buffer, so none keeps the rows alive."""
    arrays, start = [], 0
    for field in fields:
        part = mx.array(np.ascontiguousarray(rows[:, start : start + field.nbytes]))
        arrays.append(part.view(getattr(mx, field.dtype)).reshape(len(rows), *field.shape))
        start += field.nbytes
    return arrays


class ArrayStorage:
    def __init__(self, layers: int, fields: Sequence[Field]) -> None:
        self._fields = list(fields) * layers
        self._per_layer = len(fields)
        self.row_bytes = sum(field.nbytes for field in self._fields)
        self.arrays = [mx.zeros((0, *f.shape), getattr(mx, f.dtype)) for f in self._fields]

    def layer(self, index: int) -> list[mx.array]:
        return self.arrays[index * self._per_layer : (index + 1) * self._per_layer]

    def resize(self, capacity: int) -> None:
        for index, old in enumerate(self.arrays):
            new = mx.zeros((capacity, *old.shape[1:]), old.dtype)
            if kept := min(capacity, len(old)):
                # Not a slice assignment: that could return a view, which pins the old buffer.
                new[mx.arange(kept)] = old[:kept]
            mx.eval(new)
            self.arrays[index] = new

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        index = mx.array(list(sources))
        self._put(targets, [array[index] for array in self.arrays])

    def read(self, slots: Sequence[int]) -> Rows:
        index = mx.array(list(slots))
        return np.array(mx.concatenate([to_bytes(a[index]) for a in self.arrays], axis=1))

    def write(self, slots: Sequence[int], rows: Rows) -> None:
        self._put(slots, from_bytes(rows, self._fields))

    def _put(self, slots: Sequence[int], parts: list[mx.array]) -> None:
        # A pool that an unfinished operation still reads would be copied, not written in place.
        mx.eval(parts)
        index = mx.array(list(slots))
        for array, part in zip(self.arrays, parts, strict=True):
            array[index] = part
        mx.eval(self.arrays)
