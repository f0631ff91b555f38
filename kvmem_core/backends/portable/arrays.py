"""Page pools held in MLX arrays."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from kvmem_core.backends.shared.rows import from_bytes, to_bytes
from kvmem_core.cache.spec import Field
from kvmem_core.cache.storage import Rows


class Place(NamedTuple):
    """Where a layer is in its arrays: slot `s` is row `s * stride + offset`."""

    stride: int
    offset: int


class ArrayStorage:
    """The `Storage` of pages: one array for each field of each slab of `depth` layers.

    Deep slabs make a write take few operations. Shallow ones make a resize hold little twice,
    and let a pass write one layer in place while the device still reads another.
    """

    def __init__(self, layers: int, fields: Sequence[Field], depth: int = 1) -> None:
        self._fields, self._layers, self._depth, self.capacity = fields, layers, depth, 0
        self.row_bytes = layers * sum(field.nbytes for field in fields)
        self.slabs = [range(layers)[first : first + depth] for first in range(0, layers, depth)]
        self._arrays = [
            [mx.zeros((0, *field.shape), getattr(mx, field.dtype)) for field in fields]
            for _ in self.slabs
        ]

    def layer(self, index: int) -> list[mx.array]:
        """Return the arrays that hold a layer's fields."""
        return self._arrays[index // self._depth]

    def place(self, index: int) -> Place:
        return Place(len(self.slabs[index // self._depth]), index % self._depth)

    def resize(self, capacity: int) -> None:
        try:
            self._resize(capacity)
        except Exception:
            self.capacity = min(capacity, self.capacity)
            with contextlib.suppress(Exception):  # give back what the first arrays have gained
                self._resize(self.capacity)
            raise
        self.capacity = capacity

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.put(targets, self._take(sources))

    def read(self, slots: Sequence[int]) -> Rows:
        layers = [
            mx.concatenate([to_bytes(part, len(part)) for part in parts], axis=1)
            for parts in self._take(slots)
        ]
        return np.array(mx.concatenate([to_bytes(part, len(slots)) for part in layers], axis=1))

    def write(self, slots: Sequence[int], rows: Rows) -> None:
        layers = rows.reshape(len(slots), self._layers, -1)
        self.put(slots, [from_bytes(layers[:, s.start : s.stop], self._fields) for s in self.slabs])

    def put(self, slots: Sequence[int], slabs: list[list[mx.array]]) -> None:
        """Store each slab's fields, given as `[slots * layers, ...]`."""
        # A pool that an unfinished operation still reads would be copied, not written in place.
        mx.eval(slabs)
        mx.synchronize()
        for rows, arrays, parts in zip(self._rows(slots), self._arrays, slabs, strict=True):
            for array, part in zip(arrays, parts, strict=True):
                array[rows] = part
        mx.eval(self._arrays)

    def _rows(self, slots: Sequence[int]) -> list[mx.array]:
        index = np.asarray(slots, np.int32)[:, None]
        depths = [len(slab) for slab in self.slabs]
        rows = {n: mx.array((index * n + np.arange(n, dtype=np.int32)).ravel()) for n in {*depths}}
        return [rows[depth] for depth in depths]

    def _take(self, slots: Sequence[int]) -> list[list[mx.array]]:
        slabs = zip(self._rows(slots), self._arrays, strict=True)
        return [[array[rows] for array in arrays] for rows, arrays in slabs]

    def _resize(self, capacity: int) -> None:
        # An eighth at a time: each evaluation makes the host wait, and holds its part twice.
        step = -(-len(self.slabs) // 8)
        for first in range(0, len(self.slabs), step):
            part = slice(first, first + step)
            resized = [
                [_with_rows(array, capacity * len(slab)) for array in arrays]
                for slab, arrays in zip(self.slabs[part], self._arrays[part], strict=True)
            ]
            mx.eval(resized)
            self._arrays[part] = resized


def _with_rows(array: mx.array, rows: int) -> mx.array:
    """Cut an array, or pad it with zeros."""
    if rows == len(array):
        return array
    if rows > len(array):
        return mx.concatenate([array, mx.zeros((rows - len(array), *array.shape[1:]), array.dtype)])
    # A slice would be a view, which keeps the whole old buffer alive.
    return array[mx.arange(rows)] if rows else mx.zeros((0, *array.shape[1:]), array.dtype)
