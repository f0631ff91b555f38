"""The order of a group's launches.

Kernels write into pools that MLX takes for read-only inputs, and MLX runs launches side by side
unless one reads what another returns. So each takes the result of the one before as an input.
"""

from collections.abc import Callable, Sequence

import mlx.core as mx

from kvmem_core.backends.cuda.jit import Blocks, Kernel, Launch

# The result of a kernel that has none. A scalar would be in memory shared with the host.
TOKEN_SHAPE = (16,)


class Chain:
    def __init__(self) -> None:
        self._last = mx.zeros(TOKEN_SHAPE)
        self.deferred: Callable[[], None] | None = None  # adds a launch that was held back

    def end(self) -> mx.array:
        """Evaluating this runs every launch so far."""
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
        outputs = kernel([*inputs, self.end()], blocks, shapes, dtype, scalars)
        self._last = outputs[0]
        return outputs

    def repeat(self, launch: Launch, *inputs: mx.array) -> mx.array:
        """As `launch`, for a prepared one with one output."""
        (self._last,) = launch(*inputs, self.end())
        return self._last

    def start(self, kernel: Kernel, jobs: mx.array, blocks: Blocks, pools: list[mx.array]) -> None:
        """Submit a kernel that finds `pools` by address, and keep them alive until it is done."""
        self._last = mx.depends(self.launch(kernel, [jobs], blocks)[0], pools)
        self.submit()

    def submit(self) -> None:
        """Send every launch so far to the device, without waiting for them."""
        # A pass that cannot be evaluated must not take all later ones with it.
        last, self._last = self.end(), mx.zeros(TOKEN_SHAPE)
        mx.async_eval(last)
        self._last = last

    def wait(self) -> None:
        self.submit()
        mx.eval(self._last)
