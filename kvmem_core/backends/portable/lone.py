"""Attention for one sequence's decode on a GPU, in few launches.

One elementwise kernel dequantizes a layer's keys straight into the layout of MLX's fused
attention, and takes the exact pages in on its way. Another does the values.
"""

import mlx.core as mx
import numpy as np

from kvmem_core.backends.portable.pools import Pools
from kvmem_core.backends.shared.compiled import compiled
from kvmem_core.backends.shared.tables import SpanTable
from kvmem_core.cache.spec import PAGE, GroupSpec

_MOST_EXACT = 2  # the first page and the open one. Each other count would be compiled anew.
_AHEAD_BYTES = 64 << 20  # of packed pages, which are gathered for several layers at once


def suits(spec: GroupSpec, table: SpanTable) -> bool:
    exact = int((table.slots < 0).sum())
    whole_groups = spec.latent or spec.value_dim == spec.padded_value_dim
    whole_words = spec.key_dim % 4 == 0  # the scales are gathered in 64 bits
    return whole_groups and whole_words and exact <= _MOST_EXACT and exact < len(table.slots)


class LoneAttention:
    """Its arrays are `[1, heads, pages]`, and then three axes for a page.

    Those of keys are words, the codes of a word, and channels. Those of values are groups, words,
    and the codes of a word.
    """

    def __init__(self, pools: Pools, table: SpanTable) -> None:
        self._pools, self._table, spec = pools, table, pools.spec
        is_exact = table.slots < 0
        self._exact, self._packed = (~table.slots[is_exact]).tolist(), table.slots.clip(0)
        self._kinds = mx.array((is_exact.cumsum() * is_exact).astype(np.int32).reshape(-1, 1, 1, 1))
        shifts, words = np.arange(0, 32, spec.bits, dtype=np.uint32), PAGE * spec.bits // 32
        self._shifts = mx.array(shifts[:, None]), mx.array(shifts)
        # A page of values has as many groups as a token has channels.
        self._pages = (words, len(shifts), spec.key_dim), (spec.value_dim, words, len(shifts))
        self._gathered: dict[int, tuple[mx.array, ...]] = {}

    def __call__(
        self, layer: int, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        spec, table, dense = self._pools.spec, self._table, []
        if layer not in self._gathered:
            self._gather(layer, after=queries)
        packed = self._gathered.pop(layer)
        splice = compiled(_splice, (spec, len(self._packed), queries.dtype))
        for n, pool in enumerate(self._pools.exact.layer(layer)):
            pages = pool.reshape(-1, spec.kv_heads, 1, *self._pages[n])
            exact = [pages[slot : slot + 1] for slot in self._exact]
            whole = splice(*packed[3 * n : 3 * n + 3], self._shifts[n], self._kinds, exact)
            whole = whole.reshape(1, spec.kv_heads, -1, pool.shape[-1])
            dense.append(whole[:, :, table.first : table.end])
        return table.attend(queries, dense, scale, sinks)

    def _gather(self, layer: int, after: mx.array) -> None:
        """Gather the packed pages of a layer, and of the next ones that share its arrays."""
        spec, storage, pages = self._pools.spec, self._pools.packed, len(self._packed)
        stride, offset = storage.place(layer)
        most = max(1, _AHEAD_BYTES * spec.layers // (pages * spec.packed_bytes))
        offsets = np.arange(offset, stride, dtype=np.int32)[:most, None]
        # Otherwise MLX may gather all layers early, and hold them at once.
        rows = mx.depends(mx.array(self._packed * stride + offsets), [after])
        lead, columns = (len(offsets), pages, spec.kv_heads), []
        for n, field in enumerate(storage.layer(layer)):
            # A GPU gathers item by item, and divides for each axis.
            taken = field.flatten(1).view(mx.uint64)[rows].view(field.dtype)
            if n < 3:
                taken = taken.reshape(*lead, spec.key_dim, -1, 1).transpose(0, 2, 1, 4, 5, 3)
            else:
                taken = taken.reshape(*lead, spec.value_dim, -1, 1).swapaxes(1, 2)
            columns.append(mx.split(taken, len(offsets)))
        self._gathered = dict(enumerate(zip(*columns, strict=True), layer))


def _splice(
    shape: tuple[GroupSpec, int, mx.Dtype],
    words: mx.array,
    scales: mx.array,
    biases: mx.array,
    shifts: mx.array,
    kinds: mx.array,
    exact: list[mx.array],
) -> mx.array:
    """Dequantize pages of kind 0. One of kind `n` is the `n`th exact page."""
    spec, _, dtype = shape
    codes = ((words >> shifts) & (2**spec.bits - 1)).astype(mx.float32)
    result = (codes * scales + biases).astype(dtype)
    for kind, page in enumerate(exact, 1):
        result = mx.where(kinds == kind, page.astype(dtype), result)
    return result
