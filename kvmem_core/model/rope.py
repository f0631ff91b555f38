"""Makes a rotary embedding depend on each token's position alone.

Dynamic NTK scaling takes its frequencies from the position at which a pass ends, once that is past
the trained length. A token's keys would then depend on the chunk or the draft that it came in.
"""

from typing import Any

import mlx.core as mx

from kvmem_core.backends.shared.rebind import mix_in
from kvmem_core.backends.shared.rope import rotated_channels

_THRESHOLDS = ("original_max_position_embeddings", "max_position_embeddings")


class _ByPosition:
    """Rotates each token as a decode step would."""

    trained_length: int

    def __call__(self, x: mx.array, offset: int = 0) -> mx.array:
        rotate = super().__call__  # type: ignore[misc]
        length = x.shape[-2]
        if offset + length <= self.trained_length:
            return rotate(x, offset=offset)
        together = max(self.trained_length - offset, 1)
        pieces = [rotate(x[..., :together, :], offset=offset)]
        pieces += [
            rotate(x[..., at : at + 1, :], offset=offset + at) for at in range(together, length)
        ]
        return mx.concatenate(pieces, axis=-2)


def attach(module: Any) -> None:
    """Change a module if it is such a rotary embedding, which a trial shows."""
    dims = rotated_channels(module)
    if not dims:
        return
    x = mx.ones((1, 1, 10, dims))
    for name in _THRESHOLDS:
        if not (length := getattr(module, name, None)):
            continue
        # The same two tokens, in a pass that ends at the threshold and in one that crosses it.
        within = module(x[..., :2, :], offset=length - 2)
        across = module(x, offset=length - 2)[..., :2, :]
        if not mx.allclose(within, across, atol=1e-3):
            module.trained_length = length
            mix_in(module, _ByPosition)
            return
