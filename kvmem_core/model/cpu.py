"""Moving one loaded model's arithmetic from MLX's slow CPU build to the CPU kernels."""

import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from kvmem_core.kernels.cpu.host import HostArray, to_floats
from kvmem_core.kernels.cpu.memory import Arena, release_freed
from kvmem_core.model.cpu_functions import replacements
from kvmem_core.model.cpu_layers import Weights, move_weights
from kvmem_core.model.rebind import rebind


class Accelerated:
    """With `host_arrays` off, every module takes and returns MLX arrays, so any model works.

    With it on, activations are `HostArray`s from the embedding onwards and most never reach MLX.
    Model code that was not written for that may then raise or be wrong, so check before use.
    """

    def __init__(self, moved: list[Weights], norms: list[Any], weight_bytes: int) -> None:
        self.weight_bytes = weight_bytes
        self._moved, self._norms = moved, norms
        self._host_arrays = False

    @property
    def host_arrays(self) -> bool:
        return self._host_arrays

    @host_arrays.setter
    def host_arrays(self, on: bool) -> None:
        self._host_arrays = on
        for weights in self._moved:
            weights.host_arrays = on
        for norm in self._norms:
            # An attribute hides the parameter, so that Gemma's `1 + weight` stays out of MLX.
            vars(norm).pop("weight", None)
            if on:
                vars(norm)["weight"] = to_floats(norm["weight"]).view(HostArray)


def accelerate(model: Any) -> Accelerated:
    """Change this instance in place. Its activations become float32.

    Moved weights are no longer among `model.parameters()`, so read their dtype first.
    """
    _own_shared_modules(model)
    arena, moved, norms = Arena(), [], []
    for module in {id(module): module for module in model.modules()}.values():
        if weights := move_weights(module, arena):
            moved.append(weights)
            mx.clear_cache()  # or MLX would keep the freed buffers, and the model be there twice
            continue
        if "RMSNorm" in type(module).__name__ and "weight" in module:
            module["weight"] = module["weight"].astype(mx.float32)
            norms.append(module)
        rebind(module, **replacements(module.__class__))
    rest = [array for _, array in tree_flatten(model.parameters())]
    mx.eval(rest)
    release_freed()
    return Accelerated(moved, norms, sum(part.nbytes for part in moved + rest))


def _own_shared_modules(model: Any) -> None:
    # mlx-lm has activations as default arguments, so one instance serves every model.
    for module in model.modules():
        for name, child in list(module.items()):
            if isinstance(child, nn.Module) and not child:
                module[name] = copy.copy(child)
