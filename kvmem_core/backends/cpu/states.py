"""Recurrent layers on the CPU: the convolution and the scan, for a ragged batch."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from kvmem_core.backends.cpu.emit import LANES
from kvmem_core.backends.cpu.host import blank, like, to_floats
from kvmem_core.backends.cpu.jit import Kernel, record
from kvmem_core.backends.cpu.memory import mapped
from kvmem_core.backends.cpu.replay.symbols import Given
from kvmem_core.backends.cpu.threads import launch
from kvmem_core.backends.cpu.vectors import fma, get_float, load, put_float, splat, store, total
from kvmem_core.backends.cpu.vectors import real as from_word
from kvmem_core.backends.interface import Array, Rule, StateSpan, filter_table
from kvmem_core.backends.shared.buffers import BufferStates, Lease
from kvmem_core.cache.spec import Field
from kvmem_core.cache.storage import Rows

_BLOCK_ROWS = 32  # of a head's state: they stay in the first-level cache while a chunk passes


class _Token(NamedTuple):
    """A row of `BufferStates.table`."""

    origin: int
    target: int
    place: int
    saves: int
    span_first: int
    span_count: int


_read_token = record(_Token)


@Kernel
def _convolve(
    row: int, thread: int, table: int, offset: int, x: int, width: int, taps: int, weight: int,
    out: int,
) -> None:  # fmt: skip
    """`weight` is a `filter_table`."""
    token, stride, to = _read_token(table, row), 4 * width, out + 4 * row * width
    for i in range(0, width, LANES):
        store(to, i, load(weight + taps * stride, i))
    for tap in range(taps):
        back = taps - 1 - tap
        source = x + (row - back) * stride
        if back > token.place:
            source = token.origin + offset + (tap + token.place) * stride if token.origin else 0
        kept = token.target + offset + (tap - 1) * stride if token.saves and tap else 0
        for i in range(0, width, LANES):
            value = load(source, i) if source else splat(0.0)
            store(to, i, fma(value, load(weight + tap * stride, i), load(to, i)))
            if kept:
                store(kept, i, value)


_WIDTH, _DELTA = 0, False  # each variant is compiled with its own, so that its loops unroll


def _scan(
    index: int, thread: int, table: int, offset: int, heads: int, sharing: int, rows: int,
    q: int, k: int, v: int, rate: int, gate: int, constants: int, low: int, high: int, out: int,
) -> None:  # fmt: skip
    """A task is some rows of one head of one span. `constants` is the `Rule`'s table."""
    blocks = -(-rows // _BLOCK_ROWS)
    span, head = _read_token(table, index // blocks // heads), index // blocks % heads
    if not span.span_count:  # a tape has tasks for each token
        return
    first = index % blocks * _BLOCK_ROWS
    count, base = min(_BLOCK_ROWS, rows - first), offset + 4 * (head * rows + first) * _WIDTH
    start, skip = _read_token(table, span.span_first), get_float(constants, 3 * head + 2)
    source = start.origin if start.origin else start.target
    for i in range(0, 0 if start.origin else count * _WIDTH, LANES):
        store(source + base, i, splat(0.0))
    for token in range(span.span_first, span.span_first + span.span_count):
        at, target = token * heads + head, _read_token(table, token).target
        step = get_float(rate, at) + get_float(constants, 3 * head + 1)
        step = max(step, 0.0) + math.log1p(math.exp(-abs(step)))
        step = min(max(step, from_word(low)), from_word(high))
        decay = np.float32(math.exp(get_float(constants, 3 * head) * step))
        gain = np.float32(1 / (1 + math.exp(-get_float(gate, at))) if _DELTA else step)
        keys, queries = k + 4 * (at // sharing) * _WIDTH, q + 4 * (at // sharing) * _WIDTH
        values, results = v + 4 * (at * rows + first), out + 4 * (at * rows + first)
        # The changes wait in the results' place. In loops of their own, rows overlap better.
        for row in range(count):
            known = splat(0.0)
            for i in range(0, _WIDTH if _DELTA else 0, LANES):
                known = fma(load(source + base, row * _WIDTH + i), load(keys, i), known)
            value = get_float(values, row)
            put_float(results, row, gain * (value - decay * total(known) if _DELTA else value))
        for row in range(count):
            change, seen = get_float(results, row), splat(0.0)
            for i in range(0, _WIDTH, LANES):
                state = fma(load(keys, i), change, load(source + base, row * _WIDTH + i) * decay)
                seen = fma(state, load(queries, i), seen)
                store(target + base, row * _WIDTH + i, state)
            put_float(results, row, total(seen) + skip * get_float(values, row))
        source = target


@functools.cache
def _scan_kernel(width: int, delta: bool) -> Kernel:
    return Kernel(_scan, f"{width}_{delta}", _WIDTH=width, _DELTA=delta)


class _Memory:
    def __init__(self, size: int) -> None:
        self._row = mapped(size)[None]
        self.address = self._row.ctypes.data

    def read(self) -> Rows:
        return self._row

    def write(self, row: Rows) -> None:
        self._row[:] = row


class CpuStates(BufferStates[_Memory]):
    def __init__(self, fields: Sequence[Field]) -> None:
        if any(field.dtype != "float32" or field.shape[-1] % LANES for field in fields):
            raise TypeError("the CPU kernels need float32 states, in whole vectors")
        super().__init__(fields)
        self.constants: dict[int, np.ndarray] = {}  # of each field's layer, in the kernels' layout

    def allocate(self) -> _Memory:
        return _Memory(self.row_bytes)

    def begin(self, spans: Sequence[StateSpan], before: dict[int, Lease[_Memory]]) -> "_Pass":
        table, results = self.table(spans, before)
        return _Pass(self, table, len(spans), results)

    def taped(self, real: Given) -> "_Pass":
        """Make a pass whose table each replay takes from the real one."""
        (table,) = real.tape.variables(real.read, 1, lambda step: [real.read(step).table])
        return _Pass(self, table, real.shape[0], {})


class _Pass:
    def __init__(self, states: CpuStates, table: Any, spans: int, results: dict[int, Any]) -> None:
        self._states, self.table, self._spans, self._results = states, table, spans, results

    def convolve(self, field: int, x: Array, weight: mx.array, bias: mx.array | None) -> Array:
        width, taps, _ = weight.shape
        if field not in self._states.constants:
            self._states.constants[field] = to_floats(filter_table(weight, bias))
        out = blank(x.shape, x)
        work = to_floats(x), width, taps, self._states.constants[field], out
        self._launch(_convolve, len(x), 16 * taps * x.size, field, *work)
        return like(out, x)

    def scan(
        self, field: int, q: Array, k: Array, v: Array, rate: Array, gate: Array | None, rule: Rule
    ) -> Array:
        (_, heads, rows), (_, groups, width) = v.shape, k.shape
        if field not in self._states.constants:
            self._states.constants[field] = to_floats(rule.table())
        out, sizes = blank(v.shape, v), (heads, heads // groups, rows)
        inputs = [0 if x is None else to_floats(x) for x in (q, k, v, rate, gate)]
        work = *sizes, *inputs, self._states.constants[field], *rule.limits, out
        tasks = self._spans * heads * -(-rows // _BLOCK_ROWS)
        self._launch(_scan_kernel(width, gate is not None), tasks, 8 * v.size * width, field, *work)
        return like(out, v)

    def pending(self) -> list[Array]:
        return []

    def results(self) -> dict[int, Any]:
        return self._results

    def _launch(self, kernel: Kernel, tasks: int, cost: int, field: int, *work: Any) -> None:
        launch(kernel, tasks, cost, self.table, self._states.offsets[field], *work)
