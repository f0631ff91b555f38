"""Where mlx-lm's model code meets our pages.

The model gets our caches. A paged cache stores the new keys and returns itself in their place,
and `attention`, which stands in for mlx-lm's function in this one model, runs the kernels on its
pages. A dense cache returns real arrays, for models that look at the keys themselves.
"""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import base

from kvmem_core.backends.interface import Array, Pass
from kvmem_core.backends.shared.pacing import Pacer
from kvmem_core.cache.spec import GroupSpec


class CachesFilled(Exception):
    """Ends a pass that needs no logits, once its last keys are stored."""


@dataclass(frozen=True)
class _WindowMask:
    """Lets `attention` check that a layer's mask and its cache agree on the window."""

    window: int


@dataclass(frozen=True)
class _RotaryKeys:
    """Stands in for the rotary keys of absorbed latent attention.

    The model multiplies its scaled rotary queries by these keys, and gives `attention` the product
    as its mask. Our kernels need the queries themselves, so these keys act as an identity matrix.
    """

    like: Array

    def swapaxes(self, first: int, second: int) -> Array:
        if isinstance(self.like, np.ndarray):
            return np.eye(self.like.shape[-1], dtype=np.float32)
        return mx.eye(self.like.shape[-1], dtype=self.like.dtype)


def _joined(latent: Array, rotary: Array) -> Array:
    if isinstance(latent, np.ndarray):
        return np.concatenate([latent, rotary], axis=-1).view(type(latent))
    return mx.concatenate([latent, rotary], axis=-1)


def attention(
    queries: Array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: Array | None = None,
) -> Array:
    """Run our kernels if the keys are a paged cache, and mlx-lm's function if they are arrays."""
    # `cache` cannot tell which: a layer that shares another's keys passes none.
    if not isinstance(keys, PagedCache):
        return base.scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)
    spec = keys.spec
    if values is not keys:
        raise TypeError("the model changes its values after caching them")
    if spec.latent:
        queries = _joined(queries * scale, mask)  # see `_RotaryKeys`
        scale = 1.0
    elif mask is not None and not (isinstance(mask, _WindowMask) and mask.window == spec.window):
        raise TypeError("the model makes its own attention mask")
    batch, heads, length, _ = queries.shape
    output = keys.step.attend(keys.layer, keys.by_token(queries), scale, sinks)
    keys.reached(output)
    if length == 1:
        return output.reshape(batch, heads, 1, spec.value_dim)
    return output.reshape(batch, length, heads, spec.value_dim).transpose(0, 2, 1, 3)


@dataclass(eq=False)
class PagedCache:
    """One layer's cache for one pass, with the methods that mlx-lm's models call."""

    step: Pass
    spec: GroupSpec
    layer: int
    offset: Any  # each row's position: a vector where the rows are different sequences
    pacer: Pacer
    takes_rows: bool  # the kernels take a decode's arrays in the model's own shape
    shift: int = 0  # `offset` minus the tokens that the sequence has cached
    unfilled: "set[PagedCache] | None" = None  # the pass ends early once this is empty
    both_ways: bool = False  # the new tokens see each other. Only a dense cache reads this.

    def reached(self, result: Array) -> None:
        """Note that this layer's attention is built."""
        self.pacer.reached(result)
        if self.unfilled is not None:
            self.unfilled.discard(self)
            if not self.unfilled:
                raise CachesFilled

    def by_token(self, x: Array) -> Array:
        """Turn the model's `[batch, heads, length, dim]` into `[tokens, heads, dim]`."""
        batch, heads, length, dim = x.shape
        if length > 1:
            return x.transpose(0, 2, 1, 3).reshape(batch * length, heads, dim)
        return x if self.takes_rows else x.reshape(batch, heads, dim)

    def make_mask(
        self, length: int, return_array: bool = False, window_size: int | None = None
    ) -> Any:
        return _WindowMask(window_size) if window_size else None

    def update_and_fetch(self, keys: Array, values: Array) -> tuple[Any, Any]:
        if self.spec.latent:
            self.step.append(self.layer, self.by_token(_joined(keys, values)), None)
            return self, _RotaryKeys(values)
        self.step.append(self.layer, self.by_token(keys), self.by_token(values))
        return self, self

    def keys_and_values(self) -> tuple[Any, Any]:  # for a later layer that shares this cache
        return self, self


class DenseCache(PagedCache):
    """Returns real arrays, for one sequence at a time. Only one layer is dequantized at once."""

    def make_mask(
        self, length: int, return_array: bool = False, window_size: int | None = None
    ) -> Any:
        cached = self.offset - self.shift
        past = cached - self.spec.first_position(cached)
        window = window_size or self.spec.window
        if self.both_ways:
            distance = mx.arange(past, past + length)[:, None] - mx.arange(past + length)
            return distance < window if window else None
        if window and past + length > window:
            return base.create_causal_mask(length, past, window)
        if length == 1:
            return None
        return base.create_causal_mask(length, past) if return_array else "causal"

    def update_and_fetch(self, keys: Array, values: Array) -> tuple[Any, Any]:
        super().update_and_fetch(keys, values)
        self.offset += keys.shape[2]
        self._dtype = keys.dtype
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        keys, values = self.step.fetch(self.layer, 0)
        self.reached(keys)
        if values is None:  # a latent page holds the compressed vector, and then its rotary part
            keys, values = mx.split(keys, [self.spec.value_dim], axis=-1)
        return keys[None].astype(self._dtype), values[None].astype(self._dtype)
