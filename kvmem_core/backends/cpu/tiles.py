"""The one matrix product behind weights and attention: a few rows times a panel of 64 columns.

A tile of the result stays in registers while the panel streams past, and is decoded on the way.
"""

import functools
from collections.abc import Callable
from typing import Any

from kvmem_core.backends.cpu import target
from kvmem_core.backends.cpu.emit import FLOATS, I64, INTS, LANES, Emitter, Value, floats, ints
from kvmem_core.backends.cpu.formats import (
    PANEL,
    VECTORS,
    Consume,
    Format,
    Paged,
    Pairs,
    Panel,
    Walk,
)
from kvmem_core.backends.cpu.jit import NOTHING, Kernel, instruction

_REGISTERS = 28 if target.AVX512 else 7  # whole vectors, for a tile's sums and a panel's row


def _dot(e: Emitter, a: Value, b: Value, sums: Value) -> Value:
    # As assembly, because the intrinsic's operand types differ between LLVM's versions.
    return e.dot("vdpbf16ps", a, b, sums)


def strips(rows: int) -> list[range]:
    """The vectors of a panel that one pass can serve for this many rows."""
    width = max(count for count in (1, 2, 4) if count * (rows + 1) <= _REGISTERS)
    return [range(start, start + width) for start in range(0, VECTORS, width)]


def accumulator(
    e: Emitter, xs: list[Value], sums: list[list[Value]], multiply_add: Callable[..., Value]
) -> Consume:
    """Adds each decoded row, times each input's word for it, to that input's sums."""

    def consume(row: Value, vectors: list[Value]) -> None:
        for x, cells in zip(xs, sums, strict=True):
            factor = e.splat(e.load(vectors[0].type.element, x, e.mul(row, 4)))
            for vector, cell in zip(vectors, cells, strict=True):
                e.b.store(multiply_add(e, factor, vector, e.b.load(cell)), cell)

    return consume


def _reorder(e: Emitter, form: Format, vector: Value, back: bool) -> Value:
    """From the columns' order to that of the format's decoded vectors, or back."""
    if not isinstance(form, Paged):
        return vector
    lanes = [form.lanes.index(column) for column in range(LANES)] if back else form.lanes
    return e.shuffle(vector, vector, lanes)


def _tile(
    form: Format,
    e: Emitter,
    panel: Panel,
    ahead: Value,
    xs: list[Value],
    outs: list[Value],
    add: Value,
) -> None:
    multiply_add = _dot if isinstance(form, Pairs) else Emitter.fma
    for columns in strips(len(xs)):
        sums = [[e.variable(floats(0.0)) for _ in columns] for _ in xs]
        cells = [
            (cell, out, 64 * column)
            for out, row in zip(outs, sums, strict=True)
            for column, cell in zip(columns, row, strict=True)
        ]
        with e.b.if_then(e.test(add, "!=", 0)):
            for cell, out, offset in cells:
                e.b.store(_reorder(e, form, e.load(FLOATS, out, offset), back=False), cell)
        form.walk(Walk(e, panel, columns, ahead, accumulator(e, xs, sums, multiply_add)))
        for cell, out, offset in cells:
            e.store(_reorder(e, form, e.b.load(cell), back=True), out, offset)


def _emit_product(tile: Callable[..., None], most: int, e: Emitter, *args: Value) -> None:
    x, x_stride, rows, out, out_stride, add = args[:6]
    b, panel = e.b, Panel(*args[6:])
    ahead, done = e.variable(panel.ahead), e.variable(I64(0))
    with e.loop(b.udiv(e.add(rows, most - 1), I64(most))):
        first = b.load(done)
        left = b.sub(rows, first)
        # The last two tiles share their rows evenly: a tile of one or two leaves the units idle.
        count = b.select(e.test(left, "<", 2 * most), b.lshr(left, I64(1)), I64(most))
        count = b.select(e.test(left, "<=", most), left, count)
        for size in range(1, most + 1):
            with b.if_then(e.test(count, "==", size)):
                xs, outs = (
                    [e.add(base, e.mul(e.add(first, row), stride)) for row in range(size)]
                    for base, stride in ((x, x_stride), (out, out_stride))
                )
                tile(e, panel, ahead, xs, outs, add)
        b.store(e.add(first, count), done)


def _emit_expansion(form: Format, e: Emitter, out: Value, *args: Value) -> None:
    def consume(row: Value, vectors: list[Value]) -> None:
        for column, vector in enumerate(vectors):
            offset = e.add(e.mul(row, 4 * PANEL), 64 * column)
            e.store(_reorder(e, form, vector, back=True), out, offset)

    panel = Panel(*args)
    form.walk(Walk(e, panel, range(VECTORS), e.variable(panel.ahead), consume))


def _emit_pairing(form: Format, e: Emitter, out: Value, *args: Value) -> None:
    held: list[Value] = []  # a word's rows are emitted one after another, so they come in twos

    def consume(row: Value, vectors: list[Value]) -> None:
        rounded = [e.b.add(e.b.bitcast(vector, INTS), ints(1 << 15)) for vector in vectors]
        if not held:
            held.extend(rounded)
            return
        for column, (even, odd) in enumerate(zip(held, rounded, strict=True)):
            pairs = e.b.or_(e.b.lshr(even, ints(16)), e.b.and_(odd, ints(-(1 << 16))))
            e.store(pairs, out, e.add(e.mul(e.b.lshr(row, I64(1)), 4 * PANEL), 64 * column))
        held.clear()

    panel = Panel(*args)
    form.walk(Walk(e, panel, range(VECTORS), e.variable(panel.ahead), consume))


_body: Any = None  # each variant is compiled with its own


def _product(
    x: int, x_stride: int, rows: int, out: int, out_stride: int, add: int,
    address: int, stride: int, depth: int, scales: int, biases: int, group: int,
    ahead: int, pace: int,
) -> None:  # fmt: skip
    panel = address, stride, depth, scales, biases, group, ahead, pace
    _body(x, x_stride, rows, out, out_stride, add, *panel)


def _expansion(
    out: int, address: int, stride: int, depth: int, scales: int, biases: int, group: int,
    ahead: int, pace: int,
) -> None:  # fmt: skip
    _body(out, address, stride, depth, scales, biases, group, ahead, pace)


def _name(form: Format) -> str:
    return "_".join([type(form).__name__, *map(str, vars(form).values())])


def _expander(emit: Callable[..., None], form: Format) -> Kernel:
    body = instruction(NOTHING)(functools.partial(emit, form))
    return Kernel(_expansion, f"{emit.__name__}_{_name(form)}", _body=body)


def product_of(name: str, tile: Callable[..., None], rows: int) -> Kernel:
    """`(x, x_stride, rows, out, out_stride, add, *Panel)`, in tiles of up to `rows`."""
    body = instruction(NOTHING)(functools.partial(_emit_product, tile, rows))
    return Kernel(_product, name, _body=body)


@functools.cache
def multiplier(form: Format) -> Kernel:
    """Sets or adds to `out`."""
    return product_of(_name(form), functools.partial(_tile, form), form.rows)


@functools.cache
def expander(form: Format) -> Kernel:
    """`(out, *Panel)`: decodes the panel into float32 rows of 64."""
    return _expander(_emit_expansion, form)


@functools.cache
def pair_expander(form: Format) -> Kernel:
    """Like `expander`, for quantized weights, but into `Pairs`."""
    return _expander(_emit_pairing, form)
