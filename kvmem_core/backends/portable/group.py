"""`GroupKernels` in MLX's own operations: any device's fallback, and the others' reference."""

import collections
import functools
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from kvmem_core.backends import device
from kvmem_core.backends.interface import Span
from kvmem_core.backends.portable import lone
from kvmem_core.backends.portable.batched import BatchedAttention
from kvmem_core.backends.portable.dense import DenseAttention
from kvmem_core.backends.portable.pools import Attention, Method, Pools, Queries
from kvmem_core.backends.shared.tables import SpanTable, span_tables
from kvmem_core.cache.spec import PAGE, GroupSpec

FEW_TOKENS = 8  # a decode, with its drafts
# A batched chunk holds a copy of its queries for each page. Beyond this, dequantizing is cheaper.
_BATCHED_TOKEN_PAGES = 2048


def _dequantized(pools: Pools, tables: Sequence[SpanTable], form: Queries) -> Attention:
    if len(tables) > 1:
        return BatchedAttention(pools, tables, form, "dequantize")
    fuses = device.kind() != "cpu" and lone.suits(pools.spec, tables[0])
    return (lone.LoneAttention if fuses else DenseAttention)(pools, tables[0])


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


def _append_index(spec: GroupSpec, tables: Sequence[SpanTable]) -> tuple[object, ...]:
    """Index an exact pool by the places of a pass's `[tokens, kv_heads, 1]`."""
    slots, offsets = np.divmod(np.concatenate([table.places() for table in tables]), PAGE)
    if len(slots) == 1:  # a slice takes half the operations
        slot, offset = int(slots[0]), int(offsets[0])
        return slice(slot, slot + 1), slice(None), slice(offset, offset + 1)
    heads = np.arange(spec.kv_heads, dtype=np.int32)[:, None]
    index = np.broadcast_arrays(slots[:, None, None], heads, offsets[:, None, None])
    return tuple(mx.array(np.ascontiguousarray(part)) for part in index)


def _rows(x: mx.array) -> mx.array:
    return x if x.ndim == 4 else mx.expand_dims(x, 2)


class _Pass:
    def __init__(self, kernels: PortableKernels, tables: list[SpanTable]) -> None:
        self._kernels, self._tables = kernels, tables
        self._index = _append_index(kernels.spec, tables)
        self._plans: dict[Queries, tuple[list[Attention], mx.array | None]] = {}
        self._dense = functools.cache(lambda span: DenseAttention(kernels, tables[span]))
        # A layer's append is evaluated with its attention, and that with the next layer's. To wait
        # for the pools themselves would keep them in use, and the next pass would copy them.
        self._pending: list[mx.array] = []

    def append(self, layer: int, keys: mx.array, values: mx.array | None) -> None:
        self._pending = arrays = self._kernels.exact.layer(layer)
        for array, new in zip(arrays, [keys] if values is None else [keys, values], strict=False):
            array[self._index] = _rows(new)

    def attend(
        self, layer: int, queries: mx.array, scale: float, sinks: mx.array | None = None
    ) -> mx.array:
        form = Queries(queries.shape[1], queries.dtype)
        if form not in self._plans:
            self._plans[form] = self._plan(form)
        parts, order = self._plans[form]
        rows = _rows(queries)
        outputs = [attention(layer, rows, scale, sinks) for attention in parts]
        output = outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)
        self._pending = [output]
        output = output if order is None else output[order]
        return output if rows is queries else output.squeeze(2)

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
            if table.both_ways:
                long.append(span)
            elif table.count <= FEW_TOKENS:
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
