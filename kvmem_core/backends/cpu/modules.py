"""Letting the modules that keep their own code take host arrays."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from kvmem_core.backends.cpu import elementwise
from kvmem_core.backends.cpu.functions import replacements
from kvmem_core.backends.cpu.host import HostArray, to_floats, to_mlx
from kvmem_core.backends.interface import Array, Switch
from kvmem_core.backends.shared.rebind import mix_in, rebind

_MAX_ROUTER = 1 << 22  # weights, of which there is a second copy


class _Activation(dict[str, Any]):
    """MLX's activation modules hold their functions where `rebind` cannot reach."""

    def __call__(self, x: Array) -> Array:
        if isinstance(self, nn.ReLU2):
            return elementwise.relu2(x)
        y = super().__call__(to_mlx(x))  # type: ignore[misc]
        return np.array(y).view(HostArray) if isinstance(x, HostArray) else y


class _OnHost(dict[str, Any]):
    """Keeps Gemma's `1 + weight` and a router's `x @ weight.T` out of MLX."""

    _switch: Switch
    _on_host: HostArray

    @property
    def weight(self) -> Array:
        return self._on_host if self._switch.shortcuts else self["weight"]


def adapt(module: Any, switch: Switch) -> None:
    """Change this instance in place."""
    weight = module.get("weight")
    if isinstance(weight, mx.array) and mx.issubdtype(weight.dtype, mx.floating):
        if is_norm := "RMSNorm" in type(module).__name__:
            module["weight"] = weight.astype(mx.float32)
        if is_norm or (weight.ndim == 2 and weight.size <= _MAX_ROUTER):
            vars(module).update(_switch=switch, _on_host=to_floats(weight).view(HostArray))
            mix_in(module, _OnHost)
    if type(module).__module__ == nn.ReLU.__module__:
        mix_in(module, _Activation)
    else:
        rebind(module, **replacements(module.__class__))
