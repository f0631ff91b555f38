"""What accelerated model code finds under `mx`, `nn` and the names of mlx-lm's activations.

The common functions run in the CPU kernels. The rest are MLX's own, with host arrays converted
on the way in and out. None keeps any state: a result is a host array if an argument was.
"""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models import activations, base, gated_delta, gemma3_text

from kvmem_core.backends.cpu import elementwise
from kvmem_core.backends.cpu.host import HostArray, to_mlx
from kvmem_core.backends.cpu.replay.symbols import Symbol
from kvmem_core.backends.interface import Array

Function = Callable[..., Any]


def _to_host(value: Any) -> Any:
    is_activation = isinstance(value, mx.array) and value.dtype == mx.float32
    return np.array(value).view(HostArray) if is_activation else value


@functools.cache
def _through_mlx(function: Function) -> Function:
    def call(*args: Any, **options: Any) -> Any:
        hosted = False

        def convert(value: Any) -> Any:
            nonlocal hosted
            if isinstance(value, HostArray):
                hosted = True
                return to_mlx(value)
            return value

        result = function(*tree_map(convert, args), **tree_map(convert, options))
        return tree_map(_to_host, result) if hosted else result

    return call


class _StandIn:
    def __init__(self, module: Any, **replacements: Any) -> None:
        self._module = module
        vars(self).update(replacements)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if callable(value) and not isinstance(value, type):
            value = _through_mlx(value)
        setattr(self, name, value)
        return value


def _split(x: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    if isinstance(x, Symbol):
        return x.split(indices_or_sections, axis)
    if not isinstance(x, HostArray):
        return list(mx.split(x, indices_or_sections, axis))
    return np.split(x, indices_or_sections, axis)


def _on_host(ours: Function, stock: Function) -> Function:
    """Use `ours` where the first argument is, or ends with, one of our arrays."""

    def call(first: Any, *args: Any, **options: Any) -> Any:
        hosted = isinstance(first[-1] if isinstance(first, list) else first, Symbol | HostArray)
        return (ours if hosted else _through_mlx(stock))(first, *args, **options)

    return call


def _concatenate(arrays: list[Array], axis: int = 0) -> Array:
    full = [array for array in arrays if array.size]  # a convolution's past is empty
    return full[0] if len(full) == 1 else _through_mlx(mx.concatenate)(arrays, axis)


def _unflatten(x: Array, axis: int, shape: tuple[int, ...]) -> Array:
    return x.reshape(*x.shape[:axis], *shape, *x.shape[axis:][1:])


def _normalize_qk(q: Array, k: Array, *, inv_scale: float, eps: float) -> tuple[Array, Array]:
    weight, eps = np.full(q.shape[-1], inv_scale, np.float32), eps * inv_scale**2
    return elementwise.rms_norm(q, weight * inv_scale, eps), elementwise.rms_norm(k, weight, eps)


def _softmax(x: Array, axis: int | None = None, precise: bool = False) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _argpartition(x: Array, kth: int, axis: int = -1) -> mx.array:
    """Break ties by the index, as MLX does. Models may index MLX's arrays with the result."""
    return mx.array(np.asarray(x).argsort(axis, kind="stable").astype(np.uint32))


_HOSTED: dict[str, Function] = {
    "argpartition": _argpartition,
    "concatenate": _concatenate,
    "contiguous": lambda x: x,  # each kernel sees to that
    "expand_dims": np.expand_dims,
    "sigmoid": elementwise.sigmoid,
    "softmax": _softmax,
    "sum": np.sum,
    "take_along_axis": lambda x, picks, axis: np.take_along_axis(x, np.asarray(picks), axis),
    "unflatten": _unflatten,
}
_FAST = _StandIn(
    mx.fast, layer_norm=elementwise.layer_norm, rms_norm=elementwise.rms_norm, rope=elementwise.rope
)
_REPLACEMENTS = {
    id(mx): _StandIn(
        mx, fast=_FAST, split=_split, **{n: _on_host(f, getattr(mx, n)) for n, f in _HOSTED.items()}
    ),
    id(gated_delta.normalize_qk): _on_host(_normalize_qk, gated_delta.normalize_qk),
    id(activations.precise_swiglu): _on_host(
        lambda _, gate, x: elementwise.swiglu(gate, x), activations.precise_swiglu
    ),
    id(nn): _StandIn(
        nn, silu=elementwise.silu, gelu_approx=elementwise.gelu_approx, relu2=elementwise.relu2
    ),
    id(nn.silu): elementwise.silu,
    id(nn.gelu_approx): elementwise.gelu_approx,
    id(activations.swiglu): elementwise.swiglu,
    id(activations.swiglu_oai): _on_host(elementwise.swiglu_oai, activations.swiglu_oai),
    id(gemma3_text.clip_residual): operator.add,  # it clips in float16 only
    id(base.scaled_dot_product_attention): _through_mlx(base.scaled_dot_product_attention),
}
_COMPILED = type(activations.swiglu)


def _is_mlx_helper(value: Any) -> bool:
    """Whether this is a plain function, whose own `mx` would get our host arrays."""
    return isinstance(value, types.FunctionType) and "mx" in value.__code__.co_names


@functools.cache
def replacements(kind: type) -> dict[str, Any]:
    """The globals to rebind in this class's methods."""
    names = {}
    for owner in kind.__mro__:
        for method in vars(owner).values():
            if isinstance(method, types.FunctionType) and owner is not nn.Module:
                for name, value in method.__globals__.items():
                    if id(value) in _REPLACEMENTS:
                        names[name] = _REPLACEMENTS[id(value)]
                    elif isinstance(value, _COMPILED) or _is_mlx_helper(value):
                        names[name] = _through_mlx(value)
    return names
