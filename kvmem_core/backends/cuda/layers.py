"""Moving one loaded model's weight products to the CUDA kernels.

In a long pass, a dense layer's quantized weights are dequantized for cuBLAS, a matrix at a time.
MLX's own product for them is slower, and takes over a minute to compile.
"""

import collections
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from kvmem_core.backends.cuda import jit
from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.experts import MAX_EXPERTS, ExpertProducts, Routing, route
from kvmem_core.backends.cuda.formats import Format
from kvmem_core.backends.cuda.linear import MAX_TOKENS, Products
from kvmem_core.backends.cuda.replay import recording
from kvmem_core.backends.interface import Switch
from kvmem_core.backends.shared.rebind import mix_in
from kvmem_core.backends.shared.rope import widen_narrow_rope
from kvmem_core.backends.shared.weights import expert_layers

# Layers of one module with these names usually get the same input.
_SIBLINGS = [
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    ("in_proj_qkvz", "in_proj_ba"),
]


class _Siblings:
    """Fuses the products of layers with one input: the first to be called computes them all."""

    def __init__(self, products: Products, switch: Switch) -> None:
        self.products, self._switch = products, switch
        self._input: mx.array | None = None
        self._results: dict[int, mx.array] = {}

    def product(self, x: mx.array, place: int) -> mx.array | None:
        if x is not self._input or place not in self._results:
            if not (results := self._switch.shortcuts and self.products(x)):
                return None
            if len(results) == 1:
                return results[0]
            self._input, self._results = x, dict(enumerate(results))
        result = self._results.pop(place)
        if not self._results:
            self._input = None
        return result


def _dequantized(module: Any, rows: mx.array | None = None) -> mx.array:
    arrays = [x if rows is None else x[rows] for x in _arrays(module)]
    if len(arrays) == 1:
        return arrays[0]
    return mx.dequantize(*arrays, group_size=module.group_size, bits=module.bits, mode=module.mode)


class _Multiplies(dict[str, Any]):
    _ours: _Siblings
    _place: int

    def _times(self, x: mx.array) -> mx.array:
        if (result := self._ours.product(x, self._place)) is not None:
            return result
        weight = _dequantized(self)
        return x @ (weight.astype(x.dtype) if "scales" in self else weight).T


class _Linear(_Multiplies):
    def __call__(self, x: mx.array) -> mx.array:
        return self._times(x) + self["bias"] if "bias" in self else self._times(x)


class _Embedding(_Multiplies):
    as_linear = _Multiplies._times

    def __call__(self, x: mx.array) -> mx.array:
        if recording.current.get():
            return self._ours.products.look_up(x)
        return super().__call__(x)  # type: ignore[misc]


class _DequantizedExperts(dict[str, Any]):
    """The reference that the probe runs, with no product that MLX would have to compile."""

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        few = indices.size < len(self["weight"])
        weights = _dequantized(self, indices.flatten() if few else None).astype(x.dtype)
        places = mx.arange(indices.size).reshape(indices.shape) if few else indices
        y = mx.gather_mm(x, weights.swapaxes(-1, -2), None, places, sorted_indices=sorted_indices)
        return y + self["bias"][indices][..., None, :] if "bias" in self else y


class _Experts(dict[str, Any]):
    _stages: list[tuple[ExpertProducts, list[Any]]]
    _device: Device
    _switch: Switch
    activation: Any

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        (first, layers), last = self._stages
        # For long passes over plain weights, MLX's grouped product is the faster one.
        pays = first.form.group or indices.size <= MAX_TOKENS * indices.shape[-1]
        if not (self._switch.shortcuts and pays and x.dtype == first.form.dtype):
            return super().__call__(x, indices)  # type: ignore[misc]
        routing = route(self._device, indices, len(layers[0].weight))
        hidden = self.activation(*_stage(first, layers, x, routing, indices))
        return _stage(*last, hidden.astype(x.dtype), routing, indices)[0]


