"""Keeping MLX's RoPE kernel within CUDA's limits, where fewer than 32 channels rotate.

MLX fills a block of 1,024 threads along pairs of channels, then tokens, and then rows and heads.
With few channels and one token a row, the last axis gets more than the 64 threads that CUDA allows.
Repeating each row's token moves threads to the second axis.
"""

import math
from typing import Any

import mlx.core as mx

from kvmem_core.backends.shared.rebind import mix_in

_WIDE_ROPE = 32  # channels
_DEEPEST_BLOCK = 64
_HEADS_PER_THREAD = 4


class _NarrowRope:
    _repeats: int

    def __call__(self, x: mx.array, *args: Any, **options: Any) -> mx.array:
        rotate = super().__call__  # type: ignore[misc]
        depth = len(x) * -(-math.prod(x.shape[1:-2]) // _HEADS_PER_THREAD)
        if x.shape[-2] > 1 or depth <= _DEEPEST_BLOCK:
            return rotate(x, *args, **options)
        return rotate(mx.repeat(x, self._repeats, axis=-2), *args, **options)[..., :1, :]


def rotated_channels(module: Any) -> int | None:
    """Return how many channels a module rotates, if it is a rotary embedding."""
    kind = type(module).__name__.lower()
    if "rope" not in kind and "rotary" not in kind:
        return None
    return getattr(module, "dims", None) or getattr(module, "dim", None)


def widen_narrow_rope(model: Any) -> None:
    """Change this instance's rotary embeddings in place."""
    for module in model.modules():
        channels = rotated_channels(module)
        if channels and channels < _WIDE_ROPE and not isinstance(module, _NarrowRope):
            mix_in(module, _NarrowRope)
            vars(module)["_repeats"] = _WIDE_ROPE >> (channels.bit_length() - 1)
