"""The interface that every backend's attention kernels share.

A forward pass lays the new tokens of all its sequences end to end, `T` in all. Each layer
appends their keys and values to exact pages and then attends, so a chunk reads its own keys
exactly. After the pass the engine seals the pages that filled up.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from kvmem_core.cache.spec import GroupSpec
from kvmem_core.cache.storage import Storage

Array = Any  # an `mx.array`; the CPU kernels also take and return NumPy arrays


def to_numpy(array: Array) -> np.ndarray:
    """Evaluate an array into NumPy's float32."""
    return np.asarray(array.astype(mx.float32) if isinstance(array, mx.array) else array)


@dataclass(frozen=True)
class Span:
    """One sequence's new tokens in a pass: `count` of them, from position `start`.

    `slots` is its page table, from `spec.first_page(start)` to the page of the last new token.
    A packed (quantized) page is listed as its slot, and an exact page as `~slot`, which is
    negative. New tokens always fall in exact pages. Past the last token, such a page may hold
    anything, NaN included.

    With `both_ways`, each new token also sees the later ones, as an image's do in some models.
    A window still bounds how far it sees back.
    """

    start: int
    count: int
    slots: NDArray[np.int32]
    both_ways: bool = False


class Pass(Protocol):
    """One group's attention for one forward pass. Layers count from 0 within the group."""

    def append(self, layer: int, keys: Array, values: Array | None) -> None:
        """Store `[T, kv_heads, dim]` keys and values. A latent group has no values."""

    def attend(self, layer: int, queries: Array, scale: float, sinks: Array | None = None) -> Array:
        """Attend, from `[T, heads, key_dim]` to `[T, heads, value_dim]`, in their dtype.

        Call it after the layer's `append`. A layer that shares this cache calls it again.
        `sinks` holds each head's attention sink: a logit that joins the softmax and has no value.
        The result never depends on which slots the pages are in.
        """

    def fetch(self, layer: int, span: int) -> tuple[Array, Array | None]:
        """One span's keys and values as `[kv_heads, tokens, dim]` MLX arrays, after `append`.

        They run from `spec.first_position(start)` to the last new token. This serves models
        that do their own attention.
        """

    def pending(self) -> list[Array]:
        """Return the lazy arrays that must be evaluated for the appends to take effect."""


class GroupKernels(Protocol):
    """The pages of one group of layers, and the arithmetic on them."""

    spec: GroupSpec

    @property
    def exact(self) -> Storage: ...

    @property
    def packed(self) -> Storage:
        """The quantized pages. It stays empty at 16 bits."""

    def begin(self, spans: Sequence[Span]) -> Pass: ...

    def seal(self, exact: Sequence[int], packed: Sequence[int]) -> None:
        """Quantize full exact pages into packed slots, in every layer."""
