"""Attention over pages in MLX's own operations: what a Mac runs, and the others' reference."""

from collections.abc import Sequence
from typing import Literal

import mlx.core as mx
import numpy as np

from kvmem_core.backends.base import Span
from kvmem_core.backends.portable import codec
from kvmem_core.backends.portable.arrays import ArrayStorage
from kvmem_core.cache.spec import PAGE, GroupSpec

# How a decode reads packed pages: by dequantizing the layer, or in place with `gather_qmm`,
# where the query heads of one key head are the rows of one product, or a product each.
Strategy = Literal["dequantize", "grouped", "rows"]
STRATEGIES: tuple[Strategy, ...] = ("dequantize", "grouped", "rows")


class PortableKernels:
    def __init__(self, spec: GroupSpec, strategy: Strategy = "dequantize") -> None:
        self.spec = spec
        self.strategy = strategy
        self.exact = ArrayStorage(spec.layers, spec.exact_fields)
        self.packed = ArrayStorage(spec.layers, spec.packed_fields)

    def begin(self, spans: Sequence[Span]) -> "_Pass":
        return _Pass(self, spans)

    def seal(self, exact: Sequence[int], packed: Sequence[int]) -> None:
        sources, targets = mx.array(list(exact)), mx.array(list(packed))
        for layer in range(self.spec.layers):
            fields = codec.pack(self.spec, [array[sources] for array in self.exact.layer(layer)])
            for array, field in zip(self.packed.layer(layer), fields, strict=True):
                array[targets] = field
        mx.eval(self.packed.arrays)


class _Table:
    """One span's pages, sorted by kind. Built once, and used by every layer."""

    def __init__(self, spec: GroupSpec, span: Span, row: int) -> None:
        self.rows = slice(row, row + span.count)
        self.count = span.count
        base = spec.first_page(span.start) * PAGE
        # The tokens to read, counted from the start of the first page.
        self.first = spec.first_position(span.start) - base
        self.end = span.start + span.count - base
        is_packed = span.slots >= 0
        self.packed_pages = int(is_packed.sum())
        self.packed = mx.array(span.slots[is_packed])
        self.exact = mx.array(~span.slots[~is_packed])
        # Runs of pages of one kind, in token order: (is packed, from, to) within that kind.
        self.runs: list[tuple[bool, int, int]] = []
        taken = [0, 0]
        for run in np.split(is_packed, np.flatnonzero(np.diff(is_packed)) + 1):
            kind = bool(run[0])
            self.runs.append((kind, taken[kind], taken[kind] + len(run)))
            taken[kind] += len(run)
        self.mask: mx.array | str | None = "causal" if span.count > 1 else None
        if spec.window and self.end - self.first > spec.window:
            keys = np.arange(self.first, self.end)
            distance = keys[-span.count :, None] - keys
            self.mask = mx.array((distance >= 0) & (distance < spec.window))
        if span.count == 1:
            positions = np.arange(len(span.slots) * PAGE).reshape(-1, PAGE)
            visible = (positions >= self.first) & (positions < self.end)
            self.packed_visible = mx.array(visible[is_packed])
            self.exact_visible = mx.array(visible[~is_packed])


