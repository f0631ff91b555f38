"""The page codec in MLX's own operations. `GroupSpec` describes the format."""

from collections.abc import Sequence

import mlx.core as mx

from kvmem_core.cache.spec import PAGE, GroupSpec


def pack(spec: GroupSpec, exact: Sequence[mx.array]) -> list[mx.array]:
    """A layer's exact fields to its packed fields, for any number of pages."""
    fields = _quantize(exact[0].swapaxes(-1, -2), spec.bits)
    if not spec.latent:
        values = exact[1]
        if missing := spec.padded_value_dim - spec.value_dim:
            # Repeating a real channel leaves the group's range as it is, which zeros might not.
            filler = mx.broadcast_to(values[..., -1:], (*values.shape[:-1], missing))
            values = mx.concatenate([values, filler], axis=-1)
        fields += _quantize(values, spec.bits)
    return fields


def unpack(spec: GroupSpec, packed: Sequence[mx.array], dtype: mx.Dtype) -> list[mx.array]:
    def dequantize(codes: mx.array, scales: mx.array, biases: mx.array) -> mx.array:
        return mx.dequantize(codes, scales.astype(dtype), biases.astype(dtype), PAGE, spec.bits)

    fields = [dequantize(*packed[:3]).swapaxes(-1, -2)]
    if not spec.latent:
        fields.append(dequantize(*packed[3:])[..., : spec.value_dim])
    return fields


def _quantize(x: mx.array, bits: int) -> list[mx.array]:
    # `mx.quantize` bends the grid to pass through zero, and picks codes before it rounds the
    # scale. Both hurt key channels, which often lie far from zero.
    groups = x.reshape(*x.shape[:-1], -1, PAGE).astype(mx.float32)
    top = 2**bits - 1
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    scales, biases = ((high - low) / top).astype(x.dtype), low.astype(x.dtype)
    codes = mx.clip(mx.round((groups - biases) / mx.where(scales > 0, scales, 1)), 0, top)
    codes = codes.astype(mx.uint8).reshape(x.shape)
    if bits == 4:
        codes = codes[..., ::2] | (codes[..., 1::2] << 4)
    return [mx.contiguous(codes).view(mx.uint32), scales[..., 0], biases[..., 0]]
