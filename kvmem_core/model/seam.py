"""Where mlx-lm's model code meets our pages.

The model gets our caches. A paged cache stores the new keys and returns a handle in their place,
and `attention`, which stands in for mlx-lm's function in this one model, runs the kernels on the
handle. A dense cache returns real arrays, for models that look at the keys themselves.
"""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models import base

from kvmem_core.cache.spec import GroupSpec
from kvmem_core.kernels.base import Array, Pass
from kvmem_core.model.pacing import Pacer
from kvmem_core.model.rebind import rebind


def attach(model: Any) -> None:
    for module in model.modules():
        rebind(module, scaled_dot_product_attention=attention)


def _by_token(x: Array) -> Array:
    batch, heads, length, dim = x.shape
    if length > 1:
        x = x.transpose(0, 2, 1, 3)
    return x.reshape(batch * length, heads, dim)


@dataclass(frozen=True)
class _WindowMask:
    """Lets `attention` check that a layer's mask and its cache agree on the window."""

    window: int


@dataclass(frozen=True)
class _Handle:
    step: Pass
    spec: GroupSpec
    layer: int
    pacer: Pacer


@dataclass(frozen=True)
class _RotaryKeys:
    """Absorbed attention scores these itself, and passes the scores as the mask.

    As an identity matrix they turn that mask into the scaled rotary queries, which we need.
    """

    like: Array

    def swapaxes(self, first: int, second: int) -> mx.array:
        return mx.eye(self.like.shape[-1], dtype=self.like.dtype)


def attention(
    queries: Array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: Array | None = None,
) -> Array:
    # Layers that share another's keys pass no cache, so the keys decide.
    if not isinstance(keys, _Handle):
        return base.scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)
    spec = keys.spec
    if values is not keys:
        raise TypeError("the model changes its values after caching them")
    if spec.latent:
        queries, scale = mx.concatenate([queries * scale, mask], axis=-1), 1.0
    elif mask is not None and not (isinstance(mask, _WindowMask) and mask.window == spec.window):
        raise TypeError("the model makes its own attention mask")
    batch, heads, length, _ = queries.shape
    output = keys.step.attend(keys.layer, _by_token(queries), scale, sinks)
    keys.pacer.reached(output)
    if length == 1:
        return output.reshape(batch, heads, 1, spec.value_dim)
    return output.reshape(batch, length, heads, spec.value_dim).transpose(0, 2, 1, 3)


class PagedCache:
    """`offset` is each row's position: a vector where the rows are different sequences."""

    def __init__(self, step: Pass, spec: GroupSpec, layer: int, offset: Any, pacer: Pacer) -> None:
        self._handle = _Handle(step, spec, layer, pacer)
        self.offset = offset

    def make_mask(
        self, length: int, return_array: bool = False, window_size: int | None = None
    ) -> Any:
        return _WindowMask(window_size) if window_size else None

    def update_and_fetch(self, keys: Array, values: Array) -> tuple[Any, Any]:
        handle = self._handle
        if handle.spec.latent:
            joined = mx.concatenate([keys, values], axis=-1)
            handle.step.append(handle.layer, _by_token(joined), None)
            return handle, _RotaryKeys(values)
        handle.step.append(handle.layer, _by_token(keys), _by_token(values))
        return handle, handle


class DenseCache(PagedCache):
    """For one sequence at a time. Only the layer in hand is ever dequantized."""

    def make_mask(
        self, length: int, return_array: bool = False, window_size: int | None = None
    ) -> Any:
        spec = self._handle.spec
        past = self.offset - spec.first_position(self.offset)
        window = window_size or spec.window
        if window and past + length > window:
            return base.create_causal_mask(length, past, window)
        if length == 1:
            return None
        return base.create_causal_mask(length, past) if return_array else "causal"

    def update_and_fetch(self, keys: Array, values: Array) -> tuple[Any, Any]:
        super().update_and_fetch(keys, values)
        self.offset += keys.shape[2]
        handle = self._handle
        all_keys, all_values = handle.step.fetch(handle.layer, 0)
        handle.pacer.reached(all_keys)
        if all_values is None:
            all_keys, all_values = mx.split(all_keys, [handle.spec.value_dim], axis=-1)
        return all_keys[None].astype(keys.dtype), all_values[None].astype(values.dtype)
