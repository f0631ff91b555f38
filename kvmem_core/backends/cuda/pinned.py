"""Host memory that kernels can read and write, lent out for the pages of a restore or a save.

Bytes that lie there reach the device with no copy on the host, and their pages never fault.
"""

import functools
import threading
import weakref

import numpy as np

from kvmem_core.backends.cuda import driver
from kvmem_core.cache.storage import Rows, new_rows

_UNIT, _UNITS = 1 << 20, 256  # enough for the pieces that a restore has in flight


class Arena:
    def __init__(self, units: int) -> None:
        self._memory = driver.pinned_bytes(units * _UNIT)
        self._start, self._taken = self._memory.ctypes.data, bytearray(units)
        self._lock = threading.Lock()

    def rows(self, count: int, size: int) -> Rows:
        """Lend rows until their last view is gone. When full, it gives ordinary memory."""
        units = -(-count * size // _UNIT)
        with self._lock:
            if not units or (first := self._taken.find(bytes(units))) < 0:
                return new_rows(count, size)
            self._taken[first : first + units] = b"\1" * units
        # Not a slice, whose own views would refer past it to the whole arena.
        lease = np.frombuffer(self._memory.data, np.uint8, count * size, first * _UNIT)
        # With no lock, since the collector may run this while its thread holds it.
        weakref.finalize(lease, self._taken.__setitem__, slice(first, first + units), bytes(units))
        return lease.reshape(count, size)

    def holds(self, rows: Rows) -> bool:
        return rows.flags.c_contiguous and 0 <= rows.ctypes.data - self._start < len(self._memory)


@functools.cache
def arena() -> Arena:
    """Return the process's arena. Pinning is slow, so ask for it before a turn has to."""
    return Arena(_UNITS)
