"""SmolVLM 1 and 2, and Idefics3: square tiles and an overview, each of a fixed number of tokens."""

import math
from collections.abc import Generator
from pathlib import Path
from typing import Any

import mlx.nn as nn
import numpy as np
import transformers
from PIL.Image import Image

from kvmem_core.backends.interface import Array, Backend
from kvmem_core.vision.family import Family, Features, Processed, Tile, Tower, run_processor
from kvmem_core.vision.layers import Device, ModuleTower
from kvmem_core.vision.siglip import Siglip

_AROUND = "<fake_token_around_image>"


class SmolVLM(Family):
    marker = "<image>"
    token = "<image>"

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        self.input_id = self.settings.image_token_id
        # SmolVLM 2's processor differs only in taking videos.
        self._processor = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
        vision = self.settings.vision_config
        self._side = vision.image_size // vision.patch_size // self.settings.scale_factor

    def process(self, image: Image, max_tokens: int) -> Processed:
        tile = self._processor.max_image_size["longest_edge"]
        size = {"longest_edge": tile * self._tiles_along(image, tile, max_tokens)}
        made = run_processor(self._processor, image, size=size, return_row_col_info=True)
        text = ""
        for row in range(1, made["rows"][0][0] + 1):
            for column in range(1, made["cols"][0][0] + 1):
                text += f"{_AROUND}<row_{row}_col_{column}>{self.token}"
            text += "\n"
        if text:
            text += "\n"
        text += f"{_AROUND}<global-img>{self.token}{_AROUND}"
        tiles = np.asarray(made["pixel_values"][0], np.float32)
        return Processed(text, [Tile(pixels, (self._side, self._side)) for pixels in tiles])

    def load_tower(self, weights: dict[str, Array], backend: Backend) -> Tower:
        own = {name.removeprefix("model."): array for name, array in weights.items()}
        return ModuleTower(_Tower(self.settings), own, backend)

    def _tiles_along(self, image: Image, tile: int, max_tokens: int) -> int:
        """Count the tiles along the longer edge. More than the image fills would add no detail."""
        longer = max(image.size)
        most = min(math.ceil(longer / tile), self._processor.size["longest_edge"] // tile)
        for along in range(most, 1, -1):
            across = math.ceil(along * min(image.size) / longer)
            if (along * across + 1) * self._side**2 <= max_tokens:
                return along
        return 1


class _Tower(nn.Module):
    def __init__(self, settings: Any) -> None:
        super().__init__()
        self.vision_model = Siglip(settings.vision_config)
        folded = settings.vision_config.hidden_size * settings.scale_factor**2
        projection = nn.Linear(folded, settings.text_config.hidden_size, bias=False)
        self.connector = {"modality_projection": {"proj": projection}}
        self._fold = settings.scale_factor

    def run(self, tile: Tile, device: Device) -> Generator[None, None, Features]:
        x = yield from self.vision_model.run(tile.pixels, device)
        rows, columns = tile.grid
        # Each token is a square of patches.
        x = x.reshape(rows, self._fold, columns, -1).transpose(0, 2, 1, 3)
        project = self.connector["modality_projection"]["proj"]
        return Features(device.evaluated(project(x.reshape(rows * columns, -1))))
