"""Qwen3-VL, and Qwen 3.5 and 3.6: a picture keeps its shape, at a token for each 32 x 32 pixels."""

import math
from collections.abc import Generator
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import transformers
from PIL.Image import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from kvmem_core.backends.interface import Array, Backend
from kvmem_core.vision.family import Family, Features, Processed, Tile, Tower, run_processor
from kvmem_core.vision.layers import Device, ModuleTower, Rotary, axial_angles, check_activation

_MAX_ASPECT = 200  # the most that `smart_resize` takes
_EPS = 1e-6


class Qwen(Family):
    token = "<|image_pad|>"
    marker = f"<|vision_start|>{token}<|vision_end|>"

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        self.input_id = self.settings.image_token_id
        self._processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        self._side = self._processor.patch_size * self._processor.merge_size
        size = self._processor.size  # some converted models name its fields otherwise
        self._least = size.shortest_edge or size.min_pixels
        self._most = size.longest_edge or size.max_pixels

    def process(self, image: Image, max_tokens: int) -> Processed:
        rows, columns = self._grid(image, max_tokens)
        image = image.resize((columns * self._side, rows * self._side), self._processor.resample)
        patches = run_processor(self._processor, image, do_resize=False)["pixel_values"]
        return Processed(self.marker, [Tile(np.asarray(patches, np.float32), (rows, columns))])

    def positions(self, grid: tuple[int, int]) -> int:
        return max(grid)

    def load_tower(self, weights: dict[str, Array], backend: Backend) -> Tower:
        own = {}
        for name, array in weights.items():
            for prefix in ("model.visual.", "visual.", "vision_tower."):
                if name.startswith(prefix):
                    own[name.removeprefix(prefix)] = array
        return ModuleTower(_Tower(self.settings), own, backend)

    def _grid(self, image: Image, max_tokens: int) -> tuple[int, int]:
        """Choose the tokens' rows and columns as the processor does, but for any shape and cap."""
        shortest = math.ceil(max(image.size) / _MAX_ASPECT)
        width, height = (max(edge, shortest) for edge in image.size)
        most = min(self._most, max_tokens * self._side**2)
        least = min(self._least, most)
        height, width = smart_resize(height, width, self._side, least, most)
        # Its rounding up may have passed the cap.
        short = min(min(height, width) // self._side, math.isqrt(max_tokens))
        long = min(max(height, width) // self._side, max_tokens // short)
        return (short, long) if height < width else (long, short)


class _Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_heads
        self.norm1 = nn.LayerNorm(width, _EPS)
        self.attn = {"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)}
        self.norm2 = nn.LayerNorm(width, _EPS)
        self.mlp = {
            "linear_fc1": nn.Linear(width, config.intermediate_size),
            "linear_fc2": nn.Linear(config.intermediate_size, width),
        }

    def __call__(self, x: Array, rotary: Rotary, device: Device) -> Array:
        qkv = self.attn["qkv"](self.norm1(x)).reshape(len(x), 3, self.heads, -1)
        scale = qkv.shape[-1] ** -0.5
        attended = device.attend(rotary(qkv[:, 0]), rotary(qkv[:, 1]), qkv[:, 2], scale)
        x = x + self.attn["proj"](attended.reshape(x.shape))
        return x + self.mlp["linear_fc2"](nn.gelu_approx(self.mlp["linear_fc1"](self.norm2(x))))


class _Merger(nn.Module):
    """Makes a token of each square of patches."""

    def __init__(self, config: Any, norms_squares: bool) -> None:
        super().__init__()
        self.merged = config.hidden_size * config.spatial_merge_size**2
        self.normed = self.merged if norms_squares else config.hidden_size
        self.norm = nn.LayerNorm(self.normed, _EPS)
        self.linear_fc1 = nn.Linear(self.merged, self.merged)
        self.linear_fc2 = nn.Linear(self.merged, config.out_hidden_size)

    def __call__(self, x: Array) -> Array:
        x = self.linear_fc1(self.norm(x.reshape(-1, self.normed)).reshape(-1, self.merged))
        # The exact GELU. For `nn.gelu`, MLX would run a C++ compiler on the CPU.
        return self.linear_fc2(x * (1 + mx.erf(x * 0.5**0.5)) * 0.5)


class _Tower(nn.Module):
    def __init__(self, settings: Any) -> None:
        super().__init__()
        self.config = config = settings.vision_config
        check_activation(config.hidden_act)
        patch = config.in_channels * config.temporal_patch_size * config.patch_size**2
        self.patch_embed = {"proj": nn.Linear(patch, config.hidden_size)}
        self.pos_embed = nn.Embedding(config.num_position_embeddings, config.hidden_size)
        self.blocks = [_Block(config) for _ in range(config.depth)]
        self.merger = _Merger(config, norms_squares=False)
        self._taps = getattr(config, "deepstack_visual_indexes", None) or []
        self.deepstack_merger_list = [_Merger(config, norms_squares=True) for _ in self._taps]
        usual = (24, 20, 20) if settings.model_type.startswith("qwen3_vl") else (11, 11, 10)
        self._sections = tuple(settings.text_config.rope_parameters.get("mrope_section", usual))

    def run(self, tile: Tile, device: Device) -> Generator[None, None, Features]:
        config = self.config
        places = _places(tile.grid, config.spatial_merge_size)
        x = self.patch_embed["proj"](device.pixels(tile.pixels))
        learned = sum(
            self.pos_embed(mx.array(indices)) * device.constant(shares[:, None], x)
            for indices, shares in _corners(places, math.isqrt(config.num_position_embeddings))
        )
        x = (x + learned).astype(x.dtype)
        head_dim = config.hidden_size // config.num_heads
        angles = axial_angles(places, head_dim, config.rope_parameters["rope_theta"])
        rotary = Rotary(angles.reshape(len(places), 1, -1), device, x)
        deep = []
        for index, block in enumerate(self.blocks):
            x = device.evaluated(block(x, rotary, device))
            if index in self._taps:
                merger = self.deepstack_merger_list[self._taps.index(index)]
                deep.append(device.evaluated(merger(x)))
            yield
        return Features(device.evaluated(self.merger(x)), deep, self._sections)


def _places(grid: tuple[int, int], merge: int) -> np.ndarray:
    """Return each patch's row and column. The patches of one token are adjacent."""
    row, column, inner_row, inner_column = np.indices((*grid, merge, merge)).reshape(4, -1)
    return np.stack([row * merge + inner_row, column * merge + inner_column], axis=1)


def _corners(places: np.ndarray, side: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Stretch a square table over the patches: each one's four nearest entries, with shares."""
    exact = places * (side - 1) / np.maximum(places.max(axis=0), 1)
    corners = []
    for step in np.ndindex(2, 2):
        corner = np.floor(exact) + step
        row, column = np.minimum(corner, side - 1).astype(np.int32).T
        corners.append((row * side + column, (1 - abs(exact - corner)).prod(axis=1)))
    return corners
