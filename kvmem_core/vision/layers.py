"""What the towers share."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from kvmem_core.backends.interface import Array, Backend, Span
from kvmem_core.cache.spec import PAGE, GroupSpec


class Device:
    """Runs a tower on a backend: in host arrays on the CPU, and in MLX's elsewhere."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def load(self, module: Any, weights: dict[str, Array], quantization: Any) -> None:
        """Fill a module, with each layer quantized if it was saved so."""
        if quantization:
            nn.quantize(
                module,
                quantization["group_size"],
                quantization["bits"],
                mode=quantization.get("mode", "affine"),
                class_predicate=lambda path, _: f"{path}.scales" in weights,
            )
        module.load_weights(list(weights.items()))
        module.eval()
        mx.eval(module.parameters())
        if self._backend.name == "cpu":
            self._backend.adopt(module).shortcuts = True

    def attend(self, queries: Array, keys: Array, values: Array, scale: float) -> Array:
        """Attention in both directions, over `[tokens, heads, dim]`."""
        if isinstance(queries, mx.array):
            by_head = (x.transpose(1, 0, 2)[None] for x in (queries, keys, values))
            return mx.fast.scaled_dot_product_attention(*by_head, scale=scale)[0].transpose(1, 0, 2)
        # The causal kernels serve, if all the queries pose as heads of the last token.
        count, heads, dim = queries.shape
        pages = -(-count // PAGE)
        kernels = self._backend.kernels(GroupSpec(1, heads, dim, dim, "float32", 16, None, False))
        kernels.exact.resize(pages)
        slots = ~np.arange(pages, dtype=np.int32)
        kernels.begin([Span(0, count, slots)]).append(0, keys, values)
        folded = queries.transpose(1, 0, 2).reshape(1, heads * count, dim)
        output = kernels.begin([Span(count - 1, 1, slots)]).attend(0, folded, scale)
        return output.reshape(heads, count, dim).transpose(1, 0, 2)


def evaluated(x: Array) -> Array:
    if isinstance(x, mx.array):
        mx.eval(x)
    return x
