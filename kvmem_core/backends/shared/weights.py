"""Finding a model's weight products: its layers of experts, and those left to MLX."""

import collections
from collections.abc import Iterator
from typing import Any

import mlx.nn as nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchGLU, SwitchLinear, SwitchMLP

_PRODUCTS = nn.Linear | nn.QuantizedLinear | SwitchLinear | QuantizedSwitchLinear
_EXPERT_LAYERS = {
    SwitchGLU: (("up_proj", "gate_proj"), ("down_proj",)),
    SwitchMLP: (("fc1",), ("fc2",)),
}


def expert_layers(model: Any) -> Iterator[tuple[Any, list[list[Any]]]]:
    """Yield each layer of experts, with its products before the activation and after it."""
    for module in model.modules():
        if stages := _EXPERT_LAYERS.get(type(module)):
            yield module, [[module[name] for name in names] for names in stages]


def has_experts(model: Any) -> bool:
    return any(isinstance(module, SwitchGLU | SwitchMLP) for module in model.modules())


def left_to_mlx(model: Any, mark: str) -> list[str]:
    """Describe the layers with a weight product that lack the attribute `mark`, by format."""
    counts = collections.Counter(
        (type(m).__name__, f"{m.bits}-bit {m.mode}" if "scales" in m else str(m.weight.dtype)[9:])
        for m in model.modules()
        if (isinstance(m, _PRODUCTS) or "scales" in m) and mark not in vars(m)
    )
    return [f"{n} x {kind} ({form}): MLX's own product" for (kind, form), n in counts.items()]
