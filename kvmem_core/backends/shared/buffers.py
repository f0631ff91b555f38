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

_SPARE_BUFFERS = 16  # a step frees as many as it takes, and a new one is slow to get


class StateBuffer(Protocol):
    """Room for one state, laid out as it is stored."""

    address: int

    def read(self) -> Rows: ...

    def write(self, row: Rows) -> None: ...


M = TypeVar("M", bound=StateBuffer)


class Lease(Generic[M]):
    """A state. Nothing changes it, so slots share it, and the last to let go frees its memory."""

    def __init__(self, memory: M, spare: list[M]) -> None:
        self.memory, self._spare = memory, spare

    def __del__(self) -> None:
        self._spare.append(self.memory)


class BufferStates(abc.ABC, Generic[M]):
    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = fields
        *self.offsets, self.row_bytes = itertools.accumulate((f.nbytes for f in fields), initial=0)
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
            (state := self._take()).memory.write(row[None])
            self.keep(slot, state)

    def table(
        self, spans: Sequence[StateSpan], before: dict[int, Lease[M]]
    ) -> tuple[NDArray[np.int64], dict[int, list[Lease[M]]]]:
        """Return a pass's table, and the states that it will write.

        A token's row has its sequence's old state (0 for zeros), the state that it goes into, its
        place in its span, and whether it is the last to go there. Row `i` ends with the first
        token and the length of span `i`.
        """
        table, results, first = np.zeros((sum(s.count for s in spans), 6), np.int64), {}, 0
        for index, span in enumerate(spans):
            rows, sure = table[first : first + span.count], span.count - span.guesses
            results[span.slot] = states = [self._take() for _ in range(1 + span.guesses)]
            if not span.fresh:
                rows[:, 0] = (before.get(span.slot) or self._slots[span.slot]).memory.address
            rows[:, 1], rows[:, 2] = states[0].memory.address, np.arange(span.count)
            rows[sure:, 1], rows[sure - 1 :, 3] = [s.memory.address for s in states[1:]], 1
            table[index, 4:], first = (first, span.count), first + span.count
        if len(self._spare) > _SPARE_BUFFERS + 2 * len(spans):
            self.settle()
            del self._spare[_SPARE_BUFFERS:]
        return table, results

    def _take(self) -> Lease[M]:
        return Lease(self._spare.pop() if self._spare else self.allocate(), self._spare)
