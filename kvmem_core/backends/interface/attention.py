"""The interface that every backend's attention kernels share.

A forward pass lays the new tokens of all its sequences end to end, `T` in all. Each layer
appends their keys and values to exact pages and then attends, so a chunk reads its own keys
exactly. After the pass the engine seals the pages that filled up.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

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
    """One sequence's part of a pass: `count` new tokens, from position `start`.

    `slots` lists its pages, from `spec.first_page(start)` to the page of the last new token.
    A packed page is its slot, and an exact page is `~slot`, which is negative. New tokens fall
    in exact pages. What such a page holds past the last token is arbitrary, NaN included.
    """

    start: int
    count: int
    slots: NDArray[np.int32]


@dataclass(frozen=True)
class Verdict:
    """The result of the trial that chose how to decode one shape of attention."""

    shape: str
    choice: str  # for a batch
    alone: str  # for one sequence
    problem: str | None  # why no fused kernel was chosen
    seconds: dict[str, list[float]]  # of a layer by each correct method: one agent, then a batch
    file: str


class Pass(Protocol):
    """One group's attention for one forward pass. Layers count from 0 within the group."""

    def append(self, layer: int, keys: Array, values: Array | None) -> None:
        """Store `[T, kv_heads, dim]` keys and values. A latent group has no values."""

    def attend(self, layer: int, queries: Array, scale: float, sinks: Array | None = None) -> Array:
        """Causal attention, `[T, heads, key_dim]` to `[T, heads, value_dim]`, in their dtype.

        Follows the layer's `append`, and is called again by layers that share its cache.
        `sinks` is one more logit for each head, with no value. The result never depends on
        which slots the pages are in.
        """

    def fetch(self, layer: int, span: int) -> tuple[Array, Array | None]:
        """One span's keys and values as `[kv_heads, tokens, dim]` MLX arrays, after `append`.

        They run from `spec.first_position(start)` to the last new token. This serves models
        that do their own attention.
        """

    def pending(self) -> list[Array]:
        """Lazy MLX arrays to evaluate with the pass's result, for its appends to be done."""


class GroupKernels(Protocol):
    """The pages of one group of layers, and the arithmetic on them."""

    spec: GroupSpec

    @property
    def exact(self) -> Storage: ...

    @property
    def packed(self) -> Storage:
        """Stays empty at 16 bits."""

    def begin(self, spans: Sequence[Span]) -> Pass: ...

    def seal(self, exact: Sequence[int], packed: Sequence[int]) -> None:
        """Quantize full exact pages into packed slots, in every layer."""


class Choice(NamedTuple):
    """How to sample one row of logits."""

    row: int
    temperature: float  # 0 is greedy
    top_k: int
    top_p: float
    min_p: float
    key: NDArray[np.uint32]  # MLX's, for the row's Gumbel noise
    mask: NDArray[np.bool_] | None
    edits: NDArray[np.float32] | None  # rows of a token, its repetition penalty, and its bias


class DeviceLogits(abc.ABC):
    """Logits in a backend's own memory, which it samples itself. Its next step overwrites them."""

    @abc.abstractmethod
    def __getitem__(self, row: int) -> NDArray[np.float32]:
        """Wait for one row, and copy it to the host."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[np.float32]:
        return np.stack([self[row] for row in range(len(self))])

    @abc.abstractmethod
    def choose(self, choices: Sequence[Choice]) -> Callable[[], list[tuple[int, bool]]]:
        """Queue the sampling. The call waits, and returns each token and if its row is finite."""
