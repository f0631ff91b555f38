"""The vector type of the kernels, and its instructions. Indices count elements, not bytes."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from kvmem_core.backends.cpu.emit import (
    BYTES,
    F32,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    LANES,
    SHORTS,
    VOID,
    Emitter,
    Value,
    constant,
    floats,
    ints,
)
from kvmem_core.backends.cpu.jit import FLOAT, INT, NOTHING, instruction

DTYPES = ("float32", "bfloat16", "float16")  # kernels know a dtype by its place here
FLOAT32, BFLOAT16 = 0, 1
LOG2E = math.log2(math.e)


class VectorType(types.Type):
    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Float) else None


VECTOR = VectorType("kvmem_vector")


@register_model(VectorType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


@lower_cast(types.Float, VectorType)
def _broadcast(context: Any, builder: Any, source: Any, _: Any, value: Value) -> Value:
    return Emitter(builder).splat(context.cast(builder, value, source, FLOAT))


def _define(operation: Any, name: str) -> None:
    def result(left: Any, right: Any) -> Any:
        return VECTOR if VECTOR in (left, right) else None

    def lower(context: Any, builder: Any, signature: Any, args: list[Value]) -> Value:
        pairs = zip(args, signature.args, strict=True)
        return getattr(builder, name)(*(context.cast(builder, *pair, VECTOR) for pair in pairs))

    type_callable(operation)(lambda context: result)
    for operands in ((VECTOR, VECTOR), (VECTOR, types.Float), (types.Float, VECTOR)):
        lower_builtin(operation, *operands)(lower)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")

splat = instruction(VECTOR, VECTOR)(lambda e, x: x)
fma = instruction(VECTOR, VECTOR, VECTOR, VECTOR)(Emitter.fma)
maximum = instruction(VECTOR, VECTOR, VECTOR)(lambda e, a, b: e.pick(a, ">", b))
minimum = instruction(VECTOR, VECTOR, VECTOR)(lambda e, a, b: e.pick(a, "<", b))
load = instruction(VECTOR)(lambda e, address, i: e.load(FLOATS, address, e.mul(i, 4)))
store = instruction(NOTHING, INT, INT, VECTOR)(lambda e, to, i, x: e.store(x, to, e.mul(i, 4)))
get_float = instruction(FLOAT)(lambda e, address, i: e.load(F32, address, e.mul(i, 4)))
put_float = instruction(NOTHING, INT, INT, FLOAT)(lambda e, to, i, x: e.store(x, to, e.mul(i, 4)))
get_int = instruction(INT)(lambda e, address, i: e.load(I64, address, e.mul(i, 8)))
prefetch = instruction(NOTHING)(Emitter.prefetch)


@instruction(FLOAT)
def real(e: Emitter, word: Value) -> Value:
    """A kernel's argument that was a Python float."""
    return e.b.fptrunc(e.b.bitcast(word, ir.DoubleType()), F32)


@instruction(NOTHING)
def call(e: Emitter, address: Value, *args: Value) -> None:
    e.b.call(e.b.inttoptr(address, ir.FunctionType(VOID, [I64] * len(args)).as_pointer()), args)


def _reduction(combine: Callable[[Emitter, Value, Value], Value]) -> Callable[..., Any]:
    def emit(e: Emitter, x: Value) -> Value:
        return e.reduce(x, lambda a, b: combine(e, a, b))

    return instruction(FLOAT, VECTOR)(emit)


total = _reduction(lambda e, a, b: e.b.fadd(a, b))
highest = _reduction(lambda e, a, b: e.pick(a, ">", b))
lowest = _reduction(lambda e, a, b: e.pick(a, "<", b))


@instruction(VECTOR)
def read(e: Emitter, address: Value, index: Value, end: Value, dtype: Value) -> Value:
    """Like `load`, from any dtype. Lanes at or past `end` are zero, and their memory untouched."""
    result, left = e.variable(floats(0.0)), e.b.sub(end, index)
    for number, name in enumerate(DTYPES):
        kind, size = (FLOATS, 4) if number == FLOAT32 else (SHORTS, 2)
        with e.b.if_then(e.test(dtype, "==", number)):
            source, raw = e.pointer(kind, address, e.mul(index, size)), e.variable(kind(None))
            with e.b.if_else(e.test(left, ">=", LANES), likely=True) as (whole, part):
                with whole:
                    e.b.store(e.b.load(source, align=1), raw)
                with part:
                    buffer = e.variable(kind(None))
                    cgutils.raw_memcpy(e.b, buffer, source, left, size)
                    e.b.store(e.b.load(buffer), raw)
            value = e.b.load(raw)
            e.b.store(value if number == FLOAT32 else e.widen(value, name), result)
    return e.b.load(result)


