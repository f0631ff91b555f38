"""The small operations between products. Each returns the kind of array that it was given."""

import functools
import math

import numpy as np

from kvmem_core.backends.cpu.emit import LANES
from kvmem_core.backends.cpu.host import Floats, blank, like, to_floats
from kvmem_core.backends.cpu.jit import Kernel
from kvmem_core.backends.cpu.replay.symbols import Given, Variable
from kvmem_core.backends.cpu.threads import launch
from kvmem_core.backends.cpu.vectors import (
    FLOAT32,
    LOG2E,
    exp2,
    fma,
    maximum,
    read,
    real,
    splat,
    swap_pairs,
    total,
    write,
)
from kvmem_core.backends.interface import Array

_BLOCK = 8192  # values in a task
_GELU = 2 * math.sqrt(2 / math.pi)


@Kernel
def _rms_norm(
    index: int,
    thread: int,
    x: int,
    rows: int,
    block: int,
    dim: int,
    weight: int,
    eps: int,
    out: int,
) -> None:
    for row in range(index * block, min(rows, (index + 1) * block)):
        source, squares = x + 4 * row * dim, splat(0.0)
        for i in range(0, dim, LANES):
            value = read(source, i, dim, FLOAT32)
            squares = fma(value, value, squares)
        scale = splat(1 / math.sqrt(total(squares) / dim + real(eps)))
        for i in range(0, dim, LANES):
            value = read(source, i, dim, FLOAT32) * scale
            if weight:
                value = value * read(weight, i, dim, FLOAT32)
            write(out + 4 * row * dim, i, dim, FLOAT32, value)


