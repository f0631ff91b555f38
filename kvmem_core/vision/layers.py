"""What the towers share: loading their weights, and the operations that depend on the backend.

A tower is an MLX module. On the CPU its activations are NumPy arrays, as the text model's are.
"""

from collections.abc import Generator
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from kvmem_core.backends.interface import Array, Backend
from kvmem_core.errors import UnsupportedModelError
from kvmem_core.vision.family import Features, Tile, Tower

# MLX's formats without biases, by bits and group size.
_FLOAT_MODES = {(4, 16): "nvfp4", (4, 32): "mxfp4", (8, 32): "mxfp8"}


class Device:
    """A backend, as a tower's code sees it."""

    def __init__(self, backend: Backend, dtype: mx.Dtype) -> None:
        self.attend = backend.attend_all
        self.dtype = dtype

    def pixels(self, patches: np.ndarray) -> mx.array:
        return mx.array(patches).astype(self.dtype)

    def constant(self, values: np.ndarray, like: Array) -> Array:
        """Return float32 values as the kind of array that `like` is."""
        values = values.astype(np.float32)
        return values.view(type(like)) if isinstance(like, np.ndarray) else mx.array(values)

    def clip(self, x: Array, low: float, high: float) -> Array:
        if isinstance(x, np.ndarray):
            return np.asarray(x).clip(low, high).view(type(x))
        return mx.clip(x, low, high)

    def evaluated(self, x: Array) -> Array:
        if isinstance(x, mx.array):
            mx.eval(x)
        return x


class ModuleTower(Tower):
    """Fills a module with its weights, and runs its `run(tile, device)`."""

    def __init__(self, module: Any, weights: dict[str, Array], backend: Backend) -> None:
        wanted = tree_flatten(module.parameters())
        arrays = [(name, _plain(weights, name, blank.shape)) for name, blank in wanted]
        module.load_weights(arrays)
        module.eval()
        mx.eval(module.parameters())
        largest = max((array for _, array in arrays), key=lambda array: array.size)
        self._device = Device(backend, largest.dtype)
        self._module = module
        backend.adopt_tower(module)

    def run(self, tile: Tile) -> Generator[None, None, Features]:
        return self._module.run(tile, self._device)


class Rotary:
    """Rotates each head by its patch's place. `angles` is `[tokens, parts, dim // parts // 2]`.

    A head is cut into parts, and the first half of a part pairs with its second half.
    """

    def __init__(self, angles: np.ndarray, device: Device, like: Array) -> None:
        angles = angles[:, None, :, None]
        self._cos = device.constant(np.cos(angles), like)
        self._sin = device.constant(np.concatenate([-np.sin(angles), np.sin(angles)], -2), like)

    def __call__(self, x: Array) -> Array:
        halves = x.reshape(*x.shape[:2], *self._sin.shape[2:])
        rotated = halves * self._cos + halves[..., ::-1, :] * self._sin
        return rotated.reshape(x.shape).astype(x.dtype)


def axial_angles(places: np.ndarray, head_dim: int, base: float) -> np.ndarray:
    """From `[tokens, 2]` coordinates to `[tokens, 2, head_dim // 4]` angles."""
    pairs = head_dim // 4
    return places[..., None] / base ** (np.arange(pairs) / pairs)


def check_activation(name: str) -> None:
    if name != "gelu_pytorch_tanh":
        raise UnsupportedModelError(f"kvmem has no vision tower with the activation {name!r}")


def _plain(weights: dict[str, Array], name: str, shape: tuple[int, ...]) -> mx.array:
    """Find a weight, and undo what a converter has done to it.

    A tower's products have thousands of rows, so quantized weights would only slow them down.
    """
    if name not in weights:
        raise UnsupportedModelError(f"its files lack the vision tower's weight {name}")
    weight = weights[name]
    layer = name.removesuffix(".weight")
    if f"{layer}.scales" in weights:
        scales = weights[f"{layer}.scales"]
        biases = weights.get(f"{layer}.biases")
        bits = 32 * weight.shape[-1] // shape[-1]
        group = shape[-1] // scales.shape[-1]
        mode = _FLOAT_MODES[bits, group] if biases is None else "affine"
        return mx.dequantize(weight, scales, biases, group, bits, mode)
    if weight.ndim > 3:
        # Patches do not overlap, so their convolution is a product. MLX saves the colours last.
        colours_first = weight if weight.shape[1] == 3 else mx.moveaxis(weight, -1, 1)
        return colours_first.reshape(len(weight), -1)
    return weight
