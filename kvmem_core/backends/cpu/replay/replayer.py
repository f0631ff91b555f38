"""Decoding from a tape of the model's own code. Python would be a third of a step."""

import functools
import logging
import operator
from collections.abc import Sequence
from typing import Any

from kvmem_core.backends.cpu.replay.symbols import Given
from kvmem_core.backends.cpu.replay.tape import Tape
from kvmem_core.backends.interface import Array, Run

log = logging.getLogger("kvmem")

_TAPES = 16  # one for each size of batch


class TapeReplayer:
    takes_chunks = False

    def __init__(self, kernels: Sequence[Any]) -> None:
        self._kernels = kernels
        self._tapes: dict[int, Tape | None] = {}  # the last used comes last
        self.problem: str | None = None

    def prepare(self, run: Run) -> None:
        """A tape is quick to record, and each size of batch needs its own."""

    def replay(
        self, run: Run, tokens: Array, positions: Array, passes: Sequence[Any], rows: list[int]
    ) -> Array:
        count, tapes = len(tokens), self._tapes
        if len(rows) < count:  # the logits of a chunk's other rows would cost more than Python
            return None
        tape = tapes[count] = tapes.pop(count) if count in tapes else self._record(run, count)
        if len(tapes) > _TAPES:
            del tapes[next(iter(tapes))]
        return tape.replay((tokens, positions, *passes)) if tape else None

    def _record(self, run: Run, rows: int) -> Tape | None:
        tape = Tape()
        shapes = [(rows, 1), (rows,), *[(rows,)] * len(self._kernels)]
        tokens, positions, *given = (
            Given(tape, shape, operator.itemgetter(place)) for place, shape in enumerate(shapes)
        )
        passes = [kernels.taped(real) for kernels, real in zip(self._kernels, given, strict=True)]
        try:
            tape.record(functools.partial(run, tokens, positions, passes))
        except Exception as error:
            log.debug("a decode of %d cannot be taped", rows, exc_info=True)
            self.problem = f"a tape cannot follow the model's code ({type(error).__name__})"
            return None
        return tape
