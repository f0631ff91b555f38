"""A weight matrix, rearranged once into panels of 64 outputs that a product reads in order.

A panel holds the same 32-bit words as MLX's array, transposed. Nothing is widened.
"""

import itertools
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from kvmem_core.kernels.base import Array
from kvmem_core.kernels.cpu import target, tiles
from kvmem_core.kernels.cpu.emit import LANES
from kvmem_core.kernels.cpu.host import FLOAT32 as HOST_FLOAT32
from kvmem_core.kernels.cpu.host import HostArray, scratch, to_floats
from kvmem_core.kernels.cpu.jit import Kernel, record
from kvmem_core.kernels.cpu.memory import Arena
from kvmem_core.kernels.cpu.threads import THREADS, launch
from kvmem_core.kernels.cpu.tiles import PANEL, TILE_ROWS
from kvmem_core.kernels.cpu.vectors import BFLOAT16, FLOAT32, call, read, write

BLOCK_ROWS = 192  # rows of the input in a task
DEPTH = 128  # rows of a panel that all tiles use before any moves on, so that they stay in cache
AHEAD = 4096  # bytes by which prefetching leads a lone tile
DOT_ROWS = 16  # from this many rows, inputs are rounded to bfloat16 if that is faster

_ROW = 4 * PANEL
_NARROW_BLOCK = 16384


class _Method(NamedTuple):
    multiply: int  # kernels' addresses
    expand: int  # 0 where the product reads the panel itself
    depth: int  # of a panel, in the input's 32-bit words
    step: int  # of that depth, in one block
    step_bytes: int
    panel_bytes: int
    group: int
    ahead: int


_read_method = record(_Method)


