"""Gemma 4 12B has no layers of its own for images: a token is a projection of its pixels."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from kvmem_core.backends.interface import Array, Backend
from kvmem_core.vision.family import Features, Tile, Tower
from kvmem_core.vision.gemma4 import Gemma4
from kvmem_core.vision.layers import Device, ModuleTower


class Gemma4Unified(Gemma4):
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        # Its own processor needs torchvision. It joins each square of patches into one.
        self._processor.patch_size = self.settings.vision_config.model_patch_size
        self._processor.pooling_kernel_size = 1

    def load_tower(self, weights: dict[str, Array], backend: Backend) -> Tower:
        own = {
            name.removeprefix("model.").removeprefix("vision_embedder."): array
            for name, array in weights.items()
        }
        return ModuleTower(_Tower(self.settings), own, backend)


class _Tower(nn.Module):
    def __init__(self, settings: Any) -> None:
        super().__init__()
        config = settings.vision_config
        patch = 3 * config.model_patch_size**2
        width = config.mm_embed_dim
        hidden = settings.text_config.hidden_size
        self.patch_ln1 = nn.LayerNorm(patch)
        self.patch_dense = nn.Linear(patch, width)
        self.patch_ln2 = nn.LayerNorm(width)
        self.pos_embedding = mx.zeros((config.mm_posemb_size, 2, width))
        self.pos_norm = nn.LayerNorm(width)
        self.embed_vision = {"embedding_projection": nn.Linear(width, hidden, bias=False)}
        self._eps = config.rms_norm_eps
        # mlx-lm multiplies every embedding by this, but it is meant for text alone.
        self._text_scale = hidden**0.5

    def run(self, tile: Tile, device: Device) -> Generator[None, None, Features]:
        row, column = np.indices(tile.grid, np.int32).reshape(2, -1)
        x = self.patch_ln2(self.patch_dense(self.patch_ln1(device.pixels(tile.pixels))))
        place = self.pos_embedding[mx.array(column), 0] + self.pos_embedding[mx.array(row), 1]
        x = device.evaluated(self.pos_norm(x + place))
        yield
        projected = self.embed_vision["embedding_projection"](mx.fast.rms_norm(x, None, self._eps))
        return Features(device.evaluated(projected.astype(mx.float32) / self._text_scale))
