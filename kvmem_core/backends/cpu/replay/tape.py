"""A step's launches, written down once and then replayed with no Python between them."""

import collections
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from kvmem_core.backends.cpu import threads
from kvmem_core.backends.cpu.emit import LANES
from kvmem_core.backends.cpu.host import FLOAT32, HostArray, to_floats
from kvmem_core.backends.cpu.jit import Kernel
from kvmem_core.backends.cpu.replay.symbols import Opaque, Source, Symbol, Variable
from kvmem_core.backends.cpu.vectors import FLOAT32 as VECTOR_FLOAT32
from kvmem_core.backends.cpu.vectors import read, write


@Kernel
def _combine(
    row: int, thread: int, x: int, width: int, adds: int, y: int, stride: int, out: int
) -> None:
    x, y, out = x + 4 * row * width, y + 4 * row * stride, out + 4 * row * width
    for i in range(0, width, LANES):
        a, b = read(x, i, width, VECTOR_FLOAT32), read(y, i, width, VECTOR_FLOAT32)
        write(out, i, width, VECTOR_FLOAT32, a + b if adds else a * b)


@Kernel
def _copy(row: int, thread: int, x: int, stride: int, width: int, out: int) -> None:
    for i in range(0, width, LANES):
        value = read(x + row * stride, i, width, VECTOR_FLOAT32)
        write(out + 4 * row * width, i, width, VECTOR_FLOAT32, value)


class _Lease:
    pass


class Tape:
    def __init__(self) -> None:
        self._words: list[int] = []
        self._kept: list[np.ndarray] = []  # all that the words point to
        self._free: dict[int, list[np.ndarray]] = collections.defaultdict(list)
        self._sources: dict[Hashable, tuple[Source, list[Variable]]] = {}
        self._patches: list[tuple[int, int]] = []  # a word, and the variable that goes there

    def record(self, step: Callable[[], Symbol]) -> None:
        with threads.recording(self._note):
            result = step()
        self._result = result.view
        self._table = np.array(self._words, np.int64)
        self._places, self._picks = np.array(self._patches).T

    def replay(self, given: Any) -> HostArray:
        values = [value for source, _ in self._sources.values() for value in source(given)]
        self._table[self._places] = np.array(list(map(_word, values)), np.int64)[self._picks]
        threads.replay(self._table)
        return self._result.copy().view(HostArray)

    def variables(self, key: Hashable, count: int, source: Source) -> list[Variable]:
        """Arguments that each replay gets from `source`, once for each key."""
        if key not in self._sources:
            first = sum(len(variables) for _, variables in self._sources.values())
            self._sources[key] = source, [Variable(self, first + n) for n in range(count)]
        return self._sources[key][1]

    def blank(self, shape: Sequence[int]) -> Symbol:
        free = self._free[size := math.prod(shape)]
        memory, lease = free.pop() if free else np.zeros(size, FLOAT32), _Lease()
        weakref.finalize(lease, free.append, memory)
        return Symbol(self, memory.reshape(shape), lease)

    def fed(self, shape: Sequence[int], source: Callable[[Any], np.ndarray]) -> Symbol:
        """An activation that each replay gets from `source`."""
        (values,) = self.variables(object(), 1, lambda given: [to_floats(source(given))])
        out = self.blank(shape)
        threads.launch(_copy, 1, 0, values, 0, out.size, out)
        return out

    def contiguous(self, x: Symbol) -> Symbol:
        """Copies an array whose rows lie apart."""
        if x.view.flags.c_contiguous:
            return x
        sizes = [size for size in x.shape if size > 1]
        for axis in range(1, len(sizes) + 1):
            rows = x.view.reshape(math.prod(sizes[:axis]), -1)
            if rows[0].flags.c_contiguous and np.may_share_memory(rows, x.view):
                break
        else:
            raise TypeError("a tape cannot copy an array with these strides")
        out, first = self.blank(x.shape), Symbol(self, rows[0], x)
        threads.launch(_copy, len(rows), 0, first, rows.strides[0], rows.shape[1], out)
        return out

    def combine(self, x: Symbol, operator: str, y: Any, out: Symbol | None = None) -> Symbol:
        """`y` is a symbol of the same shape, or a constant that is the same for every row."""
        out = self.blank(x.shape) if out is None else out
        width = stride = out.shape[-1]
        if not isinstance(y, Symbol):
            y, stride = np.broadcast_to(to_floats(y), width).copy(), 0
        elif y.shape != out.shape or np.may_share_memory(y.view, out.view):
            raise TypeError("a tape cannot combine these arrays")
        y = self.contiguous(y) if isinstance(y, Symbol) else y
        work = self.contiguous(x), width, int(operator == "+"), y, stride, out
        threads.launch(_combine, out.size // width, 8 * out.size, *work)
        return out

    def _note(self, launch: Sequence[Any]) -> bool:
        if not any(isinstance(item, Opaque) for item in launch):
            return False  # it has constants only, and its result may be read at once
        for item in launch:
            if isinstance(item, Variable):
                self._patches.append((len(self._words), item.index))
                item = 0
            elif isinstance(item, Symbol):
                item = item.view
            if isinstance(item, np.ndarray):
                self._kept.append(item)
            self._words.append(_word(item))
        self._words += [0] * (threads.LAUNCH_WORDS - len(launch))
        return True


def _word(item: Any) -> int:
    """As a launch passes it."""
    if isinstance(item, int):
        return item
    if isinstance(item, float):
        return int(np.float64(item).view(np.int64))
    if not item.flags.c_contiguous:
        raise TypeError("a kernel takes contiguous arrays only")
    return int(item.ctypes.data)
