"""What a model keeps for each token, and how one page of it is laid out in bytes."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

PAGE = 64  # tokens in a page, and values under one scale

ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "uint32": 4, "int32": 4}


class Field(NamedTuple):
    """One array of one layer of a page. A row is each layer's fields in order, unpadded."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class GroupSpec:
    """Attention layers with the same shapes and window, which share page tables.

    A page is *exact* (plain `dtype` values) or *packed*. Packed values are
    `code * scale + bias`, with codes of `bits` bits, lowest bits first: MLX's affine format.
    Keys are packed along the tokens, so that an outlier channel spoils only itself.
    """

    layers: int
    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: str  # of exact pages, scales and biases; float32 only where bits is 16
    bits: int  # 4 or 8; at 16 every page is exact
    window: int | None = None  # a query sees itself and the `window - 1` tokens before it
    latent: bool = False  # no values are stored: they are the first `value_dim` key channels

    @property
    def padded_value_dim(self) -> int:
        return -(-self.value_dim // PAGE) * PAGE

    @property
    def exact_fields(self) -> tuple[Field, ...]:
        keys = Field("keys", (self.kv_heads, PAGE, self.key_dim), self.dtype)
        values = Field("values", (self.kv_heads, PAGE, self.value_dim), self.dtype)
        return (keys,) if self.latent else (keys, values)

    @property
    def packed_fields(self) -> tuple[Field, ...]:
        keys = self._packed("key", self.key_dim, PAGE)
        return keys if self.latent else keys + self._packed("value", PAGE, self.padded_value_dim)

    def _packed(self, name: str, rows: int, width: int) -> tuple[Field, ...]:
        lead = (self.kv_heads, rows)
        return (
            Field(f"{name}_codes", (*lead, width * self.bits // 32), "uint32"),
            Field(f"{name}_scales", (*lead, width // PAGE), self.dtype),
            Field(f"{name}_biases", (*lead, width // PAGE), self.dtype),
        )

    @functools.cached_property
    def exact_bytes(self) -> int:
        return self.layers * sum(field.nbytes for field in self.exact_fields)

    @functools.cached_property
    def packed_bytes(self) -> int:
        return self.layers * sum(field.nbytes for field in self.packed_fields)

    def is_packed(self, page: int, has_image: bool = False) -> bool:
        """Whether a full page is packed. The first draws most of the attention, so it is not.

        Nor is an image at 4 bits, where the model would misread what is written in it.
        """
        return self.bits < 16 and page > 0 and not (has_image and self.bits == 4)

    def first_position(self, position: int) -> int:
        """The oldest token that a query at `position` reads."""
        return max(0, position - self.window + 1) if self.window else 0

    def first_page(self, position: int) -> int:
        return self.first_position(position) // PAGE

    def oldest_page(self, position: int) -> int:
        """The first page to keep, so that a sequence can resume where its last page starts."""
        return self.first_page(position - position % PAGE)

    def bytes_at(self, tokens: int) -> int:
        """Memory held by a sequence of this length, between steps."""
        first = self.oldest_page(tokens)
        full = tokens // PAGE
        packed = max(0, full - max(first, 1)) if self.bits < 16 else 0
        exact = full - first - packed + bool(tokens % PAGE)
        return packed * self.packed_bytes + exact * self.exact_bytes


@dataclass(frozen=True)
class CacheSpec:
    groups: tuple[GroupSpec, ...]
    state: tuple[Field, ...] = ()  # every recurrent layer's arrays, for one sequence

    @functools.cached_property
    def state_bytes(self) -> int:
        return sum(field.nbytes for field in self.state)

    @property
    def rewinds(self) -> bool:
        """Whether a sequence can resume at any page. Otherwise it needs a checkpoint."""
        return not self.state and not any(group.window for group in self.groups)

    def bytes_at(self, tokens: int) -> int:
        return sum(group.bytes_at(tokens) for group in self.groups) + self.state_bytes
