"""Pools in NumPy, for tests that need no model."""

import numpy as np

from kvmem_core.cache.pages import Pages
from kvmem_core.cache.spec import CacheSpec, Field, GroupSpec

FULL = GroupSpec(1, 1, 64, 64, "float16", 4)
DENSE = CacheSpec((FULL,))
WINDOWED = CacheSpec((GroupSpec(1, 1, 64, 64, "float16", 4, window=32), FULL))
RECURRENT = CacheSpec((FULL,), (Field("state", (16,), "float32"),))


class Slots:
    def __init__(self, row_bytes):
        self.row_bytes, self.rows, self.limit = (
            row_bytes,
            np.zeros((0, row_bytes), np.uint8),
            np.inf,
        )

    def resize(self, capacity):
        if capacity > self.limit:
            raise MemoryError
        self.rows = np.resize(self.rows[:capacity], (capacity, self.row_bytes))

    def copy(self, sources, targets):
        self.rows[targets] = self.rows[sources]

    def read(self, slots):
        return self.rows[slots]

    def write(self, slots, rows):
        self.rows[slots] = rows


class Group:
    def __init__(self, spec):
        self.exact, self.packed = Slots(spec.exact_bytes), Slots(spec.packed_bytes)

    def seal(self, exact, packed):
        self.packed.rows[packed] = self.exact.rows[exact, : self.packed.row_bytes]


def pages_of(spec=DENSE, budget=1 << 30):
    return Pages(spec, [Group(group) for group in spec.groups], Slots(spec.state_bytes), budget)
