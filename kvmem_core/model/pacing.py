"""Keeping the host from running far ahead of the device in a long pass.

MLX allocates an operation's result when it queues it, and frees the inputs when it has run. Left
alone it queues a dozen layers, whose activations come to gigabytes.
"""

import mlx.core as mx

from kvmem_core.kernels.base import Array

_LONG_PASS_TOKENS = 256  # in a shorter one the device would wait for the host


class Pacer:
    """For one pass. A whole layer stays queued, so the device has work while the host builds."""

    def __init__(self, tokens: int) -> None:
        self._paces = tokens >= _LONG_PASS_TOKENS
        self._previous: mx.array | None = None

    def reached(self, attended: Array) -> None:
        if self._paces and isinstance(attended, mx.array):
            mx.async_eval(attended)
            if self._previous is not None:
                mx.eval(self._previous)
            self._previous = attended
