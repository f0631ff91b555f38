"""`GroupKernels` in MLX's own operations: any device's fallback, and the others' reference."""

import collections
import functools
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from kvmem_core.backends.base import Span
from kvmem_core.backends.portable.batched import BatchedAttention
from kvmem_core.backends.portable.dense import DenseAttention
from kvmem_core.backends.portable.pools import Attention, Method, Pools, Queries
from kvmem_core.backends.tables import SpanTable, span_tables
from kvmem_core.cache.spec import PAGE, GroupSpec

FEW_TOKENS = 8  # a decode, with its drafts
# A batched chunk holds a copy of its queries for each page. Beyond this, dequantizing is cheaper.
_BATCHED_TOKEN_PAGES = 2048


def _dequantized(pools: Pools, tables: Sequence[SpanTable], form: Queries) -> Attention:
    if len(tables) == 1:  # MLX's fused attention takes half the launches
        return DenseAttention(pools, tables[0])
    return BatchedAttention(pools, tables, form, "dequantize")


METHODS: dict[str, Method] = {
    "dequantize": _dequantized,
    "grouped": functools.partial(BatchedAttention, strategy="grouped"),
    "rows": functools.partial(BatchedAttention, strategy="rows"),
}


class PortableKernels(Pools):
    """`choose` gives the method for spans of up to `FEW_TOKENS`, once for each form of queries."""

    def __init__(
        self, spec: GroupSpec, choose: Callable[[Queries], Method] = lambda _: METHODS["dequantize"]
    ) -> None:
        super().__init__(spec)
        self.choose = functools.cache(choose)

    def begin(self, spans: Sequence[Span]) -> "_Pass":
        return _Pass(self, span_tables(self.spec, spans))


class _Pass:
    def __init__(self, kernels: PortableKernels, tables: list[SpanTable]) -> None:
        self._kernels, self._tables = kernels, tables
        places = np.concatenate([table.places() for table in tables])[:, None]
        heads = np.arange(kernels.spec.kv_heads, dtype=np.int32)
        index = np.broadcast_arrays(places // PAGE, heads, places % PAGE)
        self._index = tuple(mx.array(np.ascontiguousarray(part)) for part in index)
        self._plans: dict[Queries, tuple[list[Attention], mx.array | None]] = {}
        self._dense = functools.cache(lambda span: DenseAttention(kernels, tables[span]))
        # A layer's append is evaluated with its attention, and that with the next layer's. To wait
        # for the pools themselves would keep them in use, and the next pass would copy them.
        self._pending: list[mx.array] = []

    def append(self, layer: int, keys: mx.array, values: mx.array | None) -> None:
        self._pending = arrays = self._kernels.exact.layer(layer)
        for array, new in zip(arrays, (keys, values), strict=False):
            array[self._index] = new

    def attend(
        self, layer: int, queries: mx.array, scale: float, sinks: mx.array | None = None
    ) -> mx.array:
        form = Queries(queries.shape[1], queries.dtype)
        if form not in self._plans:
            self._plans[form] = self._plan(form)
        parts, order = self._plans[form]
        outputs = [attention(layer, queries, scale, sinks) for attention in parts]
        output = outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)
        self._pending = [output]
        return output if order is None else output[order]

    def fetch(self, layer: int, span: int) -> tuple[mx.array, mx.array | None]:
        keys, *values = self._dense(span).fetch(layer, getattr(mx, self._kernels.spec.dtype))
        self._pending = [keys, *values]
        return keys, values[0] if values else None

    def pending(self) -> list[mx.array]:
        return list(self._pending)

    def _plan(self, form: Queries) -> tuple[list[Attention], mx.array | None]:
        """Share the spans out, and find the order that puts the outputs back, if one is needed."""
        kernels, long = self._kernels, []
        batches: dict[Method, list[SpanTable]] = collections.defaultdict(list)
        for span, table in enumerate(self._tables):
            if table.count <= FEW_TOKENS:
                batches[kernels.choose(form)].append(table)
            elif table.count <= PAGE and table.count * table.pages <= _BATCHED_TOKEN_PAGES:
                batches[_chunks].append(table)
            else:
                long.append(span)
        parts = [method(kernels, tables, form) for method, tables in batches.items()]
        taken = [
            *(t for tables in batches.values() for t in tables),
            *(self._tables[s] for s in long),
        ]
        parts += map(self._dense, long)
        if taken == self._tables:
            return parts, None
        rows = np.concatenate([np.arange(t.row, t.row + t.count) for t in taken])
        return parts, mx.array(np.argsort(rows).astype(np.int32))


# Apart from the decodes, which would otherwise each repeat their query to a chunk's length.
_chunks: Method = functools.partial(_dequantized)
