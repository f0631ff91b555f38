"""Submitting a pass to the device layer by layer.

Left alone, MLX submits nothing until the whole pass is built. In a short pass, the device would
idle meanwhile. In a long one, MLX would queue a dozen layers at once. It allocates each result when
it queues the operation, so their activations would take gigabytes.
"""

import mlx.core as mx

from kvmem_core.backends.interface import Array

_LAYERS_AT_ONCE = 4  # of a short pass. On an H100, 2 gained no more and 8 gained less.


class Pacer:
    """Submits the layers of one pass. With `early`, a short pass starts before it is built."""

    def __init__(self, long: bool, early: bool) -> None:
        self._long = long
        self._early = early
        self._layers = 0
        self._previous: mx.array | None = None

    def reached(self, attended: Array) -> None:
        """Note that one more layer is built, up to this result of its attention."""
        if not isinstance(attended, mx.array):
            return
        self._layers += 1
        if self._long:
            # Wait only for the layer before, so that the device has work while the host builds.
            mx.async_eval(attended)
            if self._previous is not None:
                mx.eval(self._previous)
            self._previous = attended
        elif self._early and self._layers % _LAYERS_AT_ONCE == 0:
            mx.async_eval(attended)
