"""The one matrix product behind weights and attention: a few rows times a panel of 64 columns.

A tile of the result stays in registers while the panel streams past, and is decoded on the way.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from kvmem_core.kernels.cpu import target
from kvmem_core.kernels.cpu.emit import F32, FLOATS, I64, INTS, LANES, Emitter, Value, floats, ints
from kvmem_core.kernels.cpu.formats import PANEL, VECTORS, Format, Paged, Pairs, Panel, Walk
from kvmem_core.kernels.cpu.jit import NOTHING, Kernel, instruction

_REGISTERS = 28 if target.AVX512 else 7  # whole vectors, for a tile's sums and a panel's row


def _dot(e: Emitter, a: Value, b: Value, sums: Value) -> Value:
    # As assembly, because the intrinsic's operand types differ between LLVM's versions.
    kind = ir.FunctionType(FLOATS, [FLOATS] * 3)
    return e.b.asm(kind, "vdpbf16ps $2, $1, $0", "=v,v,v,0", [a, b, sums], side_effect=False)


def _reorder(e: Emitter, form: Format, vector: Value, back: bool) -> Value:
    """From the columns' order to that of the format's decoded vectors, or back."""
    if not isinstance(form, Paged):
        return vector
    lanes = [form.lanes.index(column) for column in range(LANES)] if back else form.lanes
    return e.shuffle(vector, vector, lanes)


def _tile(
    e: Emitter,
    form: Format,
    panel: Panel,
    ahead: Value,
    xs: list[Value],
    outs: list[Value],
    add: Value,
) -> None:
    width = max(count for count in (1, 2, 4) if count * (len(xs) + 1) <= _REGISTERS)
    multiply_add = _dot if isinstance(form, Pairs) else Emitter.fma
    for start in range(0, VECTORS, width):
        columns = range(start, start + width)
        sums = [[e.variable(floats(0.0)) for _ in columns] for _ in xs]

        def consume(row: Value, vectors: list[Value], sums: list[list[Value]] = sums) -> None:
            for x, cells in zip(xs, sums, strict=True):
                factor = e.splat(e.load(F32, x, e.mul(row, 4)))
                for vector, cell in zip(vectors, cells, strict=True):
                    e.b.store(multiply_add(e, factor, vector, e.b.load(cell)), cell)

        cells = [
            (cell, out, 64 * column)
            for out, row in zip(outs, sums, strict=True)
            for column, cell in zip(columns, row, strict=True)
        ]
        with e.b.if_then(e.test(add, "!=", 0)):
            for cell, out, offset in cells:
                e.b.store(_reorder(e, form, e.load(FLOATS, out, offset), back=False), cell)
        form.walk(Walk(e, panel, columns, ahead, consume))
        for cell, out, offset in cells:
            e.store(_reorder(e, form, e.b.load(cell), back=True), out, offset)


def _emit_product(form: Format, e: Emitter, *args: Value) -> None:
    x, x_stride, rows, out, out_stride, add = args[:6]
    b, panel = e.b, Panel(*args[6:])
    ahead, done = e.variable(panel.ahead), e.variable(I64(0))
    with e.loop(b.udiv(e.add(rows, form.rows - 1), I64(form.rows))):
        first = b.load(done)
        left = b.sub(rows, first)
        # The last two tiles share their rows evenly: a tile of one or two leaves the units idle.
        count = b.select(e.test(left, "<", 2 * form.rows), b.lshr(left, I64(1)), I64(form.rows))
        count = b.select(e.test(left, "<=", form.rows), left, count)
        for size in range(1, form.rows + 1):
            with b.if_then(e.test(count, "==", size)):
                xs, outs = (
                    [e.add(base, e.mul(e.add(first, row), stride)) for row in range(size)]
                    for base, stride in ((x, x_stride), (out, out_stride))
                )
                _tile(e, form, panel, ahead, xs, outs, add)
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


def _kernel(function: Callable[..., None], emit: Callable[..., None], form: Format) -> Kernel:
    name = "_".join([emit.__name__, type(form).__name__, *map(str, vars(form).values())])
    return Kernel(function, name, _body=instruction(NOTHING)(functools.partial(emit, form)))


@functools.cache
def multiplier(form: Format) -> Kernel:
    """`(x, x_stride, rows, out, out_stride, add, *Panel)`: sets or adds to `out`."""
    return _kernel(_product, _emit_product, form)


@functools.cache
def expander(form: Format) -> Kernel:
    """`(out, *Panel)`: decodes the panel into float32 rows of 64."""
    return _kernel(_expansion, _emit_expansion, form)


@functools.cache
def pair_expander(form: Format) -> Kernel:
    """Like `expander`, for quantized weights, but into `Pairs`."""
    return _kernel(_expansion, _emit_pairing, form)
