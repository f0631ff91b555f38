"""A span's block table, as the GPU kernels and the portable pass read it."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from kvmem_core.backends.base import Span
from kvmem_core.cache.spec import PAGE, GroupSpec


class SpanTable:
    """Positions count from the span's first page, and `row` is its first token in the pass."""

    def __init__(self, spec: GroupSpec, span: Span, row: int) -> None:
        self.row, self.count, self.slots = row, span.count, span.slots
        self.rows = slice(row, row + span.count)
        self.start = span.start - spec.first_page(span.start) * PAGE
        self.end = self.start + span.count
        self.first = spec.first_position(self.start)
        self.pages = -(-self.end // PAGE)
        self._window = spec.window

    @cached_property
    def array(self) -> mx.array:
        """`Span` in the CUDA kernels' layout.cuh, followed by the slots."""
        head = self.row, self.start, self.count, self.pages
        return mx.array(np.concatenate([head, self.slots], dtype=np.int32))

    @cached_property
    def mask(self) -> mx.array | str | None:
        """For MLX's own attention, over the tokens from `first` to `end`."""
        if self._window and self.end - self.first > self._window:
            distance = mx.arange(self.start, self.end)[:, None] - mx.arange(self.first, self.end)
            return (distance >= 0) & (distance < self._window)
        return "causal" if self.count > 1 else None

    def places(self) -> NDArray[np.int32]:
        """`slot * PAGE + offset` of each new token, in the exact pool."""
        positions = np.arange(self.start, self.end, dtype=np.int32)
        return ~self.slots[positions // PAGE] * PAGE + positions % PAGE


def span_tables(spec: GroupSpec, spans: Sequence[Span]) -> list[SpanTable]:
    """Lay a pass's spans end to end."""
    rows = itertools.accumulate((int(span.count) for span in spans), initial=0)
    return [SpanTable(spec, span, row) for span, row in zip(spans, rows, strict=False)]
