"""Moving one loaded model's weight products to the CUDA kernel, where a pass is short.

In a longer pass, 4-bit weights are dequantized for cuBLAS, a matrix at a time. MLX's own product
for them is slower, and takes over a minute to compile.
"""

import collections
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from kvmem_core.backends.backend import Switch
from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.linear import Format, Products
from kvmem_core.backends.rebind import mix_in

# Layers of one module with these names usually get the same input.
_SIBLINGS = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]


class _Siblings:
    """Fuses the products of layers with one input: the first to be called computes them all."""

    def __init__(self, products: Products, switch: Switch) -> None:
        self._products, self._switch = products, switch
        self._input: mx.array | None = None
        self._results: dict[int, mx.array] = {}

    def product(self, x: mx.array, place: int) -> mx.array | None:
        if x is not self._input or place not in self._results:
            if not (results := self._switch.shortcuts and self._products(x)):
                return None
            if len(results) == 1:
                return results[0]
            self._input, self._results = x, dict(enumerate(results))
        result = self._results.pop(place)
        if not self._results:
            self._input = None
        return result


class _Multiplies(dict[str, Any]):
    _siblings: _Siblings
    _place: int
    group_size: int

    def _times(self, x: mx.array) -> mx.array:
        if (result := self._siblings.product(x, self._place)) is not None:
            return result
        weight = self["weight"]
        if "scales" in self:
            weight = mx.dequantize(weight, self["scales"], self["biases"], self.group_size, 4)
        return x @ weight.T


class _Linear(_Multiplies):
    def __call__(self, x: mx.array) -> mx.array:
        return self._times(x) + self["bias"] if "bias" in self else self._times(x)


class _Embedding(_Multiplies):
    as_linear = _Multiplies._times


_STAND_INS = {
    nn.Linear: _Linear,
    nn.QuantizedLinear: _Linear,
    nn.Embedding: _Embedding,
    nn.QuantizedEmbedding: _Embedding,
}


def accelerate(model: Any, device: Device) -> Switch:
    """Change this instance in place."""
    switch = Switch()
    modules = model.modules()
    families = [[m.get(name) for name in names] for m in modules for names in _SIBLINGS]
    for family in [*families, *([module] for module in modules)]:
        alike = collections.defaultdict(list)
        for module in family:
            if device.mma and (form := _format(module)) and form.supported:
                alike[form].append(module)
        for form, members in alike.items():
            siblings = _Siblings(Products(device, form, list(map(_arrays, members))), switch)
            for place, module in enumerate(members):
                mix_in(module, _STAND_INS[type(module)])
                vars(module).update(_siblings=siblings, _place=place)
    return switch


def leaves_quantized_weights(model: Any) -> set[tuple[int, ...]]:
    """Return the shapes of the quantized weights for which MLX must compile its own products."""
    left = (m for m in model.modules() if "scales" in m and not isinstance(m, _Multiplies))
    return {module["scales"].shape for module in left}


def _format(module: Any) -> Format | None:
    """None if the kernel does not cover this layer. That includes subclasses, which may differ."""
    if type(module) not in _STAND_INS or module["weight"].ndim != 2 or not module["weight"].size:
        return None
    width = module["weight"].shape[1]
    if "scales" not in module:
        return Format(module["weight"].dtype, width, 0)
    if (module.mode, module.bits) != ("affine", 4) or module.biases.dtype != module.scales.dtype:
        return None
    return Format(module.scales.dtype, 8 * width, module.group_size)


def _arrays(module: Any) -> list[mx.array]:
    names = ["weight", "scales", "biases"] if "scales" in module else ["weight"]
    for name in names:
        module[name] = mx.contiguous(module[name])  # or a view would be copied at each use
    mx.eval(arrays := [module[name] for name in names])
    return arrays
