"""A product with 4-bit weights that multiplies their codes, two at a time, and scales the sums.

`arrange` rounds each group of the inputs to 16-bit integers. Eight bits would be twice as fast,
but move the logits as much as the 4-bit cache does, and so far that stored tags stop matching.
"""

import functools

from llvmlite import ir

from kvmem_core.backends.cpu import target, tiles
from kvmem_core.backends.cpu.emit import (
    F32,
    FLOATS,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    SHORTS,
    Emitter,
    Value,
    floats,
    ints,
)
from kvmem_core.backends.cpu.formats import PANEL, TILE_ROWS, VECTORS, Panel, Walk
from kvmem_core.backends.cpu.jit import NOTHING, Kernel, instruction

_HEADER = 4 * PANEL  # a group's scales and biases
_ORDER = [lane // 8 * 8 + lane % 8 // 2 + lane % 2 * 4 for lane in range(LANES)]
_LARGEST = 32767.0
_LEAST_PEAK = 20 << 23  # 2 ** -107, whose reciprocal can still be scaled up
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's lowest bits


@instruction(NOTHING)
def _arrange_group(e: Emitter, x: Value, size: Value, out: Value) -> None:
    b, vectors = e.b, e.b.udiv(size, I64(LANES))

    def larger(one: Value, other: Value) -> Value:
        return b.select(e.test(one, ">", other), one, other)

    # Compared as integers, so that a NaN wins and reaches the result through the unit.
    peak, total = e.variable(ints(_LEAST_PEAK)), e.variable(floats(0.0))
    with e.loop(vectors) as index:
        bits = b.and_(e.load(INTS, x, e.mul(index, 4 * LANES)), ints(0x7FFFFFFF))
        b.store(larger(bits, b.load(peak)), peak)
    unit = b.fmul(b.bitcast(e.reduce(b.load(peak), larger), F32), F32(1 / _LARGEST))
    factor = e.splat(b.fdiv(F32(1.0), unit))
    with e.loop(vectors) as index:
        vector = e.load(FLOATS, x, e.mul(index, 4 * LANES))
        rounded = e.fma(e.shuffle(vector, vector, _ORDER), factor, _ROUNDER)
        e.store(b.trunc(b.bitcast(rounded, INTS), SHORTS), out, e.mul(index, 2 * LANES))
        b.store(b.fadd(b.load(total), b.fsub(rounded, floats(_ROUNDER))), total)
    for place, value in enumerate((e.reduce(b.load(total), b.fadd), unit)):
        e.store(value, out, e.add(e.mul(size, 2), 4 * place))


@Kernel
def arrange(row: int, thread: int, x: int, inputs: int, group: int, out: int) -> None:
    """A group becomes pairs in its codes' order, their sum, and their unit. Rows keep a stride."""
    x, out = x + 4 * row * inputs, out + 4 * row * inputs
    for number in range(inputs // group):
        _arrange_group(x + 4 * number * group, group, out + number * (2 * group + 8))


def _dot(e: Emitter, one: Value, other: Value, sums: Value) -> Value:
    """Adds to each lane the products of its two halves."""
    b = e.b
    if target.INTEGER_DOT:  # as assembly, because LLVM would split it in two
        return e.dot("vpdpwssd", one, other, sums)
    halves, wide = (ir.VectorType(lane, 2 * LANES) for lane in (I16, I32))
    products = b.mul(*(b.sext(b.bitcast(vector, halves), wide) for vector in (one, other)))
    even, odd = (e.shuffle(products, products, range(n, 2 * LANES, 2)) for n in (0, 1))
    return b.add(sums, b.add(even, odd))


def _tile(
    dtype: str,
    e: Emitter,
    panel: Panel,
    ahead: Value,
    xs: list[Value],
    outs: list[Value],
    add: Value,
) -> None:
    """It takes a panel whole, so it never has to `add`."""
    for out in outs:
        for column in range(VECTORS):
            e.store(floats(0.0), out, 64 * column)
    pairs = e.b.lshr(panel.group, I64(1))
    with e.loop(e.b.udiv(panel.depth, panel.group)) as group:
        at = e.add(panel.address, e.mul(group, e.add(_HEADER, e.mul(pairs, PANEL))))
        inputs = [e.add(x, e.mul(group, e.mul(e.add(pairs, 2), 4))) for x in xs]
        for columns in tiles.strips(len(xs)):
            _group(dtype, e, panel, columns, ahead, at, inputs, outs)


def _group(
    dtype: str,
    e: Emitter,
    panel: Panel,
    columns: range,
    ahead: Value,
    at: Value,
    xs: list[Value],
    outs: list[Value],
) -> None:
    b, pairs = e.b, e.b.lshr(panel.group, I64(1))
    sums = [[e.variable(ints(0)) for _ in columns] for _ in xs]

    def decode(words: Value, part: int, _: int) -> Value:
        return b.and_(b.lshr(words, ints(4 * part)), ints(0x000F000F))

    walk = Walk(e, panel, columns, ahead, tiles.accumulator(e, xs, sums, _dot))
    walk.prefetch(_HEADER // 64)
    walk.words(e.add(at, _HEADER), 0, pairs, 4, decode)
    for place, column in enumerate(columns):
        scale, bias = (
            e.widen(e.load(SHORTS, at, 2 * LANES * vector), dtype)
            for vector in (column, VECTORS + column)
        )
        for x, out, cells in zip(xs, outs, sums, strict=True):
            total, unit = (e.splat(e.load(F32, x, e.mul(e.add(pairs, n), 4))) for n in (0, 1))
            part = e.fma(scale, b.sitofp(b.load(cells[place]), FLOATS), b.fmul(bias, total))
            e.store(e.fma(part, unit, e.load(FLOATS, out, 64 * column)), out, 64 * column)
        e.barrier()


@functools.cache
def multiplier(dtype: str) -> Kernel:
    """For scales and biases of this 16-bit type."""
    return tiles.product_of(f"codes_{dtype}", functools.partial(_tile, dtype), TILE_ROWS)