class _Pass:
    def __init__(self, kernels: PortableKernels, spans: Sequence[Span]) -> None:
        self._kernels = kernels
        self._spec = spec = kernels.spec
        self._tables: list[_Table] = []
        slots, offsets = [], []
        row = 0
        for span in spans:
            self._tables.append(_Table(spec, span, row))
            positions = np.arange(span.start, span.start + span.count, dtype=np.int32)
            slots.append(~span.slots[positions // PAGE - spec.first_page(span.start)])
            offsets.append(positions % PAGE)
            row += span.count
        self._heads = mx.arange(spec.kv_heads, dtype=mx.int32)[None]
        self._slots = mx.array(np.concatenate(slots)[:, None])
        self._offsets = mx.array(np.concatenate(offsets)[:, None])

    def append(self, layer: int, keys: mx.array, values: mx.array | None) -> None:
        for array, new in zip(self._kernels.exact.layer(layer), (keys, values), strict=False):
            assert new is not None
            array[self._slots, self._heads, self._offsets] = new.astype(array.dtype)

    def attend(
        self, layer: int, queries: mx.array, scale: float, sinks: mx.array | None = None
    ) -> mx.array:
        if sinks is not None:
            sinks = sinks.astype(queries.dtype)
        outputs = []
        for table in self._tables:
            in_place = self._kernels.strategy != "dequantize" and not self._spec.latent
            fast = in_place and table.count == 1 and table.packed_pages
            attend = self._attend_in_place if fast else self._attend_dense
            outputs.append(attend(layer, table, queries[table.rows], scale, sinks))
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)

    def fetch(self, layer: int, span: int) -> tuple[mx.array, mx.array | None]:
        dtype = getattr(mx, self._spec.dtype)
        keys, *values = self._dense(layer, self._tables[span], dtype, None)
        return keys, values[0] if values else None

    def pending(self) -> list[mx.array]:
        return list(self._kernels.exact.arrays)

    def _dense(
        self, layer: int, table: _Table, dtype: mx.Dtype, after: mx.array | None
    ) -> list[mx.array]:
        exact_slots, packed_slots = table.exact, table.packed
        if after is not None:
            # Otherwise MLX may dequantize later layers early, and hold several at once.
            exact_slots, packed_slots = mx.depends([exact_slots, packed_slots], [after])
        exact = [array[exact_slots].astype(dtype) for array in self._kernels.exact.layer(layer)]
        packed = exact
        if table.packed_pages:
            fields = [array[packed_slots] for array in self._kernels.packed.layer(layer)]
            packed = codec.unpack(self._spec, fields, dtype)
        dense = []
        for kinds in zip(exact, packed, strict=True):
            runs = [kinds[kind][low:high].swapaxes(0, 1) for kind, low, high in table.runs]
            tokens = mx.concatenate(runs, axis=1).flatten(1, 2)
            dense.append(tokens[:, table.first : table.end])
        return dense

    def _attend_dense(
        self, layer: int, table: _Table, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        keys, *rest = self._dense(layer, table, queries.dtype, queries)
        values = rest[0] if rest else keys[..., : self._spec.value_dim]
        output = mx.fast.scaled_dot_product_attention(
            queries.swapaxes(0, 1)[None],
            keys[None],
            values[None],
            scale=scale,
            mask=table.mask,
            sinks=sinks,
        )
        return output.squeeze(0).swapaxes(0, 1)  # indexing would copy

    def _attend_in_place(
        self, layer: int, table: _Table, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        spec = self._spec
        packed = self._kernels.packed.layer(layer)
        keys, values = (array[table.exact] for array in self._kernels.exact.layer(layer))
        # In the pages' dtype: a wider query would make MLX cast every scale in the pool.
        q = (queries * scale).astype(keys.dtype).reshape(1, spec.kv_heads, -1, spec.key_dim)
        index = table.packed[:, None] * spec.kv_heads + self._heads

        def product(x: mx.array, fields: list[mx.array]) -> mx.array:
            codes, scales, biases = (field.flatten(0, 1) for field in fields)
            rows = self._kernels.strategy == "rows"
            y = mx.gather_qmm(
                x[..., None, :] if rows else x,
                codes,
                scales,
                biases,
                rhs_indices=index[..., None] if rows else index,
                transpose=False,
                group_size=PAGE,
                bits=spec.bits,
            )
            return y[..., 0, :] if rows else y

        # Scores are [pages, kv heads, query heads of each, tokens], packed pages first.
        scores = mx.concatenate([product(q, packed[:3]), q @ keys.swapaxes(-1, -2)])
        visible = mx.concatenate([table.packed_visible, table.exact_visible])[:, None, None]
        scores = mx.where(visible, scores.astype(mx.float32), -mx.inf)
        total = mx.logsumexp(scores, axis=(0, 3), keepdims=True)
        if sinks is not None:
            total = mx.logaddexp(total, sinks.reshape(total.shape))
        weights = mx.exp(scores - total).astype(keys.dtype)
        values = mx.where(table.exact_visible[:, None, :, None], values, 0)
        parts = [
            product(weights[: table.packed_pages], packed[3:])[..., : spec.value_dim],
            weights[table.packed_pages :] @ values,
        ]
        output = mx.concatenate(parts).astype(mx.float32).sum(0)
        return output.reshape(1, -1, spec.value_dim).astype(queries.dtype)
