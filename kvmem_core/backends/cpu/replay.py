"""Decoding from a tape of the model's own code. Python would be a third of a step."""

import functools
import logging
import operator
from collections.abc import Sequence

from kvmem_core.backends.backend import Run
from kvmem_core.backends.base import Array, Pass
from kvmem_core.backends.cpu.group import CpuKernels
from kvmem_core.backends.cpu.symbols import Given
from kvmem_core.backends.cpu.tape import Tape

log = logging.getLogger("kvmem")

_TAPES = 16  # one for each size of batch


class TapeReplayer:
    def __init__(self, kernels: Sequence[CpuKernels]) -> None:
        self._kernels = kernels
        self._tapes: dict[int, Tape | None] = {}  # the last used comes last

    def decode(self, run: Run, tokens: Array, positions: Array, passes: Sequence[Pass]) -> Array:
        rows, tapes = len(tokens), self._tapes
        tape = tapes[rows] = tapes.pop(rows) if rows in tapes else self._record(run, rows)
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
        except Exception as error:  # noqa: BLE001  a symbol can break model code in any way
            log.debug("a decode of %d cannot be taped: %r", rows, error)
            return None
        return tape
