"""The one matrix product behind weights and attention: a few rows times a panel of 64 columns.

A tile of the result stays in registers while the panel streams past, and is decoded on the way.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir

from kvmem_core.kernels.cpu import target
from kvmem_core.kernels.cpu.emit import (
    BYTES,
    F32,
    FLOATS,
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
from kvmem_core.kernels.cpu.jit import NOTHING, Kernel, instruction

PANEL = 64
TILE_ROWS = 6
DECODED_ROWS = 4  # for more rows, a costly format is decoded once, by `expander`
_VECTORS = PANEL // LANES
_SUMS = 24 if target.AVX512 else 6  # vectors that fit in three quarters of the registers


class Panel(NamedTuple):
    address: Value
    stride: Value  # bytes from one row of words or codes to the next
    depth: Value
    scales: Value  # of a page: float32, one for each row
    biases: Value
    group: Value  # of weights: rows under one scale; of a page: bytes from one scale to the next
    ahead: Value  # where to prefetch from
    pace: Value  # and by how many bytes to move on, for each cache line read


Consume = Callable[[Value, list[Value]], None]


class _Walk:
    """Emits one pass down some columns of a panel, and hands each decoded row to `consume`."""

    def __init__(self, e: Emitter, panel: Panel, columns: range, ahead: Value, consume: Consume):
        self.e, self.panel, self.columns = e, panel, columns
        self._ahead, self._consume = ahead, consume

    def consume(self, row: Value, vectors: list[Value]) -> None:
        self._consume(row, vectors)
        self.e.barrier()

    def prefetch(self, lines: int) -> None:
        if self.columns[0] == 0:
            e = self.e
            for _ in range(lines):
                e.prefetch(address := e.b.load(self._ahead))
                e.b.store(e.add(address, self.panel.pace), self._ahead)

    def words(
        self, address: Value, first: Value, rows: Value, each: int, decode: Callable[..., Value]
    ) -> None:
        """Rows of 32-bit words, where a word holds `each` successive values of its column."""
        e = self.e
        with e.loop(e.b.udiv(rows, I64(each))) as index:
            at = e.add(address, e.mul(index, self.panel.stride))
            self.prefetch(_VECTORS)
            for part in range(each):
                vectors = [decode(e.load(INTS, at, 64 * c), part, c) for c in self.columns]
                self.consume(e.add(first, e.add(e.mul(index, each), part)), vectors)


@dataclass(frozen=True)
class Dense:
    dtype: str

    @property
    def rows(self) -> int:
        return DECODED_ROWS if self.dtype == "float16" else TILE_ROWS

    def walk(self, w: _Walk) -> None:
        e, b = w.e, w.e.b

        def decode(words: Value, part: int, _: int) -> Value:
            if self.dtype == "float16":
                return e.widen(b.trunc(b.lshr(words, ints(16 * part)), SHORTS), self.dtype)
            if self.dtype == "bfloat16":
                words = b.and_(words, ints(-(1 << 16))) if part else b.shl(words, ints(16))
            return b.bitcast(words, FLOATS)

        w.words(w.panel.address, 0, w.panel.depth, 1 if self.dtype == "float32" else 2, decode)


@dataclass(frozen=True)
class Pairs:
    """Bfloat16 on both sides, multiplied a pair at a time. Its depth counts pairs."""

    rows = TILE_ROWS

    def walk(self, w: _Walk) -> None:
        Dense("float32").walk(w)


@dataclass(frozen=True)
class Grouped:
    """Quantized weights. Each group is a row of scales, a row of biases, and its words."""

    bits: int
    dtype: str
    rows = DECODED_ROWS

    def walk(self, w: _Walk) -> None:
        e, panel = w.e, w.panel
        kind, size = (FLOATS, 4) if self.dtype == "float32" else (SHORTS, 2)
        header = 2 * PANEL * size
        stride = e.add(header, e.mul(panel.group, PANEL * self.bits // 8))
        with e.loop(e.b.udiv(panel.depth, panel.group)) as group:
            at = e.add(panel.address, e.mul(group, stride))
            w.prefetch(header // 64)

            def factor(vector: int) -> Value:
                value = e.load(kind, at, vector * LANES * size)
                return value if kind is FLOATS else e.widen(value, self.dtype)

            factors = {c: (factor(c), factor(_VECTORS + c)) for c in w.columns}

            def decode(words: Value, part: int, column: int) -> Value:
                codes = e.b.lshr(words, ints(self.bits * part))
                return e.fma(_lowest_code(e, codes, self.bits), *factors[column])

            first = e.mul(group, panel.group)
            w.words(e.add(at, header), first, panel.group, 32 // self.bits, decode)


@dataclass(frozen=True)
class Paged:
    """A packed page as the spec lays it out: rows of 64 codes under one scale."""

    bits: int
    rows = DECODED_ROWS

    def walk(self, w: _Walk) -> None:
        e, panel = w.e, w.panel
        with e.loop(panel.depth) as row:
            at = e.add(panel.address, e.mul(row, panel.stride))
            w.prefetch(1)
            scale, bias = (
                e.splat(e.load(F32, factors, e.mul(row, panel.group)))
                for factors in (panel.scales, panel.biases)
            )
            w.consume(row, [self._decode(e, at, c, scale, bias) for c in w.columns])

    def _decode(self, e: Emitter, at: Value, column: int, scale: Value, bias: Value) -> Value:
        if self.bits == 8:
            return e.fma(e.b.uitofp(e.load(BYTES, at, LANES * column), FLOATS), scale, bias)
        pair = e.load(ir.VectorType(I32, 2), at, 8 * column)
        words = e.shuffle(pair, pair, [lane // 8 for lane in range(LANES)])
        codes = e.b.lshr(words, ints([4 * (lane % 8) for lane in range(LANES)]))
        if target.AVX512:
            return _look_up(e, e.fma(_CODES, scale, bias), codes)
        return e.fma(_lowest_code(e, codes, 4), scale, bias)


Format = Dense | Pairs | Grouped | Paged
_CODES = floats([float(code) for code in range(16)])


def _look_up(e: Emitter, table: Value, codes: Value) -> Value:
    return e.call("llvm.x86.avx512.permvar.sf.512", FLOATS, table, codes)  # reads the low 4 bits


def _lowest_code(e: Emitter, codes: Value, bits: int) -> Value:
    if bits == 4 and target.AVX512:
        return _look_up(e, _CODES, codes)
    return e.b.sitofp(e.b.and_(codes, ints(2**bits - 1)), FLOATS)


def _dot(e: Emitter, a: Value, b: Value, sums: Value) -> Value:
    # As assembly, because the intrinsic's operand types differ between LLVM's versions.
    kind = ir.FunctionType(FLOATS, [FLOATS] * 3)
    return e.b.asm(kind, "vdpbf16ps $2, $1, $0", "=v,v,v,0", [a, b, sums], side_effect=False)


def _tile(
    e: Emitter,
    form: Format,
    panel: Panel,
    ahead: Value,
    xs: list[Value],
    outs: list[Value],
    add: Value,
) -> None:
    width = max(count for count in (1, 2, 4) if count * len(xs) <= _SUMS)
    multiply_add = _dot if isinstance(form, Pairs) else Emitter.fma
    for start in range(0, _VECTORS, width):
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
                e.b.store(e.load(FLOATS, out, offset), cell)
        form.walk(_Walk(e, panel, columns, ahead, consume))
        for cell, out, offset in cells:
            e.store(e.b.load(cell), out, offset)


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
            e.store(vector, out, e.add(e.mul(row, 4 * PANEL), 64 * column))

    panel = Panel(*args)
    form.walk(_Walk(e, panel, range(_VECTORS), e.variable(panel.ahead), consume))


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
    name = "_".join([type(form).__name__, *map(str, vars(form).values())])
    return Kernel(function, name, _body=instruction(NOTHING)(functools.partial(emit, form)))


@functools.cache
def multiplier(form: Format) -> Kernel:
    """`(x, x_stride, rows, out, out_stride, add, *Panel)`: sets or adds to `out`."""
    return _kernel(_product, _emit_product, form)


@functools.cache
def expander(form: Format) -> Kernel:
    """`(out, *Panel)`: decodes the panel into float32 rows of 64."""
    return _kernel(_expansion, _emit_expansion, form)
