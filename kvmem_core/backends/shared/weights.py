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
    counts: collections.Counter[str] = collections.Counter()
    for module in model.modules():
        quantized = "scales" in module
        if mark in vars(module) or not (quantized or isinstance(module, _PRODUCTS)):
            continue
        form = f"{module.bits}-bit {module.mode}" if quantized else str(module.weight.dtype)
        counts[f"{type(module).__name__} ({form.removeprefix('mlx.core.')})"] += 1
    return [f"{count} x {kind}: MLX's own product" for kind, count in counts.items()]
