"""SigLIP's vision encoder, with the names of transformers' checkpoints."""

from collections.abc import Generator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from kvmem_core.backends.interface import Array
from kvmem_core.vision.layers import Device, check_activation


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width)
        self.v_proj = nn.Linear(width, width)
        self.out_proj = nn.Linear(width, width)

    def __call__(self, x: Array, device: Device) -> Array:
        queries, keys, values = (
            project(x).reshape(len(x), self.heads, -1)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        output = device.attend(queries, keys, values, queries.shape[-1] ** -0.5)
        return self.out_proj(output.reshape(x.shape))


class _Mlp(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, inner)
        self.fc2 = nn.Linear(inner, width)

    def __call__(self, x: Array) -> Array:
        return self.fc2(nn.gelu_approx(self.fc1(x)))


class _Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.layer_norm1 = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.self_attn = _Attention(config.hidden_size, config.num_attention_heads)
        self.layer_norm2 = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.mlp = _Mlp(config.hidden_size, config.intermediate_size)

    def __call__(self, x: Array, device: Device) -> Array:
        x = x + self.self_attn(self.layer_norm1(x), device)
        return x + self.mlp(self.layer_norm2(x))


class Siglip(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        check_activation(config.hidden_act)
        self.patch = config.patch_size
        width = config.hidden_size
        self.embeddings = {
            "patch_embedding": nn.Linear(3 * self.patch**2, width),
            "position_embedding": nn.Embedding((config.image_size // self.patch) ** 2, width),
        }
        self.encoder = {"layers": [_Layer(config) for _ in range(config.num_hidden_layers)]}
        self.post_layernorm = nn.LayerNorm(width, config.layer_norm_eps)

    def run(self, pixels: np.ndarray, device: Device) -> Generator[None, None, Array]:
        """From `[3, side, side]` pixels to `[patches, width]`, a layer at a time."""
        side = pixels.shape[-1] // self.patch
        used = side * self.patch  # of SmolVLM 2.2B's 384 pixels, the last 6 fill no patch
        pixels = pixels[:, :used, :used]
        patches = pixels.reshape(3, side, self.patch, side, self.patch).transpose(1, 3, 0, 2, 4)
        x = self.embeddings["patch_embedding"](device.pixels(patches.reshape(side**2, -1)))
        x = x + self.embeddings["position_embedding"](mx.arange(side**2))
        for layer in self.encoder["layers"]:
            x = device.evaluated(layer(x, device))
            yield
        return self.post_layernorm(x)
