"""The ways in which a panel of 64 columns can be stored, and the code that decodes each."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvmem_core.backends.cpu import target
from kvmem_core.backends.cpu.emit import (
    BYTES,
    F32,
    FLOATS,
    I64,
    INTS,
    LANES,
    SHORTS,
    Emitter,
    Value,
    floats,
    ints,
)

PANEL = 64
VECTORS = PANEL // LANES
TILE_ROWS = 6  # a format's `rows` is the most that one pass over a panel serves
DECODED_ROWS = 4  # for more rows, a costly format is decoded once, into scratch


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


class Walk:
    """Emits one pass down some columns of a panel, and hands each decoded row to `consume`."""

    def __init__(self, e: Emitter, panel: Panel, columns: range, ahead: Value, consume: Consume):
        self.e, self.panel, self.columns = e, panel, columns
        self._ahead, self._consume = ahead, consume

    def consume(self, row: Value, vectors: list[Value]) -> None:
        self._consume(row, vectors)
        self.e.barrier()

    def prefetch(self, lines: int) -> None:
        """Fetch this strip's share of some lines, so that memory is busy during every strip."""
        e, first, end = self.e, self.columns.start, self.columns.stop
        for _ in range(-(-lines * first // VECTORS), -(-lines * end // VECTORS)):
            e.prefetch(address := e.b.load(self._ahead))
            e.b.store(e.add(address, self.panel.pace), self._ahead)

    def words(
        self, address: Value, first: Value, rows: Value, each: int, decode: Callable[..., Value]
    ) -> None:
        """Rows of 32-bit words, where a word holds `each` successive values of its column."""
        e = self.e
        with e.loop(e.b.udiv(rows, I64(each))) as index:
            at = e.add(address, e.mul(index, self.panel.stride))
            self.prefetch(VECTORS)
            for part in range(each):
                vectors = [decode(e.load(INTS, at, 64 * c), part, c) for c in self.columns]
                self.consume(e.add(first, e.add(e.mul(index, each), part)), vectors)

    def codes(self, address: Value, first: Value, bits: int, decode: Callable[..., Value]) -> None:
        """One group's codes, which may straddle words. `decode` finds each in the lowest bits."""
        e, stride = self.e, self.panel.stride
        words, each = math.lcm(bits, 32) // 32, math.lcm(bits, 32) // bits
        with e.loop(e.b.udiv(self.panel.group, I64(each))) as index:
            at = e.add(address, e.mul(index, e.mul(stride, words)))
            self.prefetch(VECTORS * words)
            for part in range(each):
                word, shift = divmod(part * bits, 32)
                low, vectors = e.add(at, e.mul(stride, word)), []
                for c in self.columns:
                    code = e.b.lshr(e.load(INTS, low, 64 * c), ints(shift))
                    if shift + bits > 32:
                        high = e.load(INTS, e.add(low, stride), 64 * c)
                        code = e.b.or_(code, e.b.shl(high, ints(32 - shift)))
                    vectors.append(decode(code, c))
                self.consume(e.add(first, e.add(e.mul(index, each), part)), vectors)


@dataclass(frozen=True)
class Dense:
    dtype: str

    @property
    def rows(self) -> int:
        return DECODED_ROWS if self.dtype == "float16" else TILE_ROWS

    def walk(self, w: Walk) -> None:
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

    def walk(self, w: Walk) -> None:
        Dense("float32").walk(w)


@dataclass(frozen=True)
class Grouped:
    """Quantized weights. Each group is a row of scales, a row of biases, and its words."""

    bits: int
    dtype: str
    rows = DECODED_ROWS

    def walk(self, w: Walk) -> None:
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

            factors = {c: (factor(c), factor(VECTORS + c)) for c in w.columns}

            def decode(codes: Value, column: int) -> Value:
                return e.fma(_lowest_code(e, codes, self.bits), *factors[column])

            w.codes(e.add(at, header), e.mul(group, panel.group), self.bits, decode)


@dataclass(frozen=True)
class Microscaled:
    """mxfp4 weights. Each group is a row of 8-bit exponents, and its words of 4-bit floats."""

    dtype = "bfloat16"  # which holds each weight exactly
    rows = DECODED_ROWS

    def walk(self, w: Walk) -> None:
        e, b, panel = w.e, w.e.b, w.panel
        with e.loop(b.udiv(panel.depth, panel.group)) as group:
            at = e.add(panel.address, e.mul(group, e.add(PANEL, e.mul(panel.group, PANEL // 2))))
            w.prefetch(1)
            exponents = {c: b.zext(e.load(BYTES, at, LANES * c), INTS) for c in w.columns}
            scales = {c: b.bitcast(b.shl(x, ints(23)), FLOATS) for c, x in exponents.items()}

            def decode(codes: Value, column: int) -> Value:
                return b.fmul(_lowest_float(e, codes), scales[column])

            w.codes(e.add(at, PANEL), e.mul(group, panel.group), 4, decode)


@dataclass(frozen=True)
class Paged:
    """A packed page as the spec lays it out: rows of 64 codes under one scale."""

    bits: int
    rows = DECODED_ROWS

    @property
    def lanes(self) -> list[int]:
        """The column that each lane of a decoded vector holds."""
        return [lane % 2 * 8 + lane // 2 if self.bits == 4 else lane for lane in range(LANES)]

    def walk(self, w: Walk) -> None:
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
        # Broadcasting 16 codes costs only a load. It leaves them in the order of `lanes`.
        words = e.b.bitcast(e.splat(e.load(I64, at, 8 * column), LANES // 2), INTS)
        codes = e.b.lshr(words, ints([4 * (lane // 2) for lane in range(LANES)]))
        if target.AVX512:
            return _look_up(e, e.fma(_CODES, scale, bias), codes)
        return e.fma(_lowest_code(e, codes, 4), scale, bias)


Format = Dense | Pairs | Grouped | Microscaled | Paged
FLOAT4 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6.0)]
_CODES = floats([float(code) for code in range(16)])


def _look_up(e: Emitter, table: Value, codes: Value) -> Value:
    return e.call("llvm.x86.avx512.permvar.sf.512", FLOATS, table, codes)  # reads the low 4 bits


def _lowest_code(e: Emitter, codes: Value, bits: int) -> Value:
    if bits == 4 and target.AVX512:
        return _look_up(e, _CODES, codes)
    return e.b.sitofp(e.b.and_(codes, ints(2**bits - 1)), FLOATS)


def _lowest_float(e: Emitter, codes: Value) -> Value:
    b = e.b
    if target.AVX512:
        return _look_up(e, floats([float(value) for value in FLOAT4]), codes)
    size = b.and_(codes, ints(7))
    normal = b.add(b.shl(size, ints(22)), ints(126 << 23))
    bits = b.select(e.test(size, "<", 2), b.mul(size, ints(126 << 23)), normal)
    return b.bitcast(b.or_(bits, b.shl(b.and_(codes, ints(8)), ints(28))), FLOATS)
