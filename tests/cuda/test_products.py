"""The CUDA weight products against NumPy's, and the layers that call them."""

import dataclasses
import functools
import itertools

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import utils

from kvmem_core.backends.cuda import layers, linear, matmul
from kvmem_core.backends.cuda.experts import ExpertProducts, route
from kvmem_core.backends.cuda.formats import Format
from kvmem_core.backends.cuda.linear import Products
from kvmem_core.backends.cuda.replay import recording

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def exact(array):
    return np.array(array.astype(mx.float32), np.float64)


def random_tokens(form, count):
    return mx.random.normal((count, form.inputs)).astype(form.dtype)


def random_matrix(form, *shape):
    """Returns its arrays, and its values."""
    weight = mx.random.normal((*shape, form.inputs)).astype(form.dtype)
    if not form.group:
        return [weight], exact(weight)
    options = form.group, form.bits, "mxfp4" if form.microscaled else "affine"
    arrays = mx.quantize(weight, *options)
    return arrays, exact(mx.dequantize(*[*arrays, None][:3], *options))


@pytest.mark.parametrize(
    "form, outputs",
    [
        (Format(mx.bfloat16, 1096, 0), (34, 7, 16)),
        (Format(mx.bfloat16, 2048 + 64, 64), (33, 16)),
        (Format(mx.float16, 72, 0), (17,)),
        (Format(mx.float16, 96, 32), (40,)),
        (Format(mx.bfloat16, 192, 64, bits=8), (20,)),
        (Format(mx.bfloat16, 192, 64, bits=6), (20,)),
        (Format(mx.float16, 160, 32, bits=3), (20,)),
        (Format(mx.bfloat16, 160, 32, microscaled=True), (20,)),
        (Format(mx.float16, 160, 32, microscaled=True), (20,)),
    ],
    ids=str,
)
def test_products(device, form, outputs):
    mx.random.seed(0)
    matrices, weights = zip(*(random_matrix(form, count) for count in outputs), strict=True)
    products = Products(device, form, matrices)
    flat = mx.random.normal((64 * form.inputs + 3,)).astype(form.dtype)
    for start in (0, 3):  # the second is not aligned
        x = flat[start : start + 64 * form.inputs].reshape(64, 1, -1)
        for tokens in (1, 5, 13, 27, 40, 64) if len(outputs) > 1 else (5, 64):
            for result, weight in zip(products(x[:tokens]), weights, strict=True):
                expected = exact(x) @ weight.T
                assert np.abs(exact(result) - expected[:tokens]).max() < 0.03 * expected.std()
    if len(outputs) == 1:
        rows = products.look_up(mx.array([[outputs[0] - 1], [0], [3]]))
        np.testing.assert_allclose(exact(rows)[:, 0], weights[0][[-1, 0, 3]], atol=0.04)


@pytest.mark.parametrize(
    "form, outputs, tokens",
    [
        (Format(mx.bfloat16, 1024 + 64, 64), (132, 7), 19),
        (Format(mx.float16, 72, 0), (20,), 70),
        slow(Format(mx.bfloat16, 1096, 0), (34, 7, 16), 32),
        slow(Format(mx.float16, 544, 32), (260,), 130),
        slow(Format(mx.bfloat16, 576, 64, bits=8), (20,), 64),
        slow(Format(mx.float16, 160, 32, bits=3), (20,), 64),
        slow(Format(mx.bfloat16, 544, 32, microscaled=True), (20,), 33),
    ],
    ids=str,
)
def test_the_products_of_a_long_replay(device, form, outputs, tokens):
    mx.random.seed(0)
    matrices, weights = zip(*(random_matrix(form, count) for count in outputs), strict=True)
    device = dataclasses.replace(device, processors=64)  # with room for shares
    scratch, x = mx.zeros(matmul.scratch_bytes(device), mx.uint8), random_tokens(form, tokens)
    command = matmul.command(device, form, outputs, tokens, scratch=1)
    assert command.then or form.inputs < 512  # so some cases share their inputs out
    inputs = [scratch, x, *(array for matrix in matrices for array in matrix)]
    while command:
        shapes = [(tokens, count) for count in outputs]
        results = command.kernel(inputs, command.blocks, shapes, form.dtype, command.scalars)
        mx.eval(results)
        command, inputs = command.then, [scratch]
    for result, weight in zip(results, weights, strict=True):
        expected = exact(x) @ weight.T
        assert np.abs(exact(result) - expected).max() < 0.03 * expected.std()


