"""Converting between MLX arrays and the rows of bytes that are stored."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from kvmem_core.cache.spec import Field
from kvmem_core.cache.storage import Rows


def to_bytes(array: mx.array, rows: int) -> mx.array:
    """View an array of any dtype as `[rows, bytes]`."""
    return array.reshape(rows, array.size // max(rows, 1)).view(mx.uint8)


def from_bytes(rows: Rows, fields: Sequence[Field]) -> list[mx.array]:
    """Cut `[..., bytes]` into its fields, each `[n, *shape]` in a buffer of its own."""
    arrays = []
    start = 0
    for field in fields:
        part = mx.array(np.ascontiguousarray(rows[..., start : start + field.nbytes]))
        shape = math.prod(rows.shape[:-1]), *field.shape
        arrays.append(part.view(getattr(mx, field.dtype)).reshape(shape))
        start += field.nbytes
    return arrays
