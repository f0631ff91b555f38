"""Reading a cache spec from the caches that mlx-lm itself builds for a model."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models import cache as stock

from kvmem_core.cache.spec import ITEM_BYTES, CacheSpec, Field, GroupSpec
from kvmem_core.errors import UnsupportedModelError


@dataclass(frozen=True)
class AttentionLayer:
    group: int
    layer: int


@dataclass(frozen=True)
class RecurrentLayer:
    fields: tuple[int | None, ...]  # for each of its arrays, the index in `CacheSpec.state`


def dtype_name(array: mx.array) -> str:
    return str(array.dtype).rpartition(".")[2]


class _PageShape(NamedTuple):
    """Layers that agree in all of these form one group."""

    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None


class LayerMap:
    """Maps each cache that a model takes to its place in a `CacheSpec`.

    `filled` are stock caches after a pass. With `latent`, they are read as absorbed attention,
    which caches one compressed vector in place of keys and its rotary part in place of values.
    """

    def __init__(self, filled: list[Any], dtype: str, bits: int, *, latent: bool) -> None:
        self._latent = latent
        self._layer_counts: collections.Counter[_PageShape] = collections.Counter()
        self._state: list[Field] = []
        self._layers = list(map(self._read, filled))
        if dtype == "float32" and bits < 16:
            dtype = "bfloat16"  # the scales of packed pages have 16 bits
        groups = tuple(
            GroupSpec(count, kv_heads, key_dim, value_dim, dtype, bits, window, latent)
            for (kv_heads, key_dim, value_dim, window), count in self._layer_counts.items()
        )
        self.spec = CacheSpec(groups, tuple(self._state))

    def caches(self, build: Callable[[AttentionLayer | RecurrentLayer], Any]) -> list[Any]:
        """Build the list of caches to call the model with."""
        return [
            stock.CacheList(*map(build, layer)) if isinstance(layer, list) else build(layer)
            for layer in self._layers
        ]

    def _read(self, cache: Any) -> Any:
        if type(cache) is stock.CacheList:
            return list(map(self._read, cache.caches))
        if type(cache) is stock.ArraysCache:
            fields = [None if array is None else self._add_field(array) for array in cache.cache]
            return RecurrentLayer(tuple(fields))
        if type(cache) is stock.KVCache:
            return self._add_attention(cache, window=None)
        if type(cache) is stock.RotatingKVCache and not cache.keep:
            return self._add_attention(cache, window=cache.max_size)
        raise UnsupportedModelError(f"its layers keep a {type(cache).__name__}")

    def _add_attention(self, cache: Any, window: int | None) -> AttentionLayer:
        if cache.keys is None or 0 in (cache.keys.shape[-1], cache.values.shape[-1]):
            raise UnsupportedModelError("one of its caches holds no keys or no values")
        _, kv_heads, _, key_dim = cache.keys.shape
        value_dim = cache.values.shape[-1]
        if self._latent:
            # The compressed vector and its rotary part form the key. The former is the value too.
            shape = _PageShape(kv_heads, key_dim + value_dim, key_dim, window)
        else:
            shape = _PageShape(kv_heads, key_dim, value_dim, window)
        layer = self._layer_counts[shape]
        self._layer_counts[shape] += 1
        return AttentionLayer(list(self._layer_counts).index(shape), layer)

    def _add_field(self, array: Any) -> int:
        if not isinstance(array, mx.array) or not array.ndim or dtype_name(array) not in ITEM_BYTES:
            raise UnsupportedModelError("its recurrent state is not plain arrays")
        index = len(self._state)
        self._state.append(Field(f"state_{index}", tuple(array.shape[1:]), dtype_name(array)))
        return index


@contextlib.contextmanager
def windows_from_masks(caches: list[Any]) -> Iterator[None]:
    """Widen each rotating cache to the widest mask that the model asks of it during this block.

    PLaMo 3's mask is one token wider than its cache. With a cache that narrow, what a token attends
    to would depend on its place in a chunk.
    """
    rotating = [cache for cache in flat_caches(caches) if type(cache) is stock.RotatingKVCache]
    # By the cache's size, since one layer's mask also serves the other layers of its kind.
    widest = {cache.max_size: cache.max_size for cache in rotating}

    def make_mask(cache: Any, length: int, window_size: int | None = None, **options: Any) -> Any:
        widest[cache.max_size] = max(widest[cache.max_size], window_size or 0)
        return stock.RotatingKVCache.make_mask(cache, length, window_size, **options)

    for cache in rotating:
        cache.make_mask = functools.partial(make_mask, cache)
    yield
    for cache in rotating:
        del cache.make_mask
        cache.max_size = widest[cache.max_size]


def flat_caches(caches: list[Any]) -> list[Any]:
    """Unpack the layers that have several caches."""
    return [each for cache in caches for each in getattr(cache, "caches", [cache])]
