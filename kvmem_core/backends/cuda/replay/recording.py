"""Noting our own kernels' launches while a pass is traced, in place of running them.

A traced pass has `ROWS` tokens. Each result is a placeholder, distinct from all others.
"""

import bisect
import contextvars
import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from kvmem_core.backends.cuda.jit import Blocks, Kernel

ROWS = 5  # unlike any other size in a model, so that code which mixes tokens cannot pass unseen
MAX_ROWS = 512  # of a replayed pass
SIZES = (*range(1, 17), 32, 48, *range(64, MAX_ROWS + 1, 32))

# From a replay's real passes: a table to upload, and all else that launches depend on.
Source = Callable[[Sequence[Any]], tuple[np.ndarray, Hashable]]


def padded_rows(tokens: int) -> int:
    """Return the rows that replay this many tokens. Sizes are few, since each must be captured.

    The spare rows compute garbage. No kernel mixes rows, and none stores their keys or states.
    """
    return SIZES[bisect.bisect_left(SIZES, tokens)]


class Frame(NamedTuple):
    """What one graph is built for."""

    rows: int
    tables: tuple[tuple[int, Any], ...]  # for each source: its table's address, and the rest
    scratch: int = 0  # the address of memory that any launch may use while it runs


class Command(NamedTuple):
    """A launch, less its outputs, whose addresses go between the inputs and the scalars."""

    kernel: Kernel
    blocks: Blocks
    inputs: Sequence[mx.array | int]
    scalars: Sequence[int | float] = ()
    then: "Command | None" = None  # a launch that finishes this one's work, with the same outputs


Build = Callable[..., Command]  # takes a `Frame`, and the address of each operand


class Call(NamedTuple):
    operands: Sequence[mx.array]
    outputs: Sequence[mx.array]
    build: Build


class Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.traced = mx.array(0)  # MLX inlines a compiled function only if its input is traced
        self.sources: dict[Hashable, Source] = {}

    def call(
        self,
        operands: Sequence[mx.array],
        shapes: Sequence[Sequence[int]],
        dtype: mx.Dtype,
        build: Build,
    ) -> list[mx.array]:
        """Note a launch. Its operands and outputs are contiguous, with a row for each token."""
        if any(shape[0] != ROWS for shape in [*shapes, *(x.shape for x in operands)]):
            raise TypeError("the model keeps its tokens along another axis than the first")
        outputs = [
            (self.traced + mx.array(np.zeros(shape, bool))).astype(dtype) for shape in shapes
        ]
        # Copies, since `x *= y` gives the same Python object another value.
        self.calls.append(
            Call(list(map(copy.copy, operands)), list(map(copy.copy, outputs)), build)
        )
        return outputs

    def source(self, key: Hashable, source: Source) -> int:
        """Ask for a table at each replay, once for each key. Returns its place in a `Frame`."""
        self.sources.setdefault(key, source)
        return list(self.sources).index(key)


current: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar("recorder", default=None)


def launch(
    operands: Sequence[mx.array], shapes: Sequence[Sequence[int]], dtype: mx.Dtype, build: Build
) -> list[mx.array]:
    """Note a launch that needs no table, or outside a trace run it. Rows are all but one axis."""
    if recorder := current.get():
        return recorder.call(operands, shapes, dtype, build)
    rows = operands[0].size // operands[0].shape[-1]
    kernel, blocks, inputs, scalars, _ = build(Frame(rows, ()), *operands)
    return kernel(inputs, blocks, shapes, dtype, scalars)