@Kernel
def _product(
    index: int, thread: int, method: int, weights: int, panels: int, x: int, rows: int,
    block: int, out: int, scratch: int,
) -> None:  # fmt: skip
    m = _read_method(method, 0)
    first, panel = index // panels * block, index % panels
    rows = min(block, rows - first)
    x, out = x + 4 * first * m.depth, out + (first * panels + panel) * _ROW
    at, decoded = weights + panel * m.panel_bytes, scratch + thread * m.step * _ROW
    # Tiles share the prefetching of the next block, so that memory is busy during all of them.
    pace = -(-64 // -(-rows // TILE_ROWS))
    for start in range(0, m.depth, m.step):
        depth = min(m.step, m.depth - start)
        source, ahead = at, at + m.ahead
        if m.expand:
            call(m.expand, decoded, at, _ROW, depth, 0, 0, m.group, ahead, 64)
            source, ahead, pace = decoded, decoded, 0
        operand = source, _ROW, depth, 0, 0, m.group, ahead, pace
        call(m.multiply, x + 4 * start, 4 * m.depth, rows, out, panels * _ROW, start, *operand)
        at += m.step_bytes


@Kernel
def _narrow(index: int, thread: int, x: int, size: int, out: int) -> None:
    for i in range(index * _NARROW_BLOCK, min(size, (index + 1) * _NARROW_BLOCK), LANES):
        write(out, i, size, BFLOAT16, read(x, i, size, FLOAT32))


class Matrix:
    """`[outputs, inputs]` weights: plain, or in MLX's affine format if there are scales."""

    def __init__(
        self,
        arena: Arena,
        weight: mx.array,
        scales: mx.array | None = None,
        biases: mx.array | None = None,
        *,
        bits: int = 0,
    ) -> None:
        self._dtype = (weight if scales is None else scales).dtype
        name = str(self._dtype).rpartition(".")[2]
        self._bits = bits or 8 * self._dtype.size
        self.outputs = weight.shape[0]
        self.inputs = weight.shape[1] * 8 * weight.dtype.size // self._bits
        self._form = tiles.Dense(name) if scales is None else tiles.Grouped(bits, name)
        self._panels, groups = -(-self.outputs // PANEL), 1 if scales is None else scales.shape[1]
        self._group = self.inputs // groups
        arrays = [weight] if scales is None or biases is None else [scales, biases, weight]
        sizes = [PANEL * array.nbytes // self.outputs // groups for array in arrays]
        memory = arena.take(self._panels, groups, sum(sizes))
        self.nbytes, self._address = memory.nbytes, memory.ctypes.data
        self._fields = []  # each as [panels, 64, groups, words], which is MLX's order
        for array, size, end in zip(arrays, sizes, itertools.accumulate(sizes), strict=True):
            unit = np.dtype(f"u{4 if array is weight else array.dtype.size}")
            field = (
                memory[..., end - size : end].view(unit).reshape(self._panels, groups, -1, PANEL)
            )
            self._fields.append(field.transpose(0, 3, 1, 2))
            rows = np.ascontiguousarray(array.view(mx.uint8)).view(unit)
            _fill(self._fields[-1], rows.reshape(self.outputs, groups, -1))
        self._methods: dict[tuple[bool, bool], NDArray[np.int64]] = {}

    def __call__(self, x: Array) -> HostArray:
        """`x @ weights.T`."""
        source, shape = to_floats(x), x.shape
        if shape[-1] != self.inputs:
            raise ValueError(f"an input of shape {shape} does not fit {self.inputs} channels")
        rows, panels = source.size // self.inputs, self._panels
        kind = rows > self._form.rows, rows >= DOT_ROWS and self._has_dot
        if (method := self._methods.get(kind)) is None:
            method = self._methods[kind] = np.array(self._method(*kind), np.int64)
        out = HostArray((*shape[:-1], panels * PANEL), HOST_FLOAT32)
        inputs: Array = source
        memory, block, blocks = 0, rows, int(rows > 0)
        if kind[0]:
            size = THREADS * max(DEPTH, self._group if len(self._fields) > 1 else 0) * _ROW
            memory = scratch(size + 2 * source.size)
            block = -(-rows // (-(-rows // BLOCK_ROWS) * TILE_ROWS)) * TILE_ROWS
            blocks = -(-rows // block)
            if kind[1]:
                inputs, count = memory + size, -(-source.size // _NARROW_BLOCK)
                launch(_narrow, count, 8 * source.size, source, source.size, inputs)
        cost = (rows + 4) * self.inputs * self.outputs
        work = method, self._address, panels, inputs, rows, block, out, memory
        launch(_product, blocks * panels, cost, *work)
        if self.outputs % PANEL:
            return out[..., : self.outputs].copy().view(HostArray)
        return out

    @property
    def _has_dot(self) -> bool:
        return target.BFLOAT_DOT and self._form == tiles.Dense("bfloat16")

    def _method(self, tiled: bool, dot: bool) -> _Method:
        form, panel_bytes = self._form, self.nbytes // self._panels
        group = self._group if isinstance(form, tiles.Grouped) else 0
        step = (DEPTH // group * group or group if group else DEPTH) if tiled else self.inputs
        step_bytes = panel_bytes * step // self.inputs
        multiply: tiles.Format = tiles.Pairs() if dot else form
        expand = 0
        if tiled and form.rows < TILE_ROWS:
            multiply, expand = tiles.Dense("float32"), tiles.expander(form).address
        depth, step = (self.inputs // 2, step // 2) if dot else (self.inputs, step)
        ahead = step_bytes if tiled else AHEAD
        kernel = tiles.multiplier(multiply).address
        return _Method(kernel, expand, depth, step, step_bytes, panel_bytes, group, ahead)

    def arrays(self, rows: NDArray[np.integer]) -> list[mx.array]:
        """Some rows as MLX had them: the weight, then any scales and biases."""
        *factors, words = (mx.array(field) for field in self._take(rows))
        return [
            words if factors else words.view(self._dtype),
            *(f.view(self._dtype) for f in factors),
        ]

    def look_up(self, rows: NDArray[np.integer]) -> HostArray:
        """Some rows' values, as an embedding gives them."""
        *factors, words = self._take(rows.ravel())
        if factors:
            shifts = np.arange(0, 32, self._bits, dtype=np.uint32)
            codes = (words[..., None] >> shifts) & (2**self._bits - 1)
            scales, biases = (self._widen(factor)[..., None] for factor in factors)
            values = (
                codes.reshape(*scales.shape[:2], self._group).astype(np.float32) * scales + biases
            )
        else:
            values = self._widen(words)
        return values.reshape(*rows.shape, self.inputs).view(HostArray)

    def _take(self, rows: NDArray[np.integer]) -> list[NDArray[np.unsignedinteger]]:
        if rows.size and not -self.outputs <= rows.min() <= rows.max() < self.outputs:
            raise IndexError(f"a row lies outside the matrix's {self.outputs}")
        index = np.divmod(rows.astype(np.intp) % self.outputs, PANEL)
        return [
            np.ascontiguousarray(f[index]).reshape(len(rows), f[0, 0].size) for f in self._fields
        ]

    def _widen(self, bits: NDArray[np.unsignedinteger]) -> NDArray[np.float32]:
        if self._dtype == mx.bfloat16:
            return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return bits.view(f"f{self._dtype.size}").astype(np.float32)


def _fill(field: NDArray[np.unsignedinteger], rows: NDArray[np.unsignedinteger]) -> None:
    whole, rest = divmod(len(rows), PANEL)
    field[:whole] = rows[: whole * PANEL].reshape(whole, *field.shape[1:])
    field[whole:, :rest] = rows[whole * PANEL :]
