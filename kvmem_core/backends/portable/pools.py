"""One group's page pools in MLX arrays, and what reads them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import mlx.core as mx

from kvmem_core.backends.portable import codec
from kvmem_core.backends.portable.arrays import ArrayStorage
from kvmem_core.backends.shared.tables import SpanTable
from kvmem_core.cache.spec import GroupSpec

_PACKED_SLABS = 4  # a resize then holds about a ninth of the pool twice


class Pools:
    def __init__(self, spec: GroupSpec) -> None:
        self.spec = spec
        self.exact = ArrayStorage(spec.layers, spec.exact_fields)
        # No pass writes to packed pages, so their layers can share arrays.
        depth = -(-spec.layers // _PACKED_SLABS)
        self.packed = ArrayStorage(spec.layers, spec.packed_fields, depth)

    def seal(self, exact: Sequence[int], packed: Sequence[int]) -> None:
        sources, slabs = mx.array(list(exact)), []
        for slab in self.packed.slabs:
            fields = zip(*map(self.exact.layer, slab), strict=True)
            pages = [mx.stack([a[sources] for a in arrays], 1).flatten(0, 1) for arrays in fields]
            slabs.append(codec.pack(self.spec, pages))
        self.packed.put(packed, slabs)


class Queries(NamedTuple):
    """What a layer's attention depends on, besides its group."""

    heads: int
    dtype: mx.Dtype


class Attention(Protocol):
    """Attention for some spans of a pass. It is built once, and serves every layer."""

    def __call__(
        self, layer: int, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        """Take the whole pass's queries, and return the outputs of these spans' tokens.

        Both are `[tokens, heads, 1, dim]`.
        """


Method = Callable[[Pools, Sequence[SpanTable], Queries], Attention]
