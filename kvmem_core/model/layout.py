"""Reading a cache spec from the caches that mlx-lm itself builds for a model."""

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


Layer = AttentionLayer | RecurrentLayer | tuple["Layer", ...]


@dataclass(frozen=True)
class Layout:
    spec: CacheSpec
    layers: tuple[Layer, ...]  # one for each cache that the model takes

    def caches(self, build: Callable[[AttentionLayer | RecurrentLayer], Any]) -> list[Any]:
        return _caches(self.layers, build)


def _caches(layers: tuple[Layer, ...], build: Callable[[Any], Any]) -> list[Any]:
    return [
        stock.CacheList(*_caches(layer, build)) if isinstance(layer, tuple) else build(layer)
        for layer in layers
    ]


def dtype_name(array: mx.array) -> str:
    return str(array.dtype).rpartition(".")[2]


def read_layout(filled: list[Any], dtype: str, bits: int, *, latent: bool) -> Layout:
    """`filled` are stock caches after a pass. With `latent`, read them as absorbed attention,
    which caches one compressed vector in place of keys and its rotary part in place of values.
    """
    shapes: dict[tuple[int, int, int, int | None], int] = {}  # -> layers so far
    state: list[Field] = []

    def read(cache: Any) -> Layer:
        if type(cache) is stock.CacheList:
            return tuple(map(read, cache.caches))
        if type(cache) is stock.ArraysCache:
            return RecurrentLayer(tuple(map(add_state, cache.cache)))
        window = cache.max_size if type(cache) is stock.RotatingKVCache else None
        if not (type(cache) is stock.KVCache or (window and not cache.keep)):
            raise UnsupportedModelError(f"its layers keep a {type(cache).__name__}")
        if cache.keys is None or not cache.keys.shape[-1] * cache.values.shape[-1]:
            raise UnsupportedModelError("one of its caches holds no keys or no values")
        heads, keys, values = cache.keys.shape[1], cache.keys.shape[3], cache.values.shape[3]
        shape = (heads, keys + values, keys, window) if latent else (heads, keys, values, window)
        shapes[shape] = shapes.get(shape, 0) + 1
        return AttentionLayer(list(shapes).index(shape), shapes[shape] - 1)

    def add_state(array: Any) -> int | None:
        if array is None:
            return None
        if not isinstance(array, mx.array) or not array.ndim or dtype_name(array) not in ITEM_BYTES:
            raise UnsupportedModelError("its recurrent state is not plain arrays")
        state.append(Field(f"state_{len(state)}", tuple(array.shape[1:]), dtype_name(array)))
        return len(state) - 1

    layers = tuple(map(read, filled))
    if dtype == "float32" and bits < 16:
        dtype = "bfloat16"
    groups = tuple(
        GroupSpec(count, heads, keys, values, dtype, bits, window, latent)
        for (heads, keys, values, window), count in shapes.items()
    )
    return Layout(CacheSpec(groups, tuple(state)), layers)
