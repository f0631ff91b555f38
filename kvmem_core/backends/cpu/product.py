"""Inputs times a matrix of panels: how the work is cut into blocks, and which tiles run them."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvmem_core.backends.cpu import codes, target, tiles
from kvmem_core.backends.cpu.emit import LANES
from kvmem_core.backends.cpu.formats import PANEL, TILE_ROWS, Dense, Grouped, Microscaled, Pairs
from kvmem_core.backends.cpu.host import Bytes, Floats, scratch
from kvmem_core.backends.cpu.jit import Kernel, record
from kvmem_core.backends.cpu.threads import THREADS, launch
from kvmem_core.backends.cpu.vectors import BFLOAT16, FLOAT32, call, get_int, read, write

BLOCK_ROWS = 96  # rows of the input in a task
# All of a task's tiles use one block of a panel before any moves on. A few rows wait for memory,
# and a shallow block overlaps that with their arithmetic. Many rows save loads in a deep one.
SHALLOW, DEEP, DEEP_ROWS = 128, 768, 24
AHEAD = 4096  # bytes by which prefetching leads a lone tile
DOT_ROWS = 5  # from this many rows, quantized weights are worth expanding to bfloat16 pairs
CODED_ROWS = 32  # and affine 4-bit ones, beyond this many

_ROW = 4 * PANEL
_NARROW_BLOCK = 16384
# Only x86 multiplies and adds pairs of 16-bit integers in one instruction.
_CODED_FORMS = [Grouped(4, t) for t in ("bfloat16", "float16") if target.MACHINE == "x86_64"]


class Shape(NamedTuple):
    form: Dense | Grouped | Microscaled
    inputs: int
    panels: int
    panel_bytes: int
    group: int  # inputs that a block may not split


class _Method(NamedTuple):
    multiply: int  # kernels' addresses
    expand: int  # 0 where the product reads the panel itself
    inputs: int
    panels: int
    panel_bytes: int
    group: int
    paired: int  # 1 where a word of the input holds two values
    step: int  # inputs in a block
    step_bytes: int
    ahead: int
    rows: int
    block_rows: int


_read_method = record(_Method)


@Kernel
def _multiply(
    index: int, thread: int, method: int, weights: int, x: int, out: int, scratch: int
) -> None:
    m = _read_method(method, 0)
    blocks, block, panel = -(-m.rows // m.block_rows), index // m.panels, index % m.panels
    matrix, first = block // blocks, block % blocks * m.block_rows
    rows, item = min(m.block_rows, m.rows - first), 4 >> m.paired
    first += matrix * m.rows
    x, out = x + first * m.inputs * item, out + (first * m.panels + panel) * _ROW
    at = get_int(weights, matrix) + panel * m.panel_bytes
    decoded = scratch + thread * m.step * _ROW
    # Tiles share the prefetching of the next block, so that memory is busy during all of them.
    pace = -(-64 // -(-rows // TILE_ROWS))
    for start in range(0, m.inputs, m.step):
        depth = min(m.step, m.inputs - start)
        source, ahead = at, at + m.ahead
        if m.expand:
            call(m.expand, decoded, at, _ROW, depth, 0, 0, m.group, ahead, 64)
            source, ahead, pace = decoded, decoded, 0
        operand = source, _ROW, depth >> m.paired, 0, 0, m.group, ahead, pace
        inputs = x + start * item, m.inputs * item, rows
        call(m.multiply, *inputs, out, m.panels * _ROW, start, *operand)
        at += m.step_bytes


@Kernel
def _narrow(index: int, thread: int, x: int, size: int, out: int) -> None:
    for i in range(index * _NARROW_BLOCK, min(size, (index + 1) * _NARROW_BLOCK), LANES):
        write(out, i, size, BFLOAT16, read(x, i, size, FLOAT32))


class ProductPlan:
    """The product of one number of rows with any matrix of one shape."""

    def __init__(self, shape: Shape, rows: int) -> None:
        form, inputs, panels, panel_bytes, group = shape
        self.rows = rows
        # Dense weights always pair, so that a token's result does not depend on its batch.
        pays = isinstance(form, Dense) or rows >= DOT_ROWS
        dots = target.BFLOAT_DOT and form.dtype == "bfloat16"
        self._coded = form in _CODED_FORMS and (rows <= CODED_ROWS or not dots)
        self._paired, self._shape = dots and pays and not self._coded, shape
        multiply, expand, step = tiles.multiplier(Pairs() if self._paired else form), 0, inputs
        tiled = rows > (TILE_ROWS if self._coded else form.rows)
        # With few registers even one tile takes several strips, and each reads the block again.
        blocked = tiled or (not self._coded and len(tiles.strips(rows)) > 1)
        if blocked and not self._coded:
            shallow = SHALLOW if form == Dense("bfloat16") else SHALLOW // 2  # read as float32
            step = _share(inputs, DEEP if rows >= DEEP_ROWS else shallow, group)
        if self._coded:
            multiply = codes.multiplier(form.dtype)
        elif self._paired and not isinstance(form, Dense):
            expand = tiles.pair_expander(form).address
        elif tiled and form.rows < TILE_ROWS:
            multiply, expand = tiles.multiplier(Dense("float32")), tiles.expander(form).address
        step_bytes, block = panel_bytes * step // inputs, _share(rows, BLOCK_ROWS, TILE_ROWS)
        kernels, blocks = (multiply.address, expand), (step, step_bytes)
        ahead = step_bytes if blocked else AHEAD
        method = _Method(*kernels, *shape[1:], self._paired, *blocks, ahead, rows, block)
        self._method: NDArray[np.int64] = np.array(method, np.int64)
        self._tasks, self._cost = -(-rows // block) * panels, (rows + 4) * inputs * panels * PANEL
        self._decoded_bytes = THREADS * step * _ROW if expand else 0

    def run(self, weights: NDArray[np.int64], x: Floats, out: Floats) -> None:
        """Multiply the matrices at these addresses, each by its own rows of `x`."""
        count = len(weights)
        inputs: Floats | Bytes = x
        memory: Bytes | int = 0
        if self._coded:
            inputs = scratch(4 * x.size)
            work = x, self._shape.inputs, self._shape.group, inputs
            launch(codes.arrange, count * self.rows, 8 * x.size, *work)
        elif self._paired:
            memory = scratch(self._decoded_bytes + 2 * x.size)
            inputs = memory[self._decoded_bytes :]
            launch(_narrow, -(-x.size // _NARROW_BLOCK), 8 * x.size, x, x.size, inputs)
        elif self._decoded_bytes:
            memory = scratch(self._decoded_bytes)
        tasks, cost = count * self._tasks, count * self._cost
        launch(_multiply, tasks, cost, self._method, weights, inputs, out, memory)


plan = functools.lru_cache(maxsize=256)(ProductPlan)


def _share(total: int, most: int, unit: int) -> int:
    """The size, a multiple of `unit`, that cuts `total` evenly into parts of about `most`."""
    parts = max(1, -(-total // most))
    return max(1, -(-total // (parts * unit))) * unit
