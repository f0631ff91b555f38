"""Putting a tower's features into a pass, in place of the embeddings of the image tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from kvmem_core.backends.interface import Array, to_numpy
from kvmem_core.prompt import Placeholder
from kvmem_core.vision.family import Features


@dataclass(frozen=True)
class ImageInput:
    """A tile of which a sequence feeds some or all tokens."""

    placeholder: Placeholder
    features: Features


@dataclass(frozen=True)
class ImageRows:
    """Some consecutive tokens of one tile in a pass."""

    image: ImageInput
    in_pass: slice  # among the tokens of all the sequences, laid end to end
    in_tile: slice


def image_rows(sequences: Sequence[Any]) -> list[ImageRows]:
    """Find the image tokens of a pass. It goes by position, since ids may collide."""
    found = []
    first = 0
    for sequence in sequences:
        for image in sequence.images:
            run = image.placeholder
            low = max(run.start, sequence.start)
            high = min(run.end, sequence.start + len(sequence.tokens))
            if low < high:
                offset = first - sequence.start
                in_pass = slice(low + offset, high + offset)
                found.append(ImageRows(image, in_pass, slice(low - run.start, high - run.start)))
        first += len(sequence.tokens)
    return found


class SeeingEmbedding:
    """Mixed into `embed_tokens` at the first image. `images` is set for one pass at a time."""

    images: Sequence[ImageRows]

    def __call__(self, tokens: Array) -> Array:
        embedded = super().__call__(tokens)  # type: ignore[misc]
        if not self.images:
            return embedded
        flat = embedded.reshape(-1, embedded.shape[-1])
        for each in self.images:
            rows = each.image.features.rows[each.in_tile]
            if isinstance(flat, np.ndarray):
                flat[each.in_pass] = to_numpy(rows)
            else:
                flat[each.in_pass] = mx.array(rows).astype(flat.dtype)
        return flat.reshape(embedded.shape)