@pytest.mark.parametrize("dtype, sizes", [(mx.bfloat16, (1e-5, 1e6)), (mx.float16, (1e-3, 100))])
def test_weights_of_any_size_survive_being_read_as_subnormal_numbers(device, dtype, sizes):
    mx.random.seed(0)
    form = Format(dtype, 128, 64)
    for size in sizes:
        arrays = mx.quantize((size * mx.random.normal((16, 128))).astype(dtype), 64, 4)
        x = random_tokens(form, 2)
        [result] = Products(device, form, [arrays])(x)
        expected = exact(x) @ exact(mx.dequantize(*arrays, 64, 4)).T
        assert np.abs(exact(result) - expected).max() < 0.03 * expected.std()


@pytest.mark.parametrize("processors, shared", [(132, 228), (28, 100), (108, 164), (48, 100)])
@pytest.mark.parametrize("group, bits", [(0, 4), (64, 2), (64, 4), (32, 6), (64, 8)])
def test_every_launch_fits_its_gpu_and_its_scratch(device, processors, shared, group, bits):
    device = dataclasses.replace(device, processors=processors, shared_bytes=shared << 10)
    shapes = [(64, (8,)), (2560, (4096, 1024, 1024)), (28672, (8192,)), (2560, (151936,))]
    for (inputs, outputs), tokens in itertools.product(shapes, recording.SIZES):
        command = matmul.command(
            device, Format(mx.bfloat16, inputs, group, bits), outputs, tokens, 1
        )
        assert device.blocks_in(command.kernel.shared) and command.kernel.threads
        if command.then:
            *_, shares, _, quads = command.then.scalars
            assert 16 * shares * tokens * quads <= matmul.scratch_bytes(device)


@pytest.mark.parametrize(
    "form",
    [
        Format(mx.bfloat16, 128, 64),
        Format(mx.bfloat16, 96, 32, microscaled=True),
        Format(mx.float16, 72, 0),
    ],
    ids=str,
)
@pytest.mark.parametrize("tokens", [1, 9, 150])
def test_experts(device, form, tokens):
    """Expert 0 is every token's, so it fills several tiles. The last is no token's."""
    mx.random.seed(0)
    rng = np.random.default_rng(0)
    chosen = np.array([[*rng.permutation(5)[:2] + 1, 0] for _ in range(tokens)], np.uint32)
    matrices, weights = zip(*(random_matrix(form, 7, count) for count in (24, 17)), strict=True)
    products, routing = ExpertProducts(device, form, matrices), route(device, mx.array(chosen), 7)
    for rows in (1, 3):  # an input for each token, and one for each pair
        x = mx.random.normal((tokens, rows, form.inputs)).astype(form.dtype)
        for result, weight in zip(products(x, routing), weights, strict=True):
            expected = (weight[chosen] @ exact(x)[..., None])[..., 0]
            assert np.abs(exact(result) - expected).max() < 0.03 * expected.std()


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("architecture", ["qwen2", "gemma4"])
def test_siblings_share_a_launch_and_long_passes_take_none(
    tiny, device, monkeypatch, architecture, bits
):
    launches, multiply = [], Products.__call__

    def counted(self, x):
        if results := multiply(self, x):
            launches.append(len(results))
        return results

    monkeypatch.setattr(Products, "__call__", counted)
    model, _ = utils.load(tiny(architecture, dtype="float16", bits=bits))
    short, long = (mx.arange(count)[None] for count in (linear.MAX_TOKENS, linear.MAX_TOKENS + 1))
    with mx.stream(mx.cpu):  # where quantized products need no compiling
        expected = exact(model(long))
    switch = layers.accelerate(model, device)
    assert not layers.leaves_quantized_weights(model)
    for switch.shortcuts, tokens in [(False, short), (True, long), (True, short)]:
        assert not launches
        error = exact(model(tokens)) - expected[:, : tokens.size]
        assert error.std() < 0.05 * expected.std()
    assert launches[-1] == 1 and launches.count(3) == 2
    assert launches.count(2) == len(model.layers)
