"""The reference kernels against plain NumPy attention over the bytes that they store."""

import mlx.core as mx
import numpy as np
import pytest

from kvmem_core.backends.base import Span
from kvmem_core.backends.portable.group import STRATEGIES, PortableKernels
from kvmem_core.cache.spec import PAGE, GroupSpec


def plain_attention(q, k, v, window, sinks):
    """The last query of a sequence: q is [heads, dim], k and v are [tokens, kv heads, dim]."""
    k, v = (np.repeat(x[-(window or len(x)) :], len(q) // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("hd,thd->ht", q, k) * q.shape[-1] ** -0.5
    weights = np.exp(scores)
    total = weights.sum(-1) + (0 if sinks is None else np.exp(sinks))
    return np.einsum("ht,thd->hd", weights / total[:, None], v)


def decode_last(spec, strategy, q, k, v, sinks=None):
    """Prefill all but one token into pages full of NaN, seal, and decode the last."""
    kernels = PortableKernels(spec, strategy)
    past = len(k) - 1
    pages = past // PAGE + 1
    kernels.exact.resize(pages)
    kernels.exact.write(range(pages), np.full((pages, spec.exact_bytes), 255, np.uint8))
    slots = ~np.arange(pages, dtype=np.int32)

    def append(start, count):
        step = kernels.begin([Span(start, count, slots[spec.first_page(start) :])])
        part = slice(start, start + count)
        step.append(0, mx.array(k[part]), None if spec.latent else mx.array(v[part]))
        return step

    mx.eval(append(0, past).pending())
    if full := [page for page in range(past // PAGE) if spec.is_packed(page)]:
        kernels.packed.resize(pages)
        kernels.seal(full, full[::-1])
        slots[full] = full[::-1]
    sinks = None if sinks is None else mx.array(sinks)
    return np.array(append(past, 1).attend(0, mx.array(q[None]), q.shape[-1] ** -0.5, sinks))[0]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("bits, error", [(16, 0.01), (8, 0.03), (4, 0.2)])
@pytest.mark.parametrize(
    "key_dim, value_dim, window, latent",
    [(64, 64, None, False), (80, 96, None, False), (192, 128, 100, False), (48, 32, None, True)],
)
def test_decode_matches_plain_attention(strategy, bits, error, key_dim, value_dim, window, latent):
    rng = np.random.default_rng(bits)
    spec = GroupSpec(1, 2, key_dim, value_dim, "float16", bits, window, latent)
    q, k, v, sinks = (
        rng.standard_normal(shape, np.float32)
        for shape in [(6, key_dim), (270, 2, key_dim), (270, 2, value_dim), (6,)]
    )
    v = k[..., :value_dim] if latent else v
    expected = plain_attention(q, k, v, window, sinks)
    got = decode_last(spec, strategy, q, k, v, sinks)
    assert np.linalg.norm(got - expected) < error * np.linalg.norm(expected)


def test_an_outlier_key_channel_spoils_no_other():
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal(s, np.float32) for s in [(4, 64), (400, 2, 64), (400, 2, 64)])
    k[..., 7] *= 50
    q[..., 7] /= 50
    expected = plain_attention(q, k, v, None, None)
    got = decode_last(GroupSpec(1, 2, 64, 64, "bfloat16", 4), "dequantize", q, k, v)
    assert np.linalg.norm(got - expected) < 0.2 * np.linalg.norm(expected)


def test_rows_survive_a_copy_and_a_resize():
    storage = PortableKernels(GroupSpec(3, 2, 80, 96, "bfloat16", 4)).packed
    rows = np.random.default_rng(0).integers(0, 120, (2, storage.row_bytes), np.uint8)
    storage.resize(6)
    storage.write([5, 1], rows)
    storage.copy([5], [0])
    storage.resize(2)
    np.testing.assert_array_equal(storage.read([0, 1]), rows)


def test_a_pass_holds_one_layer_dequantized_however_many_there_are():
    def peak(layers):
        kernels = PortableKernels(GroupSpec(layers, 2, 64, 64, "bfloat16", 4))
        kernels.packed.resize(64)
        kernels.exact.resize(1)
        step = kernels.begin([Span(64 * PAGE, 2, np.array([*range(64), ~0], np.int32))])
        x = mx.ones((2, 2, 64), mx.bfloat16)
        for layer in range(layers):
            x = step.attend(layer, x, 1.0)
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(x)
        return mx.get_peak_memory() - before

    if mx.default_device().type == mx.gpu:
        pytest.skip("a GPU frees each layer a little later, as its queue drains")
    assert peak(24) < 1.2 * peak(4)
