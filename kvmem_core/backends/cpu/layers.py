"""Moving an mlx-lm module's weights into the CPU kernels' panels."""

import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.mla import MultiLinear, QuantizedMultiLinear
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from kvmem_core.backends.cpu.host import HostArray, to_floats, to_mlx
from kvmem_core.backends.cpu.matrix import Matrix
from kvmem_core.backends.cpu.memory import Arena, release_freed
from kvmem_core.backends.cpu.modules import adapt
from kvmem_core.backends.cpu.replay.symbols import Given
from kvmem_core.backends.cpu.stack import Routing, Stack
from kvmem_core.backends.interface import Array, Switch
from kvmem_core.backends.shared.rebind import mix_in
from kvmem_core.backends.shared.weights import expert_layers

_MOVED = ("weight", "scales", "biases")
_FLOATS = (mx.float32, mx.bfloat16, mx.float16)


class _Panels:
    """One layer's matrices: one for each expert or head, or just one."""

    def __init__(self, module: Any, arena: Arena, switch: Switch) -> None:
        arrays = [module[name] for name in _MOVED if module.get(name) is not None]
        bits = module.bits if len(arrays) > 1 else 0
        self.names, self.stacked = _MOVED[: len(arrays)], arrays[0].ndim == 3
        each = zip(*arrays, strict=True) if self.stacked else [arrays]
        self.matrices = [Matrix(arena, *parts, bits=bits) for parts in each]
        self.bias = to_floats(module["bias"]) if "bias" in module else None
        self.stack, self._switch = Stack(self.matrices, self.bias), switch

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
        chosen = np.asarray(indices)[..., None]
        routing = Routing(np.broadcast_to(chosen, np.broadcast_shapes(chosen.shape, x.shape[:-1])))
        rows = self._weights.stack(routing.sort(x), routing.runs)
        return self._weights.deliver(routing.unsort(rows))


class _Mixture(dict[str, Any]):
    """Sorts the tokens once for all the products of a layer of experts."""

    _stages: list[list[Stack]]
    activation: Any

    def __call__(self, x: Array, indices: Array) -> Array:
        if not isinstance(x, HostArray):
            return super().__call__(x, indices)  # type: ignore[misc]
        (firsts, (last,)), routing = self._stages, Routing(indices)
        rows = routing.sort(x[..., None, :])
        hidden = self.activation(*(stack(rows, routing.runs) for stack in firsts))
        return routing.unsort(last(hidden, routing.runs))


class _PerHead(dict[str, Any]):
    """MLX keeps its copy, which is small, for the form of attention that needs the transpose."""

    _weights: _Panels

    def __call__(self, x: Array, transpose: bool = True) -> Array:
        if not (isinstance(x, HostArray) and transpose):
            return super().__call__(x, transpose)  # type: ignore[misc]
        heads, by_head = len(self._weights.matrices), x.swapaxes(0, 1)
        rows = by_head.reshape(-1, x.shape[-1])
        rows = self._weights.stack(rows, [(len(rows) // heads, np.arange(heads))])
        return rows.reshape(heads, *by_head.shape[1:-1], -1).swapaxes(0, 1)


_STAND_INS = {
    nn.Linear: _Linear,
    nn.QuantizedLinear: _Linear,
    nn.Embedding: _Embedding,
    nn.QuantizedEmbedding: _Embedding,
    SwitchLinear: _Experts,
    QuantizedSwitchLinear: _Experts,
    MultiLinear: _PerHead,
    QuantizedMultiLinear: _PerHead,
}


def accelerate(model: Any, arena: Arena | None = None) -> Switch:
    """Change this instance in place. Its activations become float32.

    Moved weights are no longer among `model.parameters()`, so read their dtype first.
    """
    # mlx-lm has activations as default arguments, so one instance serves every model.
    for module in model.modules():
        empty = {n: c for n, c in module.items() if isinstance(c, nn.Module) and not c}
        dict.update(module, {name: copy.copy(child) for name, child in empty.items()})
    arena = arena or Arena()
    switch = Switch()
    mixtures = list(expert_layers(model))
    for module in {id(module): module for module in model.modules()}.values():
        if type(module) in _STAND_INS and _is_covered(module):  # a subclass may differ
            _move(module, _Panels(module, arena, switch))
        else:
            adapt(module, switch)
    for module, stages in mixtures:
        if all(isinstance(layer, _Experts) for layers in stages for layer in layers):
            mix_in(module, _Mixture)
            vars(module)["_stages"] = [[x._weights.stack for x in layers] for layers in stages]
    mx.eval(model.parameters())
    mx.clear_cache()  # until now, each layer's buffers have served the next
    release_freed()
    return switch


def _move(module: Any, weights: _Panels) -> None:
    vars(module)["_weights"] = weights
    mix_in(module, _STAND_INS[type(module)])
    for name in weights.names if isinstance(module, _Moved) else ():
        del module[name]


def _is_covered(module: Any) -> bool:
    weight, stacked = module["weight"], _STAND_INS[type(module)] in (_Experts, _PerHead)
    if not weight.size or weight.ndim != 2 + stacked:
        return False
    if "scales" not in module:
        return weight.dtype in _FLOATS and weight.shape[-1] * weight.dtype.size % 4 == 0
    if module.mode == "affine":
        return module.scales.dtype in _FLOATS and module.biases.dtype == module.scales.dtype
    return module.mode == "mxfp4"
