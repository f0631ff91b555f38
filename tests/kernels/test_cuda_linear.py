"""The CUDA weight products against NumPy's, and the layers that call them."""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import utils

from kvmem_core.backends.cuda import driver, layers, linear
from kvmem_core.backends.cuda.linear import Format, Products

on_a_gpu = pytest.mark.skipif(not mx.cuda.is_available(), reason="needs an NVIDIA GPU")


def exact(array):
    return np.array(array.astype(mx.float32), np.float64)


@on_a_gpu
@pytest.mark.parametrize(
    "form, outputs",
    [
        (Format(mx.bfloat16, 4096, 0), (130, 7, 64)),
        (Format(mx.bfloat16, 2560 + 64, 64), (33, 48)),
        (Format(mx.float16, 72, 0), (17,)),
        (Format(mx.float16, 96, 32), (40,)),
    ],
    ids=["plain", "4 bits", "narrow", "narrow, 4 bits"],
)
def test_products(form, outputs):
    mx.random.seed(0)
    weights = [mx.random.normal((count, form.inputs)).astype(form.dtype) for count in outputs]
    matrices = [mx.quantize(w, form.group, 4) if form.group else [w] for w in weights]
    if form.group:
        weights = [mx.dequantize(*matrix, form.group, 4) for matrix in matrices]
    products = Products(driver.current_device(), form, matrices)
    flat = mx.random.normal((64 * form.inputs + 3,)).astype(form.dtype)
    for start in (0, 3):  # the second is not aligned
        x = flat[start : start + 64 * form.inputs].reshape(64, 1, -1)
        whole = products(x)
        for result, weight in zip(whole, weights, strict=True):
            expected = exact(x) @ exact(weight).T
            assert np.abs(exact(result) - expected).max() < 0.03 * expected.std()
        for tokens in (1, 5, 13, 27, 35):
            for result, other in zip(products(x[:tokens]), whole, strict=True):
                np.testing.assert_array_equal(exact(result), exact(other)[:tokens])


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("architecture", ["qwen2", "gemma4"])
def test_siblings_share_a_launch_and_long_passes_take_none(tiny, monkeypatch, architecture, bits):
    """With MLX's product in the kernel's place, so that it needs no GPU."""
    launches = []

    def stand_in(device, dtype, group, count, tiles):
        def launch(x, *arrays):
            launches.append(count)
            if group:
                arrays = [mx.dequantize(*arrays[3 * n :][:3], group, 4) for n in range(count)]
            return [x @ weight.T for weight in arrays]

        return SimpleNamespace(prepared=lambda *_: launch)

    monkeypatch.setattr(linear, "linear_kernel", stand_in)
    monkeypatch.setattr(linear, "_launch", linear._launch.__wrapped__)  # which would remember it
    model, _ = utils.load(tiny(architecture, dtype="float16", bits=bits))
    short, long = (mx.arange(count)[None] for count in (linear.MAX_TOKENS, linear.MAX_TOKENS + 1))
    with mx.stream(mx.cpu):  # where quantized products need no compiling
        expected = exact(model(long))
    device = driver.Device((8, 6), 82, 100 * 1024, mma=True, wgmma=False)
    switch = layers.accelerate(model, device)
    assert not layers.leaves_quantized_weights(model)
    for switch.shortcuts, tokens in [(False, short), (True, long), (True, short)]:
        assert not launches
        error = exact(model(tokens)) - expected[:, : tokens.size]
        assert error.std() < 0.05 * expected.std()
    assert launches[-1] == 1 and launches.count(3) == 2
    assert launches.count(2) == len(model.layers)
