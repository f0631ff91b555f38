"""A span's block table, as the GPU kernels and the portable pass read it."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from kvmem_core.backends.interface import Span
from kvmem_core.cache.spec import PAGE, GroupSpec


class SpanTable:
    """A span with its positions counted from its first page, which a window may have moved on."""

    def __init__(self, spec: GroupSpec, span: Span, row: int) -> None:
        self._spec = spec
        self.slots = span.slots
        self.count = span.count
        self.both_ways = span.both_ways
        self.row = row  # the index of its first token in the pass
        self.rows = slice(row, row + span.count)
        self.start = span.start - spec.first_page(span.start) * PAGE
        self.end = self.start + span.count
        self.first = spec.first_position(self.start)  # the oldest token that it reads
        self.pages = -(-self.end // PAGE)

    @cached_property
    def array(self) -> mx.array:
        """The table of the CUDA kernels: `Span` in layout.cuh, followed by the slots."""
        head = self.row, self.start, self.count, self.pages
        return mx.array(np.concatenate([head, self.slots], dtype=np.int32))

    @cached_property
    def mask(self) -> mx.array | str | None:
        """The mask for MLX's own attention, over the tokens from `first` to `end`."""
        window = self._spec.window
        if window and self.start + self.count - self.first > window:
            queries = mx.arange(self.start, self.start + self.count)
            distance = queries[:, None] - mx.arange(self.first, self.end)
            return distance < window if self.both_ways else (distance >= 0) & (distance < window)
        return "causal" if self.count > 1 and not self.both_ways else None

    def attend(
        self, queries: mx.array, dense: list[mx.array], scale: float, sinks: mx.array | None
    ) -> mx.array:
        """Run MLX's attention over this span's keys and any values, `[1, kv_heads, tokens, dim]`.

        It takes the whole pass's `[tokens, heads, 1, dim]` queries, and returns its own rows.
        """
        queries = queries[self.rows]
        many = self.count > 1
        output = mx.fast.scaled_dot_product_attention(
            queries.swapaxes(0, 2) if many else queries,
            dense[0],
            dense[0][..., : self._spec.value_dim] if self._spec.latent else dense[1],
            scale=scale,
            mask=self.mask,
            sinks=None if sinks is None else sinks.astype(queries.dtype),
        )
        return output.swapaxes(0, 2) if many else output

    def split(self, tokens: int) -> list[tuple["SpanTable", slice]]:
        """Cut the span into pieces of this many tokens, each with the part of the keys it sees."""
        if self.count <= tokens:
            return [(self, slice(None))]
        pieces = []
        for start in range(self.start, self.end, tokens):
            count = min(tokens, self.end - start)
            end = self.end if self.both_ways else start + count
            slots = self.slots[self._spec.first_page(start) : -(-end // PAGE)]
            span = Span(start, count, slots, self.both_ways)
            piece = SpanTable(self._spec, span, self.row + start - self.start)
            piece.end = piece.start + end - start
            first = self._spec.first_position(start)
            pieces.append((piece, slice(first - self.first, end - self.first)))
        return pieces

    def places(self) -> NDArray[np.int32]:
        """`slot * PAGE + offset` of each new token, in the exact pool."""
        positions = np.arange(self.start, self.end, dtype=np.int32)
        return ~self.slots[positions // PAGE] * PAGE + positions % PAGE


def span_tables(spec: GroupSpec, spans: Sequence[Span]) -> list[SpanTable]:
    """Lay a pass's spans end to end."""
    rows = itertools.accumulate((int(span.count) for span in spans), initial=0)
    return [SpanTable(spec, span, row) for span, row in zip(spans, rows, strict=False)]
