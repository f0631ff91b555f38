"""Writing vector code in LLVM's IR.

A vector always has 16 lanes. LLVM splits it into as many registers as the processor needs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from kvmem_core.backends.cpu import target

binding.initialize_native_asmparser()  # for inline assembly

Value = Any  # an `ir.Value`; most methods take a Python number in its place

LANES = 16
VOID, F32 = ir.VoidType(), ir.FloatType()
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOATS, INTS, SHORTS, BYTES, HALVES = (
    ir.VectorType(lane, LANES) for lane in (F32, I32, I16, I8, ir.HalfType())
)


def constant(kind: ir.Type, value: Value) -> Value:
    if isinstance(value, ir.Value):
        return value
    if isinstance(kind, ir.VectorType) and not isinstance(value, list):
        value = [value] * kind.count
    return ir.Constant(kind, value)


def ints(value: Value) -> Value:
    return constant(INTS, value)


def floats(value: Value) -> Value:
    return constant(FLOATS, value)


class Emitter:
    def __init__(self, builder: ir.IRBuilder) -> None:
        self.b = builder

    def call(self, name: str, returns: ir.Type, *args: Value) -> Value:
        kind = ir.FunctionType(returns, [arg.type for arg in args])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, kind, name), args)

    def add(self, a: Value, b: Value) -> Value:
        return self.b.add(constant(I64, a), constant(I64, b))

    def mul(self, a: Value, b: Value) -> Value:
        return self.b.mul(constant(I64, a), constant(I64, b))

    def test(self, a: Value, relation: str, b: Value) -> Value:
        return self.b.icmp_signed(relation, a, constant(a.type, b))

    def variable(self, value: Value) -> Value:
        return cgutils.alloca_once_value(self.b, value)

    @contextmanager
    def loop(self, count: Value) -> Iterator[Value]:
        with cgutils.for_range(self.b, count) as loop:
            yield loop.index

    def pointer(self, kind: ir.Type, address: Value, offset: Value = 0) -> Value:
        base = self.b.inttoptr(address, I8.as_pointer())
        return self.b.bitcast(self.b.gep(base, [constant(I64, offset)]), kind.as_pointer())

    def load(self, kind: ir.Type, address: Value, offset: Value = 0) -> Value:
        return self.b.load(self.pointer(kind, address, offset), align=1)

    def store(self, value: Value, address: Value, offset: Value = 0) -> None:
        self.b.store(value, self.pointer(value.type, address, offset), align=1)

    def prefetch(self, address: Value) -> None:
        """Into the second-level cache. Any address will do: it never faults."""
        self.call("llvm.prefetch.p0", VOID, self.pointer(I8, address), I32(0), I32(2), I32(1))

    def barrier(self) -> None:
        """Keeps LLVM from holding earlier loads in registers that the sums need."""
        self.b.asm(ir.FunctionType(VOID, []), "", "~{memory}", [], side_effect=True)

    def shuffle(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        return self.b.shuffle_vector(a, b, constant(ir.VectorType(I32, len(lanes)), list(lanes)))

    def splat(self, scalar: Value, lanes: int = LANES) -> Value:
        empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
        return self.shuffle(self.b.insert_element(empty, scalar, I32(0)), empty, [0] * lanes)

    def reduce(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """All the lanes, combined into a scalar."""
        for step in (8, 4, 2, 1):
            swapped = self.shuffle(vector, vector, [lane ^ step for lane in range(LANES)])
            vector = combine(vector, swapped)
        return self.b.extract_element(vector, I32(0))

    def dot(self, mnemonic: str, a: Value, b: Value, sums: Value) -> Value:
        """One of AVX-512's instructions that add products of pairs to `sums`."""
        kind = ir.FunctionType(sums.type, [sums.type] * 3)
        text = f"{mnemonic} $2, $1, $0"
        return self.b.asm(kind, text, "=v,v,v,0", [a, b, sums], side_effect=False)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return self.call("llvm.fmuladd.v16f32", FLOATS, floats(a), floats(b), floats(c))

    def pick(self, a: Value, relation: str, b: Value) -> Value:
        """`a` where the relation holds, and `b` elsewhere, as where either is NaN."""
        a, b = floats(a), floats(b)
        return self.b.select(self.b.fcmp_ordered(relation, a, b), a, b)

    def widen(self, shorts: Value, dtype: str) -> Value:
        b = self.b
        if dtype == "float16" and target.NATIVE_HALF:
            return b.fpext(b.bitcast(shorts, HALVES), FLOATS)
        bits = b.shl(b.zext(shorts, INTS), ints(16))
        if dtype == "float16":
            rest = b.lshr(b.and_(bits, ints(0x7FFF0000)), ints(3))
            finite = b.bitcast(b.fmul(b.bitcast(rest, FLOATS), floats(2.0**112)), INTS)
            special = b.or_(rest, ints(0x7F800000))
            rest = b.select(self.test(rest, "<", 0x0F800000), finite, special)
            bits = b.or_(rest, b.and_(bits, ints(-(1 << 31))))
        return b.bitcast(bits, FLOATS)

    def narrow(self, vector: Value, dtype: str) -> Value:
        """Rounds to the nearest, and ties to even."""
        b = self.b
        if dtype == "float16" and target.NATIVE_HALF:
            return b.bitcast(b.fptrunc(vector, HALVES), SHORTS)

        def drop(bits: Value, count: int) -> Value:
            odd = b.and_(b.lshr(bits, ints(count)), ints(1))
            return b.lshr(b.add(b.add(bits, odd), ints((1 << count - 1) - 1)), ints(count))

        bits = b.bitcast(vector, INTS)
        if dtype == "bfloat16":
            result = drop(bits, 16)
        else:
            size = b.and_(bits, ints(0x7FFFFFFF))
            # Adding a half leaves a subnormal's digits, rounded, in the lowest bits.
            tiny = b.bitcast(b.fadd(b.bitcast(size, FLOATS), floats(0.5)), INTS)
            result = drop(b.sub(size, ints(112 << 23)), 13)
            result = b.select(self.test(size, "<", 113 << 23), b.and_(tiny, ints(0x7FF)), result)
            result = b.select(self.test(size, "<", 143 << 23), result, ints(0x7C00))
            result = b.or_(result, b.and_(b.lshr(bits, ints(16)), ints(0x8000)))
        is_nan = b.fcmp_unordered("uno", vector, vector)
        return b.trunc(b.select(is_nan, ints(0x7FFF), result), SHORTS)
