"""Moving an mlx-lm module's weights into the CPU kernels' panels."""

import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from kvmem_core.backends.backend import Switch
from kvmem_core.backends.base import Array
from kvmem_core.backends.cpu.functions import replacements
from kvmem_core.backends.cpu.host import FLOAT32, HostArray, to_floats, to_mlx
from kvmem_core.backends.cpu.matrix import Matrix
from kvmem_core.backends.cpu.memory import Arena, release_freed
from kvmem_core.backends.cpu.symbols import Given
from kvmem_core.backends.rebind import mix_in, rebind

_MOVED = ("weight", "scales", "biases")
_FLOATS = (mx.float32, mx.bfloat16, mx.float16)


class _Panels:
    """One layer's matrices: one for each expert, or just one."""

    def __init__(self, module: Any, arena: Arena, switch: Switch) -> None:
        arrays = [module[name] for name in _MOVED if module.get(name) is not None]
        bits = module.bits if len(arrays) > 1 else 0
        self.names, self.stacked = _MOVED[: len(arrays)], arrays[0].ndim == 3
        each = zip(*arrays, strict=True) if self.stacked else [arrays]
        self.matrices = [Matrix(arena, *parts, bits=bits) for parts in each]
        self.bias = to_floats(module["bias"]) if "bias" in module else None
        self._switch = switch

    def original(self, name: str) -> mx.array:
        index = self.names.index(name)
        parts = [matrix.arrays(np.arange(matrix.outputs))[index] for matrix in self.matrices]
        return mx.stack(parts) if self.stacked else parts[0]

    def deliver(self, result: HostArray) -> Array:
        return result if self._switch.shortcuts else to_mlx(result)


class _Moved(dict[str, Any]):
    """A few architectures reach for a layer's weight. They get a copy, built at each use."""

    _weights: _Panels

    def __missing__(self, name: str) -> mx.array:
        if name not in self._weights.names:
            raise KeyError(name)
        return self._weights.original(name)

    def __getattr__(self, name: str) -> Any:
        if name in _MOVED and name in self._weights.names:
            return self[name]
        return nn.Module.__getattr__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._weights.names:  # the layer goes back to MLX's own code
            dict.update(self, {other: self[other] for other in self._weights.names})
            stock = next(base for base in type(self).__mro__ if not issubclass(base, _Moved))
            object.__setattr__(self, "__class__", stock)
            del vars(self)["_weights"]
            self[name] = value
        else:
            super().__setattr__(name, value)


class _Linear(_Moved):
    def __call__(self, x: Array) -> Array:
        weights = self._weights
        result = weights.matrices[0](x)
        if weights.bias is not None:
            result += weights.bias
        return weights.deliver(result)


class _Embedding(_Moved):
    def __call__(self, x: Array) -> Array:
        matrix = self._weights.matrices[0]
        if isinstance(x, Given):
            return x.tape.fed((*x.shape, matrix.inputs), lambda step: matrix.look_up(x.read(step)))
        return self._weights.deliver(matrix.look_up(np.asarray(x)))

    def as_linear(self, x: Array) -> Array:
        return self._weights.deliver(self._weights.matrices[0](x))


class _Experts(_Moved):
    def __call__(self, x: Array, indices: Array, sorted_indices: bool = False) -> Array:
        weights, inputs, chosen = self._weights, to_floats(x), np.asarray(indices)
        batch, (rows, width) = inputs.shape[:-2], inputs.shape[-2:]
        inputs = inputs.reshape(-1, rows, width)
        sources, chosen = np.broadcast_arrays(np.arange(len(inputs)).reshape(batch), chosen)
        shape, sources, chosen = chosen.shape, sources.ravel(), chosen.ravel()
        out = HostArray((len(chosen), rows, weights.matrices[0].outputs), FLOAT32)
        for expert in np.unique(chosen):
            places = np.flatnonzero(chosen == expert)
            out[places] = weights.matrices[expert](inputs[sources[places]])
        if weights.bias is not None:
            out += weights.bias[chosen, None]
        return weights.deliver(out.reshape(*shape, *out.shape[1:]).view(HostArray))


class _Norm(dict[str, Any]):
    _switch: Switch
    _on_host: HostArray

    @property
    def weight(self) -> Array:  # so that Gemma's `1 + weight` stays out of MLX
        return self._on_host if self._switch.shortcuts else self["weight"]


_STAND_INS = {
    nn.Linear: _Linear,
    nn.QuantizedLinear: _Linear,
    nn.Embedding: _Embedding,
    nn.QuantizedEmbedding: _Embedding,
    SwitchLinear: _Experts,
    QuantizedSwitchLinear: _Experts,
}


def accelerate(model: Any) -> Switch:
    """Change this instance in place. Its activations become float32.

    Moved weights are no longer among `model.parameters()`, so read their dtype first.
    """
    # mlx-lm has activations as default arguments, so one instance serves every model.
    for module in model.modules():
        empty = {n: c for n, c in module.items() if isinstance(c, nn.Module) and not c}
        dict.update(module, {name: copy.copy(child) for name, child in empty.items()})
    arena, switch = Arena(), Switch()
    for module in {id(module): module for module in model.modules()}.values():
        if type(module) in _STAND_INS and _is_covered(module):  # a subclass may differ
            weights = vars(module)["_weights"] = _Panels(module, arena, switch)
            mix_in(module, _STAND_INS[type(module)])
            for name in weights.names:
                del module[name]
            mx.clear_cache()  # or MLX would keep the freed buffers, and the model be there twice
            continue
        if "RMSNorm" in type(module).__name__ and "weight" in module:
            weight = module["weight"] = module["weight"].astype(mx.float32)
            vars(module).update(_switch=switch, _on_host=to_floats(weight).view(HostArray))
            mix_in(module, _Norm)
        rebind(module, **replacements(module.__class__))
    mx.eval(model.parameters())
    release_freed()
    return switch


def _is_covered(module: Any) -> bool:
    weight = module["weight"]
    if not weight.size or weight.ndim != 2 + (_STAND_INS[type(module)] is _Experts):
        return False
    if "scales" not in module:
        return weight.dtype in _FLOATS and weight.shape[-1] * weight.dtype.size % 4 == 0
    if module.mode == "affine":
        return module.scales.dtype in _FLOATS and module.biases.dtype == module.scales.dtype
    return module.mode == "mxfp4"
