"""Submitting a pass layer by layer. Left alone, MLX submits nothing until all of it is built.

In a short pass the device would idle meanwhile. In a long one MLX would then queue a dozen layers,
and since it allocates a result when it queues the operation, their activations come to gigabytes.
"""

import mlx.core as mx

from kvmem_core.backends.interface import Array

_LAYERS_AT_ONCE = 4  # of a short pass. On an H100, 2 gained no more and 8 gained less.


class Pacer:
    """Submits the layers of one pass. With `early`, a short one starts before it is built."""

    def __init__(self, long: bool, early: bool) -> None:
        self._long = long
        self._early = early
        self._layers = 0
        self._previous: mx.array | None = None

    def reached(self, attended: Array) -> None:
        if not isinstance(attended, mx.array):
            return
        self._layers += 1
        if self._long:  # a whole layer stays queued, so the device has work while the host builds
            mx.async_eval(attended)
            if self._previous is not None:
                mx.eval(self._previous)
            self._previous = attended
        elif self._early and self._layers % _LAYERS_AT_ONCE == 0:
            mx.async_eval(attended)
