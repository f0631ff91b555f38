"""Whether a model sees, and the token ids by which the cache knows each image."""

import functools
import hashlib
import importlib.util
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kvmem_core.cache.keys import Tokens
from kvmem_core.errors import UnsupportedModelError, summary
from kvmem_core.images import read_data_url
from kvmem_core.vision import families
from kvmem_core.vision.family import Family, Processed, Tile

_REMEMBERED = 4096  # images whose ids are kept, since clients send each one again at every turn
_KEPT_PIXELS = 2  # images whose pixels wait for the tower. Others are decoded again if it runs.


@dataclass(frozen=True, eq=False)
class Layout:
    """How an image appears in a prompt. It has no pixels."""

    digest: bytes  # of the processed pixels
    text: str
    grids: Sequence[tuple[int, int]]
    ids: Sequence[Tokens]  # for each tile

    @property
    def tokens(self) -> int:
        return sum(map(len, self.ids))


@dataclass(frozen=True, eq=False)
class Picture:
    """An image in a request."""

    url: str = field(repr=False)
    max_tokens: int
    layout: Layout


class Sight:
    """Safe from any thread. Until the first image, it loads and imports nothing."""

    def __init__(self, folder: Path, config: dict[str, Any], sources: Sequence[str] = ()) -> None:
        self._folder = folder
        self.sources = sources
        self.obstacle = obstacle(config)  # why the model cannot see; empty if it can
        self._layouts: dict[tuple[bytes, int], Layout] = {}
        self._recent: dict[tuple[bytes, int], Processed] = {}

    @functools.cached_property
    def family(self) -> Family:
        try:
            # Read again, since mlx-lm changes the copy that it loads a model from.
            config = json.loads((self._folder / "config.json").read_bytes())
            return families.load_family(self._folder, config)
        except Exception as error:  # transformers raises anything
            cause = summary(error)
            raise UnsupportedModelError(f"the image processor cannot load: {cause}") from error

    def read(self, url: str, max_tokens: int) -> Picture:
        """Identify the image in a data URL. It is decoded only if it is new."""
        key = _key(url, max_tokens)
        layout = self._layouts.get(key) or layout_of(self._process(url, key))
        _remember(self._layouts, key, layout, _REMEMBERED)
        return Picture(url, max_tokens, layout)

    def tiles(self, picture: Picture) -> Sequence[Tile]:
        return self._process(picture.url, _key(picture.url, picture.max_tokens)).tiles

    def forget(self) -> None:
        self._layouts = {}
        self._recent = {}

    def _process(self, url: str, key: tuple[bytes, int]) -> Processed:
        from kvmem_core.vision.decode import decode

        recent = self._recent  # if `forget` runs meanwhile, it gets none of these pixels
        processed = recent.get(key) or self.family.process(decode(read_data_url(url)), key[1])
        _remember(recent, key, processed, _KEPT_PIXELS)
        return processed


def layout_of(processed: Processed) -> Layout:
    """Give each token 31 bits of the whole image's hash, as an id below the drafter's gap, -1."""
    grids = [tile.grid for tile in processed.tiles]
    shapes = [tile.pixels.shape for tile in processed.tiles]
    digest = hashlib.sha256(repr((processed.text, grids, shapes)).encode())
    for tile in processed.tiles:
        digest.update(np.ascontiguousarray(tile.pixels).data)
    ends = np.cumsum([rows * columns for rows, columns in grids])
    noise = np.frombuffer(hashlib.shake_128(digest.digest()).digest(4 * int(ends[-1])), "<u4")
    ids = -2 - (noise % (2**31 - 2)).astype(np.int32)
    return Layout(digest.digest(), processed.text, grids, np.split(ids, ends[:-1]))


def obstacle(config: dict[str, Any]) -> str:
    """Say why the model with this config cannot be shown images, if it cannot."""
    if not families.has_tower(config):
        return "only text is supported by this model"
    if not families.is_supported(config):
        return f"only text is supported: kvmem cannot run the vision of {config['model_type']}"
    if not importlib.util.find_spec("PIL"):
        return "only text is supported until you `pip install 'kvmem[vision]'`"
    return ""


def _key(url: str, max_tokens: int) -> tuple[bytes, int]:
    return hashlib.sha256(url.encode(errors="replace")).digest(), max_tokens


def _remember(memo: dict[Any, Any], key: Any, value: Any, most: int) -> None:
    """Keep the most recent entries. Each step is atomic, so it needs no lock."""
    memo.pop(key, None)
    memo[key] = value
    if len(memo) > most:
        for oldest in list(memo)[:-most]:
            memo.pop(oldest, None)
