"""Putting a tower's features into a pass of the text model.

They replace the embeddings of the image tokens. Some families also add features after the first
layers, or rotate an image's keys and queries by row and column.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from kvmem_core.backends.interface import Array, to_numpy
from kvmem_core.backends.shared.rebind import mix_in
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
    position: int  # of the tile's first token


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
                in_tile = slice(low - run.start, high - run.start)
                found.append(ImageRows(image, in_pass, in_tile, run.start + sequence.shift))
        first += len(sequence.tokens)
    return found


@contextlib.contextmanager
def showing(trunk: Any, images: Sequence[ImageRows]) -> Iterator[None]:
    """Let the modules of `trunk` see these images. They are changed at the model's first image."""
    features = images[0].image.features
    changes: list[tuple[Any, type]] = [(trunk.embed_tokens, _Embedding)]
    for depth, layer in enumerate(trunk.layers[: len(features.deep)]):
        vars(layer)["_depth"] = depth
        changes.append((layer, _DeepStack))
    if features.sections:
        changes += [(x.self_attn.rope, _ByAxis) for x in trunk.layers if "self_attn" in x]
    for module, methods in changes:
        if not isinstance(module, methods):
            mix_in(module, methods)
        vars(module)["_images"] = images
    try:
        yield
    finally:
        for module, _ in changes:
            vars(module)["_images"] = ()


class _Embedding:
    _images: Sequence[ImageRows]

    def __call__(self, tokens: Array) -> Array:
        embedded = super().__call__(tokens)  # type: ignore[misc]
        if not self._images:
            return embedded
        flat = embedded.reshape(-1, embedded.shape[-1])
        for each in self._images:
            flat[each.in_pass] = _like(each.image.features.rows[each.in_tile], flat)
        return flat.reshape(embedded.shape)


class _DeepStack:
    _images: Sequence[ImageRows]
    _depth: int

    def __call__(self, *args: Any, **options: Any) -> Array:
        hidden = super().__call__(*args, **options)  # type: ignore[misc]
        if not self._images:
            return hidden
        flat = hidden.reshape(-1, hidden.shape[-1])
        for each in self._images:
            flat[each.in_pass] += _like(each.image.features.deep[self._depth][each.in_tile], flat)
        return flat.reshape(hidden.shape)


class _ByAxis:
    """M-RoPE: each pair of channels turns by an image token's frame, its row or its column.

    The model's own code runs once for each axis, so any scaling of its frequencies still applies.
    """

    _images: Sequence[ImageRows]
    dims: int

    def __call__(self, x: Array, offset: Any = 0) -> Array:
        rotate = super().__call__  # type: ignore[misc]
        rotated = rotate(x, offset=offset)
        if not self._images:
            return rotated
        batch, heads, length, dim = x.shape
        tokens = x.swapaxes(1, 2).reshape(-1, heads, 1, dim)
        flat = rotated.swapaxes(1, 2).reshape(tokens.shape)
        xp = np if isinstance(x, np.ndarray) else mx
        for each in self._images:
            places = np.indices((1, *each.image.placeholder.grid), np.int32).reshape(3, -1)
            by_frame, by_row, by_column = (
                rotate(tokens[each.in_pass], offset=mx.array(each.position + place[each.in_tile]))
                for place in places
            )
            axes = xp.array(_axes(each.image.features.sections, self.dims, dim))
            by_place = xp.where(axes == 1, by_row, by_column)
            flat[each.in_pass] = xp.where(axes == 0, by_frame, by_place)
        return flat.reshape(batch, length, heads, dim).swapaxes(1, 2)


def _axes(sections: Sequence[int], rotated: int, dim: int) -> np.ndarray:
    """Return each channel's axis. The three take turns, until one has had its section."""
    pairs = np.zeros(rotated // 2, np.int32)
    for axis in (1, 2):
        pairs[axis : 3 * sections[axis] : 3] = axis
    return np.pad(np.tile(pairs, 2), (0, dim - rotated))


def _like(rows: Array, target: Array) -> Array:
    if isinstance(target, np.ndarray):
        return to_numpy(rows)
    return (mx.array(np.asarray(rows)) if isinstance(rows, np.ndarray) else rows).astype(
        target.dtype
    )
