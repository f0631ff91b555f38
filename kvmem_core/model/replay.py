"""Decoding on a CPU from a tape of the model's own code. Python would be a third of a step."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from kvmem_core.kernels.base import Array, GroupKernels, Pass
from kvmem_core.kernels.cpu import CpuKernels
from kvmem_core.kernels.cpu.symbols import Given
from kvmem_core.kernels.cpu.tape import Tape

log = logging.getLogger("kvmem")

_TAPES = 16  # one for each size of batch

# Runs the model on tokens at positions, through each group's pass.
Run = Callable[[Any, Any, Sequence[Pass]], Array]


class _Step(NamedTuple):
    tokens: np.ndarray
    positions: np.ndarray
    passes: Sequence[Pass]


class Replayer:
    def __init__(self, kernels: Sequence[GroupKernels]) -> None:
        self._kernels = cast(Sequence[CpuKernels], kernels)
        self._tapes: dict[int, Tape | None] = {}  # the last used comes last

    def decode(
        self, run: Run, tokens: np.ndarray, positions: np.ndarray, passes: Sequence[Pass]
    ) -> Array | None:
        """The logits, or None if the model does something that a tape cannot hold."""
        rows, tapes = len(tokens), self._tapes
        tape = tapes[rows] = tapes.pop(rows) if rows in tapes else self._record(run, rows)
        if len(tapes) > _TAPES:
            del tapes[next(iter(tapes))]
        return tape.replay(_Step(tokens, positions, passes)) if tape else None

    def _record(self, run: Run, rows: int) -> Tape | None:
        tape = Tape()
        tokens = Given(tape, (rows, 1), lambda step: step.tokens)
        positions = Given(tape, (rows,), lambda step: step.positions)
        passes = [
            kernels.taped(Given(tape, (rows,), functools.partial(_pass_of, group)))
            for group, kernels in enumerate(self._kernels)
        ]
        try:
            tape.record(lambda: run(tokens, positions, passes))
        except Exception as error:  # noqa: BLE001  a symbol can break model code in any way
            log.debug("a decode of %d cannot be taped: %r", rows, error)
            return None
        return tape


def _pass_of(group: int, step: _Step) -> Pass:
    return step.passes[group]
