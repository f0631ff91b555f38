"""Gemma 4: a picture keeps its shape, and is scaled to fill one of five budgets of tokens."""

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
from kvmem_core.vision.layers import Device, ModuleTower, Rotary, axial_angles, check_activation

_BUDGETS = (70, 140, 280, 560, 1120)  # those that it was trained with


class Gemma4(Family):
    marker = "<|image|>"
    token = "<|image|>"

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__(folder, config)
        text = self.settings.text_config
        self.input_id = text.pad_token_id  # the E-models look up each layer's own input by it
        self.both_ways = "windowed" if text.use_bidirectional_attention == "vision" else None
        self._processor = transformers.Gemma4ImageProcessorPil.from_pretrained(folder)

    def process(self, image: Image, max_tokens: int) -> Processed:
        budget = self._budget(image, max_tokens)
        made = run_processor(self._processor, image, max_soft_tokens=budget)
        columns, rows = (made["image_position_ids"][0].max(axis=0) + 1).tolist()
        patches = np.asarray(made["pixel_values"][0][: rows * columns], np.float32)  # not padding
        pool = self._processor.pooling_kernel_size
        tile = Tile(patches, (rows // pool, columns // pool))
        return Processed(f"<|image>{self.token}<image|>", [tile])

    def load_tower(self, weights: dict[str, Array], backend: Backend) -> Tower:
        own = {
            name.removeprefix("model.").removeprefix("vision_tower."): array
            for name, array in weights.items()
        }
        return ModuleTower(_Tower(self.settings), own, backend)

    def _budget(self, image: Image, max_tokens: int) -> int:
        """Go past the model's own budget only for an image that has the pixels to fill more."""
        side = self._processor.patch_size * self._processor.pooling_kernel_size
        useful = max(self._processor.max_soft_tokens, image.width * image.height // side**2)
        allowed = [budget for budget in _BUDGETS if budget <= min(useful, max_tokens)]
        return max(allowed, default=_BUDGETS[0])


class _Product(nn.Module):
    """The E-models clip the input and the output of each product to trained bounds."""

    def __init__(self, config: Any, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        if config.use_clipped_linears:
            for name in ("input_min", "input_max", "output_min", "output_max"):
                self[name] = mx.zeros(())

    def __call__(self, x: Array, device: Device) -> Array:
        if "input_min" not in self:
            return self.linear(x)
        x = device.clip(x, self.input_min.item(), self.input_max.item())
        return device.clip(self.linear(x), self.output_min.item(), self.output_max.item())


class _Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.dim = config.head_dim
        self.eps = config.rms_norm_eps
        self.q_proj = _Product(config, width, config.num_attention_heads * self.dim)
        self.k_proj = _Product(config, width, config.num_key_value_heads * self.dim)
        self.v_proj = _Product(config, width, config.num_key_value_heads * self.dim)
        self.o_proj = _Product(config, config.num_attention_heads * self.dim, width)
        self.q_norm = nn.RMSNorm(self.dim, self.eps)
        self.k_norm = nn.RMSNorm(self.dim, self.eps)

    def __call__(self, x: Array, rotary: Rotary, device: Device) -> Array:
        by_head = len(x), -1, self.dim
        queries = rotary(self.q_norm(self.q_proj(x, device).reshape(by_head)))
        keys = rotary(self.k_norm(self.k_proj(x, device).reshape(by_head)))
        values = mx.fast.rms_norm(self.v_proj(x, device).reshape(by_head), None, self.eps)
        return self.o_proj(device.attend(queries, keys, values, 1.0).reshape(len(x), -1), device)


class _Mlp(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.gate_proj = _Product(config, config.hidden_size, config.intermediate_size)
        self.up_proj = _Product(config, config.hidden_size, config.intermediate_size)
        self.down_proj = _Product(config, config.intermediate_size, config.hidden_size)

    def __call__(self, x: Array, device: Device) -> Array:
        gate = nn.gelu_approx(self.gate_proj(x, device))
        return self.down_proj(gate * self.up_proj(x, device), device)


class _Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = _Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.pre_feedforward_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = _Mlp(config)
        self.post_feedforward_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def __call__(self, x: Array, rotary: Rotary, device: Device) -> Array:
        attended = self.self_attn(self.input_layernorm(x), rotary, device)
        x = x + self.post_attention_layernorm(attended)
        fed = self.mlp(self.pre_feedforward_layernorm(x), device)
        return x + self.post_feedforward_layernorm(fed)


class _Tower(nn.Module):
    def __init__(self, settings: Any) -> None:
        super().__init__()
        self.config = config = settings.vision_config
        check_activation(config.hidden_activation)
        width = config.hidden_size
        hidden = settings.text_config.hidden_size
        self.patch_embedder = {
            "input_proj": nn.Linear(3 * config.patch_size**2, width, bias=False),
            "position_embedding_table": mx.zeros((2, config.position_embedding_size, width)),
        }
        self.encoder = {"layers": [_Layer(config) for _ in range(config.num_hidden_layers)]}
        if config.standardize:
            self.std_bias = mx.zeros(width)
            self.std_scale = mx.zeros(width)
        self.embed_vision = {"embedding_projection": nn.Linear(width, hidden, bias=False)}
        # mlx-lm multiplies every embedding by this, but it is meant for text alone.
        self._text_scale = hidden**0.5

    def run(self, tile: Tile, device: Device) -> Generator[None, None, Features]:
        config = self.config
        pool = config.pooling_kernel_size
        rows, columns = tile.grid
        row, column = np.indices((rows * pool, columns * pool), np.int32).reshape(2, -1)
        table = self.patch_embedder["position_embedding_table"]
        x = self.patch_embedder["input_proj"](device.pixels(2 * tile.pixels - 1))
        x = x + (table[0][mx.array(column)] + table[1][mx.array(row)])
        places = np.stack([column, row], axis=1)
        angles = axial_angles(places, config.head_dim, config.rope_parameters["rope_theta"])
        rotary = Rotary(angles, device, x)
        for layer in self.encoder["layers"]:
            x = device.evaluated(layer(x, rotary, device))
            yield
        # These values would overflow float16.
        pooled = x.astype(mx.float32).reshape(rows, pool, columns, pool, -1).mean(axis=(1, 3))
        pooled = pooled.reshape(rows * columns, -1) * config.hidden_size**0.5
        if config.standardize:
            pooled = (pooled + -self.std_bias) * self.std_scale
        normed = mx.fast.rms_norm(pooled, None, config.rms_norm_eps).astype(x.dtype)
        projected = self.embed_vision["embedding_projection"](normed)
        return Features(device.evaluated(projected.astype(mx.float32) / self._text_scale))