def _stage(
    products: ExpertProducts, layers: list[Any], x: mx.array, routing: Routing, indices: mx.array
) -> list[mx.array]:
    results = zip(layers, products(x, routing), strict=True)
    return [y + layer.bias[indices] if "bias" in layer else y for layer, y in results]


_STAND_INS = {
    nn.Linear: _Linear,
    nn.QuantizedLinear: _Linear,
    nn.Embedding: _Embedding,
    nn.QuantizedEmbedding: _Embedding,
}


def accelerate(model: Any, device: Device) -> Switch:
    """Change this instance in place."""
    widen_narrow_rope(model)
    switch = Switch()
    modules = model.modules() if device.mma else []
    # mxfp4's scales do not tell the dtype of the activations.
    floats = (m.weight.dtype for m in modules if "RMSNorm" in type(m).__name__ and "weight" in m)
    usual = next(floats, mx.bfloat16)
    for module, stages in expert_layers(model) if device.mma else ():
        _adopt_experts(module, stages, device, switch, usual)
    families = [[m.get(name) for name in names] for m in modules for names in _SIBLINGS]
    for family in [*families, *([module] for module in modules)]:
        alike = collections.defaultdict(list)
        for module in family:
            if type(module) in _STAND_INS and (form := _format(module, 2, usual)):
                alike[form].append(module)  # not a subclass, which may differ
        for form, members in alike.items():
            siblings = _Siblings(Products(device, form, list(map(_prepared, members))), switch)
            for place, module in enumerate(members):
                mix_in(module, _STAND_INS[type(module)])
                vars(module).update(_ours=siblings, _place=place)
    jit.compile_ahead(_kernels(modules))
    return switch


def _kernels(modules: list[Any]) -> Iterator[jit.Kernel]:
    for module in modules:
        if isinstance(module, _Multiplies):
            yield from module._ours.products.kernels()
        elif isinstance(module, _Experts):
            for products, _ in module._stages:
                yield from products.kernels()


def _adopt_experts(
    module: Any, products: list[list[Any]], device: Device, switch: Switch, usual: mx.Dtype
) -> None:
    stages = []
    for layers in products:
        stock = all(type(layer) in (SwitchLinear, QuantizedSwitchLinear) for layer in layers)
        form, *others = {_format(layer, 3, usual) for layer in layers} if stock else {None}
        if not form or others or len(layers[0].weight) > MAX_EXPERTS:
            return
        stages.append((ExpertProducts(device, form, list(map(_prepared, layers))), layers))
    mix_in(module, _Experts)
    vars(module).update(_stages=stages, _device=device, _switch=switch)
    for layer in (layer for _, layers in stages for layer in layers):
        vars(layer)["_ours"] = True
        if "scales" in layer:
            mix_in(layer, _DequantizedExperts)


def leaves_quantized_weights(model: Any) -> set[tuple[int, ...]]:
    """Return the shapes of the quantized weights for which MLX must compile its own products."""
    return {m["scales"].shape for m in model.modules() if "scales" in m and "_ours" not in vars(m)}


def _format(module: Any, axes: int, usual: mx.Dtype) -> Format | None:
    """Return None if the kernel does not cover this layer."""
    weight, form = module["weight"], None
    if weight.ndim != axes or not weight.size:
        return None
    if "scales" not in module:
        form = Format(weight.dtype, weight.shape[-1], 0)
    elif module.mode == "mxfp4":
        form = Format(usual, 8 * weight.shape[-1], module.group_size, microscaled=True)
    elif module.mode == "affine" and module.biases.dtype == module.scales.dtype:
        inputs = module.scales.shape[-1] * module.group_size
        form = Format(module.scales.dtype, inputs, module.group_size, module.bits)
    return form if form and form.supported else None


def _arrays(module: Any) -> list[mx.array]:
    return [module[name] for name in ("weight", "scales", "biases") if module.get(name) is not None]


def _prepared(module: Any) -> list[mx.array]:
    for name in ("weight", "scales", "biases"):
        if module.get(name) is not None:
            module[name] = mx.contiguous(module[name])  # or a view would be copied at each use
    mx.eval(arrays := _arrays(module))
    return arrays
