"""The memory behind a pool, as the pool sees it: numbered slots of equal size."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.uint8]  # [slots, row_bytes], laid out as the spec's fields say
Allocate = Callable[[int, int], Rows]  # so many rows of so many bytes, not cleared


def new_rows(count: int, size: int) -> Rows:
    return np.empty((count, size), np.uint8)


class Storage(Protocol):
    """Starts with no slots. Only the worker thread calls it, and never during a pass."""

    row_bytes: int

    def resize(self, capacity: int) -> None:
        """Grow or shrink, keeping the slots below `capacity`. Never holds two whole copies."""

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """The two lists have no slot in common."""

    def read(self, slots: Sequence[int]) -> Rows:
        """A copy in host memory, which another thread may keep."""

    def write(self, slots: Sequence[int], rows: Rows) -> None: ...


class GroupStorage(Protocol):
    """The memory of one group of layers."""

    @property
    def exact(self) -> Storage: ...

    @property
    def packed(self) -> Storage: ...

    def seal(self, exact: Sequence[int], packed: Sequence[int]) -> None:
        """Quantize full exact pages into packed slots, in every layer."""
