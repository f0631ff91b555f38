"""Recurrent states in plain buffers, for kernels that find them through a table of addresses."""

import abc
import itertools
from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvmem_core.backends.interface import StateSpan
from kvmem_core.cache.spec import Field
from kvmem_core.cache.storage import Rows

# The columns of a pass's table. The first four describe the row's token.
_OLD_STATE = 0  # the address of its sequence's state before the pass, or 0 for zeros
_NEW_STATE = 1  # the address of the state that it goes into
_PLACE = 2  # its index within its span
_SAVES = 3  # whether it is the last token to go into that state
# In row `i`, these two describe span `i`.
_SPAN_FIRST = 4
_SPAN_COUNT = 5

_SPARE_BUFFERS = 16  # kept for reuse, since allocating one is slow


class StateBuffer(Protocol):
    """Room for one state, laid out as it is stored."""

    address: int

    def read(self) -> Rows: ...

    def write(self, row: Rows) -> None: ...


M = TypeVar("M", bound=StateBuffer)


class Lease(Generic[M]):
    """An immutable state, which slots may share. Its buffer is reused once nothing refers to it."""

    def __init__(self, memory: M, spare: list[M]) -> None:
        self.memory = memory
        self._spare = spare

    def __del__(self) -> None:
        self._spare.append(self.memory)


class BufferStates(abc.ABC, Generic[M]):
    """The slots of a backend's `States`. A subclass adds the buffers and the kernels."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = fields
        sizes = [field.nbytes for field in fields]
        self.offsets = list(itertools.accumulate(sizes, initial=0))[:-1]
        self.row_bytes = sum(sizes)
        self._slots: dict[int, Lease[M]] = {}
        self._spare: list[M] = []

    @abc.abstractmethod
    def allocate(self) -> M: ...

    def settle(self) -> None:
        """Wait for the kernels that may still use a spare buffer."""

    def keep(self, slot: int, state: Lease[M]) -> None:
        self._slots[slot] = state

    def resize(self, capacity: int) -> None:
        self._slots = {slot: held for slot, held in self._slots.items() if slot < capacity}
        self.settle()
        self._spare.clear()

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            if source in self._slots:  # a sequence that has not run yet has no state
                self.keep(target, self._slots[source])

    def read(self, slots: Sequence[int]) -> Rows:
        return np.concatenate([self._slots[slot].memory.read() for slot in slots])

    def write(self, slots: Sequence[int], rows: Rows) -> None:
        for slot, row in zip(slots, rows, strict=True):
            state = self._take()
            state.memory.write(row[None])
            self.keep(slot, state)

    def table(
        self, spans: Sequence[StateSpan], before: dict[int, Lease[M]]
    ) -> tuple[NDArray[np.int64], dict[int, list[Lease[M]]]]:
        """Return a pass's table, and for each slot the states that the pass will write."""
        table = np.zeros((sum(span.count for span in spans), _SPAN_COUNT + 1), np.int64)
        results = {}
        first = 0
        for index, span in enumerate(spans):
            states = [self._take() for _ in range(1 + span.guesses)]
            results[span.slot] = states
            rows = table[first : first + span.count]
            if not span.fresh:
                old = before.get(span.slot) or self._slots[span.slot]
                rows[:, _OLD_STATE] = old.memory.address
            # The tokens before the draft share one new state, and each drafted token has its own.
            certain = span.count - span.guesses
            rows[:certain, _NEW_STATE] = states[0].memory.address
            rows[certain:, _NEW_STATE] = [state.memory.address for state in states[1:]]
            rows[:, _PLACE] = np.arange(span.count)
            rows[certain - 1 :, _SAVES] = 1
            table[index, _SPAN_FIRST] = first
            table[index, _SPAN_COUNT] = span.count
            first += span.count
        if len(self._spare) > _SPARE_BUFFERS + 2 * len(spans):
            self.settle()
            del self._spare[_SPARE_BUFFERS:]
        return table, results

    def _take(self) -> Lease[M]:
        return Lease(self._spare.pop() if self._spare else self.allocate(), self._spare)
