"""Attention for a lone span or a long chunk: its layer is dequantized for MLX's fused attention."""

import mlx.core as mx
import numpy as np

from kvmem_core.backends.portable import codec
from kvmem_core.backends.portable.pools import Pools
from kvmem_core.backends.shared.tables import SpanTable


class DenseAttention:
    def __init__(self, pools: Pools, table: SpanTable) -> None:
        self._pools, self._table = pools, table
        is_packed = table.slots >= 0
        self._packed, self._exact = table.slots[is_packed], mx.array(~table.slots[~is_packed])
        # Runs of pages of one kind, in token order: (is packed, from, to) within that kind.
        self._runs: list[tuple[bool, int, int]] = []
        taken = [0, 0]
        for run in np.split(is_packed, np.flatnonzero(np.diff(is_packed)) + 1):
            kind = bool(run[0])
            self._runs.append((kind, taken[kind], taken[kind] + len(run)))
            taken[kind] += len(run)

    def __call__(
        self, layer: int, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        dense = [array[None] for array in self.fetch(layer, queries.dtype, after=queries)]
        return self._table.attend(queries, dense, scale, sinks)

    def fetch(self, layer: int, dtype: mx.Dtype, after: mx.array | None = None) -> list[mx.array]:
        """Dequantize the span's keys and any values, as `[kv_heads, tokens, dim]`."""
        pools, table = self._pools, self._table
        stride, offset = pools.packed.place(layer)
        slots, rows = self._exact, mx.array(self._packed * stride + offset)
        if after is not None:
            # Otherwise MLX may dequantize later layers early, and hold several at once.
            slots, rows = mx.depends([slots, rows], [after])
        packed = exact = [array[slots].astype(dtype) for array in pools.exact.layer(layer)]
        if len(rows):
            packed = codec.unpack(pools.spec, [a[rows] for a in pools.packed.layer(layer)], dtype)
        dense = []
        for kinds in zip(exact, packed, strict=True):
            runs = [kinds[kind][low:high].swapaxes(0, 1) for kind, low, high in self._runs]
            dense.append(mx.concatenate(runs, axis=1).flatten(1, 2)[:, table.first : table.end])
        return dense
