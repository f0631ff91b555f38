"""Reading a cache spec from the caches that mlx-lm itself builds for a model."""

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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
    fields: tuple[int | None, ...]  # for each of its arrays, the place in `CacheSpec.state`


def dtype_name(array: mx.array) -> str:
    return str(array.dtype).rpartition(".")[2]


class LayerMap:
    """Maps each cache that a model takes to its place in a `CacheSpec`.

    `filled` are stock caches after a pass. With `latent`, they are read as absorbed attention,
    which caches one compressed vector in place of keys and its rotary part in place of values.
    """

    def __init__(self, filled: list[Any], dtype: str, bits: int, *, latent: bool) -> None:
        self._latent = latent
        self._shapes: collections.Counter[tuple[Any, ...]] = collections.Counter()
        self._state: list[Field] = []
        self._layers = list(map(self._read, filled))
        dtype = "bfloat16" if dtype == "float32" and bits < 16 else dtype
        groups = tuple(
            GroupSpec(count, heads, keys, values, dtype, bits, window, latent)
            for (heads, keys, values, window), count in self._shapes.items()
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
            return RecurrentLayer(tuple(None if a is None else self._add(a) for a in cache.cache))
        window = cache.max_size if type(cache) is stock.RotatingKVCache else None
        if not (type(cache) is stock.KVCache or (window and not cache.keep)):
            raise UnsupportedModelError(f"its layers keep a {type(cache).__name__}")
        if cache.keys is None or not cache.keys.shape[-1] * cache.values.shape[-1]:
            raise UnsupportedModelError("one of its caches holds no keys or no values")
        heads, keys, values = cache.keys.shape[1], cache.keys.shape[3], cache.values.shape[3]
        shape = heads, *((keys + values, keys) if self._latent else (keys, values)), window
        self._shapes[shape] += 1
        return AttentionLayer(list(self._shapes).index(shape), self._shapes[shape] - 1)

    def _add(self, array: Any) -> int:
        if not isinstance(array, mx.array) or not array.ndim or dtype_name(array) not in ITEM_BYTES:
            raise UnsupportedModelError("its recurrent state is not plain arrays")
        place = len(self._state)
        self._state.append(Field(f"state_{place}", tuple(array.shape[1:]), dtype_name(array)))
        return place
