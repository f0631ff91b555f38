"""`GroupKernels` on the CPU: page tables and plans of tasks, for the compiled kernels to run."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from kvmem_core.backends.cpu import flash, formats, pages, tiles
from kvmem_core.backends.cpu.host import (
    FLOAT32,
    Bytes,
    Floats,
    blank,
    like,
    scratch,
    to_floats,
    to_mlx,
)
from kvmem_core.backends.cpu.memory import HostStorage
from kvmem_core.backends.cpu.replay.symbols import Given, Variable
from kvmem_core.backends.cpu.threads import THREADS, launch
from kvmem_core.backends.cpu.vectors import DTYPES
from kvmem_core.backends.interface import Array, Span
from kvmem_core.cache.spec import ITEM_BYTES, PAGE, GroupSpec

BLOCK_ROWS = 192  # queries that share one decoding of a page
# A context is split by its own span's shape alone, so that neither the rest of the batch nor
# the number of threads can change a result.
SPLIT_PAGES = 6  # the fewest pages worth a task
SPAN_TASKS = 24  # a span with this many tasks is split no further


class CpuKernels:
    def __init__(self, spec: GroupSpec) -> None:
        self.spec = spec
        self.exact = HostStorage(spec.exact_bytes)
        self.packed = HostStorage(spec.packed_bytes)
        packs, form = spec.bits < 16, formats.Paged(spec.bits)
        self.layout = pages.Layout(
            kv_heads=spec.kv_heads,
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            value_groups=spec.padded_value_dim // PAGE,
            dtype=DTYPES.index(spec.dtype),
            item=ITEM_BYTES[spec.dtype],
            bits=spec.bits,
            window=spec.window or 0,
            latent=spec.latent,
            exact_layer=spec.exact_bytes // spec.layers,
            packed_layer=spec.packed_bytes // spec.layers,
            width=-(-max(spec.key_dim, spec.value_dim) // PAGE) * PAGE,
            multiply=tiles.multiplier(formats.Dense("float32")).address,
            multiply_packed=tiles.multiplier(form).address if packs else 0,
            expand=tiles.expander(form).address if packs else 0,
        )
        self.record = np.array(self.layout, np.int64)

    def begin(self, spans: Sequence[Span]) -> "_Pass":
        return _Pass(self, spans)

    def taped(self, real: Given) -> "_TapedPass":
        return _TapedPass(self, real)

    def seal(self, exact: Sequence[int], packed: Sequence[int]) -> None:
        spec, size = self.spec, pages.scratch_bytes(self.layout)
        pairs = np.stack([self.exact.addresses(exact), self.packed.addresses(packed)], axis=1)
        count, cost = len(pairs) * spec.layers * spec.kv_heads, 16 * len(pairs) * spec.exact_bytes
        memory = scratch(THREADS * size)
        launch(pages.seal, count, cost, self.record, spec.layers, pairs, memory, size)


class _Plan(NamedTuple):
    """Attention's arguments, but for those that differ between layers."""

    tasks: NDArray[np.int64]
    task_count: int
    cost: int
    merges: NDArray[np.int64]  # the first task of each block of queries
    merge_count: int
    merge_cost: int
    table: NDArray[np.int64]
    partials: Bytes
    memory: Bytes
    thread_bytes: int


class _Launches(abc.ABC):
    """A pass's launches, whether they run or are taped."""

    def __init__(self, kernels: CpuKernels, tokens: int) -> None:
        self._kernels, self._spec, self._tokens = kernels, kernels.spec, tokens

    @abc.abstractmethod
    def places(self) -> Any:
        """Each new token's page, and its place there."""

    @abc.abstractmethod
    def plan(self, sharing: int) -> _Plan: ...

    def append(self, layer: int, keys: Array, values: Array | None) -> None:
        spec = self._spec
        keys = self._checked(layer, keys, spec.kv_heads, spec.key_dim)
        values = 0 if spec.latent else self._checked(layer, values, spec.kv_heads, spec.value_dim)
        work = self._kernels.record, layer, self.places(), keys, values
        launch(pages.append, self._tokens, 32 * keys.size, *work)

    def attend(self, layer: int, queries: Array, scale: float, sinks: Array | None = None) -> Array:
        spec, record = self._spec, self._kernels.record
        sharing = queries.shape[1] // spec.kv_heads
        heads = sharing * spec.kv_heads
        q = self._checked(layer, queries, heads, spec.key_dim)
        p = self.plan(sharing)
        logits = 0 if sinks is None else to_floats(sinks).reshape(heads)
        out = blank((len(q), heads, spec.value_dim), queries)
        work = p.tasks, p.table, q, sharing, float(scale), p.partials, p.memory, p.thread_bytes
        launch(flash.attend, p.task_count, p.cost, record, layer, *work)
        work_left = p.merges, sharing, p.partials, logits, out
        launch(flash.merge, p.merge_count, p.merge_cost, record, *work_left)
        return like(out, queries)

    def pending(self) -> list[mx.array]:
        return []

    def _checked(self, layer: int, array: Array, heads: int, dim: int) -> Floats:
        # The kernels check no bounds.
        if not 0 <= layer < self._spec.layers:
            raise IndexError(f"layer {layer} is not one of the group's {self._spec.layers}")
        if array.shape != (shape := (self._tokens, heads, dim)):
            raise ValueError(f"expected an array of shape {shape}, not {array.shape}")
        return to_floats(array)