def rms_norm(x: Array, weight: Array | None, eps: float) -> Array:
    source = to_floats(x)
    dim, out = source.shape[-1], blank(source.shape, x)
    if weight is not None and weight.shape != (dim,):
        raise ValueError(f"a norm's weight of shape {weight.shape} does not fit {dim} channels")
    rows, block = source.size // dim, _BLOCK // dim + 1
    work = source, rows, block, dim, 0 if weight is None else to_floats(weight), float(eps), out
    launch(_rms_norm, -(-rows // block), 16 * source.size, *work)
    return like(out, x)


@Kernel
def _layer_norm(
    index: int, thread: int, x: int, rows: int, block: int, dim: int, weight: int, bias: int,
    eps: int, out: int,
) -> None:  # fmt: skip
    for row in range(index * block, min(rows, (index + 1) * block)):
        source = x + 4 * row * dim
        to = out + 4 * row * dim
        sums = splat(0.0)
        for i in range(0, dim, LANES):
            sums = sums + read(source, i, dim, FLOAT32)
        mean = splat(total(sums) / dim)
        for i in range(0, dim, LANES):
            write(to, i, dim, FLOAT32, read(source, i, dim, FLOAT32) - mean)
        squares = splat(0.0)
        for i in range(0, dim, LANES):
            value = read(to, i, dim, FLOAT32)
            squares = fma(value, value, squares)
        scale = splat(1 / math.sqrt(total(squares) / dim + real(eps)))
        for i in range(0, dim, LANES):
            value = read(to, i, dim, FLOAT32) * scale
            if weight:
                value = value * read(weight, i, dim, FLOAT32)
            if bias:
                value = value + read(bias, i, dim, FLOAT32)
            write(to, i, dim, FLOAT32, value)


def layer_norm(x: Array, weight: Array | None, bias: Array | None, eps: float) -> Array:
    source = to_floats(x)
    dim = source.shape[-1]
    if any(each is not None and each.shape != (dim,) for each in (weight, bias)):
        raise ValueError(f"a norm's weight or bias does not fit {dim} channels")
    factors = [0 if each is None else to_floats(each) for each in (weight, bias)]
    out = blank(source.shape, x)
    rows = source.size // dim
    block = _BLOCK // dim + 1
    work = source, rows, block, dim, *factors, float(eps), out
    launch(_layer_norm, -(-rows // block), 24 * source.size, *work)
    return like(out, x)


@Kernel
def _gate(
    index: int, thread: int, x: int, size: int, linear: int, cubic: int, bare: int, factor: int,
    out: int,
) -> None:  # fmt: skip
    """`x * sigmoid(linear * x + cubic * x**3) * factor`, or if `bare` without the first `x`."""
    a, b = splat(-LOG2E * real(linear)), splat(-LOG2E * real(cubic))
    for i in range(index * _BLOCK, min(size, (index + 1) * _BLOCK), LANES):
        value = read(x, i, size, FLOAT32)
        value = (splat(1.0) if bare else value) / (1.0 + exp2(value * fma(value * b, value, a)))
        if factor:
            value = value * read(factor, i, size, FLOAT32)
        write(out, i, size, FLOAT32, value)


def _activate(
    x: Array, linear: float, cubic: float, factor: Array | None = None, bare: bool = False
) -> Array:
    if factor is not None and factor.shape != x.shape:
        return _activate(x, linear, cubic) * factor
    out, times = blank(x.shape, x), 0 if factor is None else to_floats(factor)
    work = to_floats(x), out.size, linear, cubic, int(bare), times, out
    launch(_gate, -(-out.size // _BLOCK), 32 * out.size, *work)
    return like(out, x)


def sigmoid(x: Array) -> Array:
    return _activate(x, 1.0, 0.0, bare=True)


def silu(x: Array) -> Array:
    return _activate(x, 1.0, 0.0)


def swiglu(gate: Array, x: Array) -> Array:
    return _activate(gate, 1.0, 0.0, x)


def gelu_approx(x: Array) -> Array:
    return _activate(x, _GELU, 0.044715 * _GELU)


def swiglu_oai(gate: Array, x: Array, alpha: float = 1.702, limit: float = 7.0) -> Array:
    return _activate(np.minimum(gate, limit), alpha, 0.0, to_floats(x).clip(-limit, limit) + 1)


@Kernel
def _relu2(index: int, thread: int, x: int, size: int, out: int) -> None:
    for i in range(index * _BLOCK, min(size, (index + 1) * _BLOCK), LANES):
        value = maximum(splat(0.0), read(x, i, size, FLOAT32))  # in this order a NaN stays
        write(out, i, size, FLOAT32, value * value)


def relu2(x: Array) -> Array:
    out = blank(x.shape, x)
    launch(_relu2, -(-out.size // _BLOCK), 8 * out.size, to_floats(x), out.size, out)
    return like(out, x)


@Kernel
def _rotate(
    token: int, thread: int, x: int, heads: int, dim: int, dims: int, paired: int,
    angles: int, out: int,
) -> None:  # fmt: skip
    width = dims if paired else dims // 2
    cosines = angles + 8 * token * width
    for head in range(token * heads, (token + 1) * heads):
        source, to = x + 4 * head * dim, out + 4 * head * dim
        for i in range(0, width, LANES):
            cos, sin = (
                read(cosines, i, width, FLOAT32),
                read(cosines + 4 * width, i, width, FLOAT32),
            )
            a = read(source, i, width, FLOAT32)
            if paired:
                write(to, i, width, FLOAT32, a * cos + swap_pairs(a) * sin)
            else:
                b = read(source + 4 * width, i, width, FLOAT32)
                write(to, i, width, FLOAT32, a * cos - b * sin)
                write(to + 4 * width, i, width, FLOAT32, a * sin + b * cos)
        for i in range(dims, dim, LANES):
            write(to, i, dim, FLOAT32, read(source, i, dim, FLOAT32))


@functools.lru_cache(maxsize=8)  # every layer of a pass asks for the same few
def _angles(
    offsets: bytes,
    rows: int,
    length: int,
    dims: int,
    paired: bool,
    scale: float,
    base: float | bytes,
) -> Floats:
    """Cosines and sines, as `[rows, length, 2, channels]`."""
    if isinstance(base, bytes):
        periods = np.frombuffer(base, np.float32).reshape(dims // 2).astype(np.float64)
    else:
        periods = base ** (np.arange(0, dims, 2) / dims)
    starts = np.broadcast_to(np.frombuffer(offsets, np.int64), rows)
    angles = (scale * (starts[:, None] + np.arange(length)))[..., None] / periods
    table = np.stack([np.cos(angles), np.sin(angles)], axis=2).astype(np.float32)
    if paired:
        table = table.repeat(2, axis=-1)
        table[:, :, 1, ::2] *= -1
    return table


def rope(
    x: Array,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: Array | int,
    freqs: Array | None = None,
) -> Array:
    """As `mx.fast.rope`."""
    rows, length, dim = x.shape[0], x.shape[-2], x.shape[-1]
    if dims % 2 or not 0 < dims <= dim or (base is None) == (freqs is None):
        raise ValueError(f"RoPE needs an even width of at most {dim}, and a base or frequencies")
    periods = base if freqs is None else to_floats(freqs).tobytes()
    settings = rows, length, dims, traditional, scale, periods

    def angles_at(offsets: Array) -> Floats:
        return _angles(np.asarray(offsets, np.int64).tobytes(), *settings)

    angles: Floats | Variable
    if isinstance(given := offset, Given):
        (angles,) = given.tape.variables(settings, 1, lambda step: [angles_at(given.read(step))])
    else:
        angles = angles_at(offset)
    # Models transpose heads and tokens just before, so this is usually their order in memory.
    source = to_floats(x.reshape(rows, -1, length, dim).swapaxes(1, 2))
    out = blank(source.shape, x)
    work = source, source.shape[2], dim, dims, int(traditional), angles, out
    launch(_rotate, rows * length, 16 * out.size, *work)
    return like(out, x).swapaxes(1, 2).reshape(x.shape)