@instruction(NOTHING, INT, INT, INT, INT, VECTOR)
def write(e: Emitter, address: Value, index: Value, end: Value, dtype: Value, x: Value) -> None:
    left = e.b.sub(end, index)
    for number, name in enumerate(DTYPES):
        with e.b.if_then(e.test(dtype, "==", number)):
            value, size = (x, 4) if number == FLOAT32 else (e.narrow(x, name), 2)
            to = e.pointer(value.type, address, e.mul(index, size))
            with e.b.if_else(e.test(left, ">=", LANES), likely=True) as (whole, part):
                with whole:
                    e.b.store(value, to, align=1)
                with part:
                    cgutils.raw_memcpy(e.b, to, e.variable(value), left, size)


@instruction(VECTOR, VECTOR)
def exp2(e: Emitter, x: Value) -> Value:
    """Zero far below 0, so that no subnormal slows later products. NaN stays NaN."""
    b, magic = e.b, floats(1.5 * 2**23)  # adding it rounds to an integer, kept in the low bits
    bounded = e.pick(126.0, "<", e.pick(-90.0, ">", x))
    shifted = b.fadd(bounded, magic)
    fraction = b.fsub(bounded, b.fsub(shifted, magic))
    power = floats(1.5403530e-4)
    for term in (1.3400432e-3, 9.6181291e-3, 5.5503272e-2, 0.24022651, 0.69314720, 1.0):
        power = e.fma(power, fraction, term)
    scale = b.add(b.shl(b.bitcast(shifted, INTS), ints(23)), ints(127 << 23))
    result = b.fmul(power, b.bitcast(scale, FLOATS))
    return b.select(b.fcmp_ordered("<", x, floats(-90.0)), floats(0.0), result)


@instruction(VECTOR, VECTOR, INT, INT)
def mask(e: Emitter, x: Value, first: Value, end: Value) -> Value:
    """Minus infinity outside the lanes from `first` to `end`."""
    lanes = ints(list(range(LANES)))
    first, end = (e.splat(e.b.trunc(bound, I32)) for bound in (first, end))
    inside = e.b.and_(e.test(lanes, ">=", first), e.test(lanes, "<", end))
    return e.b.select(inside, x, floats(-math.inf))


@instruction(VECTOR, VECTOR)
def swap_pairs(e: Emitter, x: Value) -> Value:
    return e.shuffle(x, x, [lane ^ 1 for lane in range(LANES)])


@instruction(NOTHING)
def transpose(e: Emitter, source: Value, source_stride: Value, to: Value, to_stride: Value) -> None:
    """A square of 16 by 16 floats. Strides are in bytes."""
    rows = [e.load(FLOATS, source, e.mul(source_stride, row)) for row in range(LANES)]
    for bit in (8, 4, 2, 1):
        low = [lane ^ bit | LANES if lane & bit else lane for lane in range(LANES)]
        high = [lane | LANES if lane & bit else lane | bit for lane in range(LANES)]
        rows = [
            e.shuffle(rows[row & ~bit], rows[row | bit], high if row & bit else low)
            for row in range(LANES)
        ]
    for row, vector in enumerate(rows):
        e.store(vector, to, e.mul(to_stride, row))


@instruction(NOTHING, INT, INT, INT, VECTOR)
def write_codes(e: Emitter, address: Value, index: Value, bits: Value, x: Value) -> None:
    """Round values that already lie in the codes' range, and pack them lowest bits first."""
    b = e.b
    codes = b.trunc(b.bitcast(b.fadd(x, floats(2.0**23)), INTS), BYTES)
    with b.if_else(e.test(bits, "==", 8)) as (eight, four):
        with eight:
            e.store(codes, address, index)
        with four:
            pairs = b.bitcast(codes, ir.VectorType(I16, LANES // 2))
            pairs = b.or_(pairs, b.lshr(pairs, constant(pairs.type, 4)))
            e.store(b.trunc(pairs, ir.VectorType(I8, LANES // 2)), address, b.lshr(index, I64(1)))
