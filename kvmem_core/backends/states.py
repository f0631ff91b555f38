"""Recurrent states, in slots like pages."""

from collections.abc import Container, Sequence

import mlx.core as mx
import numpy as np

from kvmem_core.backends.portable.arrays import from_bytes, to_bytes
from kvmem_core.cache.spec import Field
from kvmem_core.cache.storage import Rows


class StateStorage:
    """The `Storage` of states. A slot is a row of some batch's arrays, which stay whole."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        self._slots: dict[int, tuple[list[mx.array], int]] = {}
        self.row_bytes = sum(field.nbytes for field in fields)

    def gather(self, slots: Sequence[int]) -> list[mx.array]:
        held = [self._slots[slot] for slot in slots]
        first = held[0][0]
        if len(first[0]) == len(held) and all(
            arrays is first and row == index for index, (arrays, row) in enumerate(held)
        ):
            return first
        return [
            mx.contiguous(mx.concatenate([arrays[field][row : row + 1] for arrays, row in held]))
            for field in range(len(self._fields))
        ]

    def put(
        self, slots: Sequence[int], arrays: list[mx.array], only: Container[int] | None = None
    ) -> None:
        for row, slot in enumerate(slots):
            if only is None or slot in only:
                self._slots[slot] = (arrays, row)

    def resize(self, capacity: int) -> None:
        self._slots = {slot: held for slot, held in self._slots.items() if slot < capacity}

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            if source in self._slots:  # a sequence that has not run yet has no state
                # `contiguous` lets go of the larger buffer that a state may be a view of.
                arrays = [mx.contiguous(array) for array in self.gather([source])]
                mx.eval(arrays)
                self.put([target], arrays)

    def read(self, slots: Sequence[int]) -> Rows:
        return np.array(mx.concatenate([to_bytes(a, len(slots)) for a in self.gather(slots)], 1))

    def write(self, slots: Sequence[int], rows: Rows) -> None:
        for slot, row in zip(slots, rows, strict=True):
            arrays = from_bytes(row[None], self._fields)
            mx.eval(arrays)
            self.put([slot], arrays)
