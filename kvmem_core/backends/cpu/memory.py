"""Memory straight from the system: aligned, in huge pages, and committed only once it is used."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvmem_core.cache.storage import Rows

_CHUNK = 64 << 20


def _map(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a system without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def mapped(size: int) -> NDArray[np.uint8]:
    """Return zeroed memory that goes back to the system with its last view."""
    return np.frombuffer(_map(size), np.uint8)


def release_freed() -> None:
    """glibc keeps what a thread has freed for that thread, and each engine has a new one."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


class Arena:
    """Zeroed arrays laid end to end, so that small matrices get huge pages too.

    Given what another arena's `parts` held, it hands the same arrays out again, already filled.
    """

    def __init__(self, saved: NDArray[np.uint8] | None = None) -> None:
        self.filled = saved is not None
        self.parts: list[NDArray[np.uint8]] = []
        self._free = np.empty(0, np.uint8) if saved is None else saved

    def take(self, *shape: int) -> NDArray[np.uint8]:
        size = math.prod(shape)
        padded = -(-size // 64) * 64
        if padded > len(self._free) and not self.filled:
            self._free = mapped(max(padded, _CHUNK))
        self.parts.append(self._free[:padded])
        self._free = self._free[padded:]
        return self.parts[-1][:size].reshape(shape)


class HostStorage:
    """Slots in the spec's own layout. The system moves their pages on a resize, with no copy."""

    def __init__(self, row_bytes: int) -> None:
        self.row_bytes = row_bytes
        self.capacity = 0
        self._memory = _map(mmap.PAGESIZE)

    def _rows(self) -> Rows:
        # Never kept: a mapping cannot be resized while a view of it lives.
        rows = np.frombuffer(self._memory, np.uint8, self.capacity * self.row_bytes)
        return rows.reshape(self.capacity, self.row_bytes)

    def addresses(self, slots: Sequence[int] | NDArray[np.integer]) -> NDArray[np.int64]:
        """Valid until the next resize."""
        index = np.asarray(slots, np.int64)
        if index.size and not 0 <= index.min() <= index.max() < self.capacity:
            raise IndexError(f"a slot lies outside the {self.capacity} that this storage has")
        return self._rows().ctypes.data + index * self.row_bytes

    def resize(self, capacity: int) -> None:
        self._memory.resize(max(capacity * self.row_bytes, mmap.PAGESIZE))
        self.capacity = capacity

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        rows = self._rows()
        for source, target in zip(sources, targets, strict=True):
            rows[target] = rows[source]

    def read(self, slots: Sequence[int]) -> Rows:
        return self._rows()[np.asarray(slots, np.intp)]

    def write(self, slots: Sequence[int], rows: Rows) -> None:
        self._rows()[np.asarray(slots, np.intp)] = rows
