"""Gemma 3: each picture is squeezed into one square, of a fixed number of tokens."""

import math
from collections.abc import Generator
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import transformers
from PIL.Image import Image

from kvmem_core.backends.interface import Array, Backend
from kvmem_core.vision.family import Family, Features, Processed, Tile, Tower, run_processor
from kvmem_core.vision.layers import Device, ModuleTower
from kvmem_core.vision.siglip import Siglip

_PROJECTION = "multi_modal_projector.mm_input_projection_weight"
_NORM = "multi_modal_projector.mm_soft_emb_norm.weight"


class Gemma3(Family):
    marker = "<start_of_image>"
    token = "<image_soft_token>"
    input_id = 0  # any will do, and its own may lie past the end of the embeddings
    both_ways = "all"

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        self._processor = transformers.Gemma3ImageProcessorPil.from_pretrained(folder)
        self._side = math.isqrt(self.settings.mm_tokens_per_image)

    def process(self, image: Image, max_tokens: int) -> Processed:
        made = run_processor(self._processor, image, do_pan_and_scan=False)
        tile = Tile(np.asarray(made["pixel_values"][0], np.float32), (self._side, self._side))
        return Processed(f"\n\n{self.marker}{self.token}<end_of_image>\n\n", [tile])

    def load_tower(self, weights: dict[str, Array], backend: Backend) -> Tower:
        own = {
            name.removeprefix("model.").replace(".vision_model.", "."): array
            for name, array in weights.items()
        }
        if _PROJECTION in own:
            own["projection.weight"] = mx.contiguous(own[_PROJECTION].T)
            own["norm.weight"] = 1 + own[_NORM].astype(mx.float32)
        return ModuleTower(_Tower(self.settings), own, backend)


class _Tower(nn.Module):
    def __init__(self, settings: Any) -> None:
        super().__init__()
        vision = settings.vision_config
        hidden = settings.text_config.hidden_size
        self.vision_tower = Siglip(vision)
        self.norm = nn.RMSNorm(vision.hidden_size, vision.layer_norm_eps)
        self.projection = nn.Linear(vision.hidden_size, hidden, bias=False)
        # mlx-lm multiplies every embedding by this, but it is meant for text alone.
        self._text_scale = mx.array(hidden**0.5, mx.bfloat16).item()

    def run(self, tile: Tile, device: Device) -> Generator[None, None, Features]:
        x = yield from self.vision_tower.run(tile.pixels, device)
        side = tile.grid[0]
        pool = math.isqrt(len(x)) // side
        pooled = x.astype(mx.float32).reshape(side, pool, side, pool, -1).mean(axis=(1, 3))
        rows = self.projection(self.norm(pooled.reshape(side**2, -1)).astype(x.dtype))
        return Features(device.evaluated(rows.astype(mx.float32) / self._text_scale))
