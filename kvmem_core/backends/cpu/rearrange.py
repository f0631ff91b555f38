"""Copying a weight matrix's rows into panels. NumPy would take seconds for a model."""

import functools

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from kvmem_core.backends.cpu.emit import Emitter, Value
from kvmem_core.backends.cpu.formats import PANEL
from kvmem_core.backends.cpu.jit import NOTHING, Kernel, instruction
from kvmem_core.backends.cpu.threads import launch

_STRIP = 16  # rows that are read side by side. More would evict each other from the cache.
_ITEM_COST = 32  # in multiplications, which is how a launch counts its work
ITEM_BYTES = 0  # these two are given to each variant of the kernel
copy_item = None


def _fill(
    panel: int, thread: int, rows: int, count: int, groups: int, width: int, to: int, stride: int
) -> None:
    row_bytes = groups * width * ITEM_BYTES
    for first in range(0, PANEL, _STRIP):
        source = rows + (panel * PANEL + first) * row_bytes
        strip = min(_STRIP, count - panel * PANEL - first)
        for group in range(groups):
            target = to + (panel * groups + group) * stride + first * ITEM_BYTES
            for _ in range(width):
                for row in range(strip):
                    copy_item(target + row * ITEM_BYTES, source + row * row_bytes)  # type: ignore[misc]
                source += ITEM_BYTES
                target += PANEL * ITEM_BYTES


@functools.cache
def _kernel(item_bytes: int) -> Kernel:
    def copy(e: Emitter, target: Value, source: Value) -> None:
        e.store(e.load(ir.IntType(8 * item_bytes), source), target)

    names = {"ITEM_BYTES": item_bytes, "copy_item": instruction(NOTHING)(copy)}
    return Kernel(_fill, str(item_bytes), **names)


def fill_panels(memory: NDArray[np.uint8], offset: int, rows: NDArray[np.unsignedinteger]) -> None:
    """Copy contiguous `[outputs, groups, width]` items into `[panels, groups, bytes]` memory.

    They go `offset` bytes into each group, as `[width, 64]`.
    """
    panels, _, group_bytes = memory.shape
    arguments = rows, *rows.shape, memory.ctypes.data + offset, group_bytes
    launch(_kernel(rows.itemsize), panels, _ITEM_COST * rows.size, *arguments)
