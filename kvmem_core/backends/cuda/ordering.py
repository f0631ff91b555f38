"""The order of a group's launches.

Kernels write into pools that MLX takes for read-only inputs, and MLX runs launches side by side
unless one reads what another returns. So each takes the result of the one before as an input.
A replayed pass uses the same pools from a stream of its own, so the two take turns. To change turns
the host must wait, so between replays, pages are copied and sealed on that stream too.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import mlx.core as mx
import numpy as np

from kvmem_core.backends.cuda.jit import Blocks, Kernel, Launch

# The result of a kernel that has none. A scalar would be in memory shared with the host.
TOKEN_SHAPE = (16,)


class ReplayQueue(Protocol):
    def start(self, kernel: Kernel, jobs: np.ndarray, blocks: Blocks) -> None: ...

    def synchronize(self) -> None: ...


class LaunchOrder:
    def __init__(self) -> None:
        self._last = mx.zeros(TOKEN_SHAPE)
        self.deferred: Callable[[], None] | None = None  # adds a launch that was held back
        self._unsent = self._unfinished = False
        self._replays: ReplayQueue | None = None
        self._replaying = False  # that stream may still use the pools

    def end(self) -> mx.array:
        """Return an array whose evaluation runs every launch so far."""
        deferred, self.deferred = self.deferred, None
        if deferred:
            deferred()
        return self._last

    def launch(
        self,
        kernel: Kernel,
        inputs: Sequence[mx.array],
        blocks: Blocks,
        shapes: Sequence[Sequence[int]] = (TOKEN_SHAPE,),
        dtype: mx.Dtype = mx.float32,
        scalars: Sequence[int | float] = (),
    ) -> list[mx.array]:
        outputs = kernel([*inputs, self._extend()], blocks, shapes, dtype, scalars)
        self._last = outputs[0]
        return outputs

    def repeat(self, launch: Launch, *inputs: mx.array) -> mx.array:
        """As `launch`, for a prepared one with one output."""
        (self._last,) = launch(*inputs, self._extend())
        return self._last

    def start(
        self, kernel: Kernel, jobs: np.ndarray, blocks: Blocks, pools: list[mx.array]
    ) -> None:
        """Submit a kernel that finds `pools` by address. Call `wait` before they are dropped."""
        if self._replays and not (self._unfinished or self.deferred):
            self._replaying = True
            self._replays.start(kernel, jobs, blocks)
            return
        self._last = mx.depends(self.launch(kernel, [mx.array(jobs)], blocks)[0], pools)
        self.submit()

    def submit(self) -> None:
        """Send every launch so far to the device, without waiting for them."""
        last = self.end()
        if self._unsent:
            # A pass that cannot be evaluated must not take all later ones with it.
            self._last, self._unsent = mx.zeros(TOKEN_SHAPE), False
            mx.async_eval(last)
            self._last = last

    def wait(self) -> None:
        """Return once nothing on the device uses the pools."""
        self._take_turn()
        self.submit()
        mx.eval(self._last)
        self._unfinished = False

    def discard(self) -> None:
        """Drop the launches of a pass that failed, or the next pass would fail on them too."""
        self._last = mx.zeros(TOKEN_SHAPE)
        self.deferred = None

    def give_way(self, replays: ReplayQueue) -> None:
        """Finish every launch so far. The next one through MLX will wait for `replays`."""
        if self._unfinished:
            self.wait()
        self._replays = replays
        self._replaying = True

    def _extend(self) -> mx.array:
        self._take_turn()
        self._unsent = self._unfinished = True
        return self.end()

    def _take_turn(self) -> None:
        if self._replays and self._replaying:
            self._replaying = False
            self._replays.synchronize()
