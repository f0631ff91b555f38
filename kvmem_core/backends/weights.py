"""Finding the weight products that a backend has left to MLX."""

import collections
from typing import Any

import mlx.nn as nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

_PRODUCTS = nn.Linear | nn.QuantizedLinear | SwitchLinear | QuantizedSwitchLinear


def left_to_mlx(model: Any, mark: str) -> list[str]:
    """Describe the layers with a weight product that lack the attribute `mark`, by format."""
    counts = collections.Counter(
        (type(m).__name__, f"{m.bits}-bit {m.mode}" if "scales" in m else str(m.weight.dtype)[9:])
        for m in model.modules()
        if (isinstance(m, _PRODUCTS) or "scales" in m) and mark not in vars(m)
    )
    return [f"{n} x {kind} ({form}): MLX's own product" for (kind, form), n in counts.items()]