class _TapedPass(_Launches):
    """Each replay takes its tables from the real pass that it is given."""

    def __init__(self, kernels: CpuKernels, real: Given) -> None:
        super().__init__(kernels, real.shape[0])
        self._tape, self._real = real.tape, real.read

    def places(self) -> Variable:
        real = self._real
        return self._tape.variables((real, "places"), 1, lambda step: [real(step).places()])[0]

    def plan(self, sharing: int) -> _Plan:
        real, count = self._real, len(_Plan._fields)
        found = self._tape.variables((real, sharing), count, lambda step: real(step).plan(sharing))
        return _Plan._make(found)

    def fetch(self, layer: int, span: int) -> NoReturn:
        raise TypeError("a taped step has no keys to show")


class _Pass(_Launches):
    def __init__(self, kernels: CpuKernels, spans: Sequence[Span]) -> None:
        super().__init__(kernels, sum(span.count for span in spans))
        spec = kernels.spec
        self._plans: dict[int, _Plan] = {}
        self._both_ways = [span.both_ways for span in spans]
        slots = np.concatenate([span.slots for span in spans])
        is_packed = slots >= 0
        self._table = np.empty(len(slots), np.int64)
        self._table[is_packed] = kernels.packed.addresses(slots[is_packed]) + pages.PACKED
        self._table[~is_packed] = kernels.exact.addresses(~slots[~is_packed])
        # Positions count from the start of the table, which has each span's pages in turn.
        self._spans: list[range] = []
        page = 0
        for span in spans:
            start = int(span.start + (page - spec.first_page(span.start)) * PAGE)
            self._spans.append(range(start, start + span.count))
            page += len(span.slots)
            if start + span.count > page * PAGE:
                raise ValueError("a span has fewer pages than its tokens need")
        positions = np.concatenate([np.arange(span.start, span.stop) for span in self._spans])
        self._places = np.stack([self._table[positions // PAGE], positions % PAGE], axis=1)
        if is_packed[positions // PAGE].any():
            raise ValueError("new tokens must fall in exact pages")
        # For each span, the oldest position that it reads.
        self._firsts = [
            new.start - int(span.start - spec.first_position(span.start))
            for span, new in zip(spans, self._spans, strict=True)
        ]

    def places(self) -> NDArray[np.int64]:
        return self._places

    def plan(self, sharing: int) -> _Plan:
        if sharing not in self._plans:
            self._plans[sharing] = self._plan(sharing)
        return self._plans[sharing]

    def fetch(self, layer: int, span: int) -> tuple[mx.array, mx.array | None]:
        spec, layout = self._spec, self._kernels.layout
        layer = range(spec.layers)[layer]
        first, end = self._firsts[span], self._spans[span].stop
        table = self._table[first // PAGE : -(-end // PAGE)]
        shape = spec.kv_heads, len(table) * PAGE, layout.width
        keys = np.empty(shape, FLOAT32)
        values = keys if spec.latent else np.empty(shape, FLOAT32)
        size = pages.scratch_bytes(layout)
        work = layer, table, len(table), keys, values, scratch(THREADS * size), size
        launch(pages.fetch, spec.kv_heads * len(table), 32 * keys.size, self._kernels.record, *work)
        tokens, dtype = slice(first % PAGE, first % PAGE + end - first), getattr(mx, spec.dtype)
        return (
            to_mlx(keys[:, tokens, : spec.key_dim]).astype(dtype),
            None if spec.latent else to_mlx(values[:, tokens, : spec.value_dim]).astype(dtype),
        )

    def _plan(self, sharing: int) -> _Plan:
        spec, layout = self._spec, self._kernels.layout
        tasks: list[flash.Task] = []
        merges = []
        token = partial = cost = most = 0
        for span, oldest, both_ways in zip(self._spans, self._firsts, self._both_ways, strict=True):
            reach = span.stop if both_ways else 0
            blocks = _divide(span, -(-len(span) // max(1, BLOCK_ROWS // sharing)))
            wanted = -(-SPAN_TASKS // (len(blocks) * spec.kv_heads))
            for head in range(spec.kv_heads):
                for block in blocks:
                    first = max(oldest, spec.first_position(block.start))
                    context = range(first // PAGE, -(-max(block.stop, reach) // PAGE))
                    splits = max(1, min(wanted, len(context) // SPLIT_PAGES))
                    row = token + block.start - span.start
                    queries = row, len(block), block.start, reach, head
                    rows = len(block) * sharing
                    merges.append(len(tasks))
                    for part in _divide(context, splits):
                        tasks.append(flash.Task(*queries, part.start, part.stop, partial, splits))
                        partial += rows
                    cost += (rows + 8) * len(context) * PAGE * (spec.key_dim + spec.value_dim)
                    most = max(most, rows)
            token += len(span)
        table = np.array(tasks, np.int64)
        size = pages.scratch_bytes(layout) + 4 * most * (PAGE + layout.width)
        partial_bytes = partial * flash.partial_bytes(layout)
        memory = scratch(THREADS * size + partial_bytes)
        merging = table[merges], len(merges), 4 * partial_bytes
        room = memory[THREADS * size :], memory, size
        return _Plan(table, len(table), cost, *merging, self._table, *room)


def _divide(whole: range, parts: int) -> list[range]:
    return [whole[len(whole) * i // parts : len(whole) * (i + 1) // parts] for i in range(parts)]
