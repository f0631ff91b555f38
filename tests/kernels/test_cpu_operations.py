"""The CPU's products and small operations against MLX's own, in float32."""

import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import activations

pytest.importorskip("numba")
if sys.platform != "linux":
    pytest.skip("the CPU kernels are for Linux", allow_module_level=True)

from kvmem_core.backends.cpu import elementwise, functions, product, target
from kvmem_core.backends.cpu.host import HostArray
from kvmem_core.backends.cpu.matrix import Matrix
from kvmem_core.backends.cpu.memory import Arena
from kvmem_core.backends.cpu.stack import Routing, Stack


def normal(*shape):
    return mx.array(np.random.default_rng(shape).standard_normal(shape, np.float32))


def random_matrix(dtype, bits, group, outputs, inputs):
    """With the values that it stands for, and the arrays that it was made from."""
    arrays = [normal(outputs, inputs).astype(dtype)]
    weights = np.array(arrays[0].astype(mx.float32))
    if bits:
        codes, *factors = arrays = mx.quantize(arrays[0], group, bits)
        weights = np.array(
            mx.dequantize(codes, *(f.astype(mx.float32) for f in factors), group, bits)
        )
    return Matrix(Arena(), *arrays, bits=bits), weights, arrays


@pytest.mark.parametrize(
    "dtype, bits, group, outputs, inputs",
    [
        (mx.bfloat16, 0, 0, 200, 1000),
        (mx.bfloat16, 0, 0, 3, 6),
        (mx.float16, 0, 0, 128, 330),
        (mx.float32, 0, 0, 70, 777),
        (mx.bfloat16, 4, 64, 130, 832),
        (mx.bfloat16, 4, 32, 64, 96),
        (mx.bfloat16, 4, 128, 70, 384),
        (mx.bfloat16, 8, 32, 64, 160),
        (mx.float16, 4, 128, 65, 896),
        (mx.float32, 8, 64, 20, 192),
        (mx.bfloat16, 6, 64, 70, 320),
        (mx.float16, 3, 32, 20, 96),
    ],
)
def test_products_and_rows(dtype, bits, group, outputs, inputs):
    matrix, weights, arrays = random_matrix(dtype, bits, group, outputs, inputs)
    for rows in [*range(14), 17, 25, 200]:
        x = np.array(normal(1, rows, inputs))[0]
        pairs = rows >= {0: 0, 4: product.CODED_ROWS + 1}.get(bits, product.DOT_ROWS)
        rounds = target.BFLOAT_DOT and dtype == mx.bfloat16 and pairs
        integers = bits == 4 and target.MACHINE == "x86_64"
        tolerance = (0.015 if rounds else 2e-4 if integers else 1e-5) * inputs**0.5
        expected = x.astype(np.float64) @ weights.T
        np.testing.assert_allclose(np.asarray(matrix(x)), expected, atol=tolerance, rtol=0)
    index = np.array([[outputs - 1, 0], [2, 0]])
    np.testing.assert_allclose(np.asarray(matrix.look_up(index)), weights[index], atol=1e-6)
    for got, expected in zip(matrix.arrays(np.arange(outputs)), arrays, strict=True):
        assert got.dtype == expected.dtype and mx.array_equal(got, expected)
    with pytest.raises(IndexError):
        matrix.look_up(np.array([outputs]))
    with pytest.raises(ValueError, match="does not fit"):
        matrix(np.zeros((1, inputs + 1), np.float32))


def test_mxfp4_products_and_rows():
    arrays = mx.quantize(normal(70, 224) * mx.exp(normal(70, 1)), mode="mxfp4")
    weights = np.array(mx.dequantize(*arrays, mode="mxfp4").astype(mx.float32))
    matrix = Matrix(Arena(), *arrays, bits=4)
    for rows in (1, 4, 5, 30):
        x = np.array(normal(rows, 224))
        errors = (np.asarray(matrix(x)) - x @ weights.T) / np.linalg.norm(weights, axis=1)
        assert np.abs(errors).max() < (0.01 if rows >= product.DOT_ROWS else 1e-5)
    np.testing.assert_array_equal(np.asarray(matrix.look_up(np.array([69, 0]))), weights[[69, 0]])


def four_bits(outputs, inputs):
    return random_matrix(mx.bfloat16, 4, 64, outputs, inputs)[:2]


def test_4_bit_products_take_inputs_of_any_size():
    matrix, weights = four_bits(70, 192)
    x = np.array(normal(7, 192)) * np.float32([1e-25, 1e30, 0, 1, 1, 1, 1])[:, None]
    x[3, 64:128], x[4], x[5], x[6, 70] = 0, 3, -3, -5000
    expected = x.astype(np.float64) @ weights.T
    errors = np.abs(np.asarray(matrix(x)) - expected).max(1)
    assert (errors <= 2e-4 * np.abs(expected).max(1)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_4_bit_product_hides_no_nan_and_spreads_none(value):
    matrix, _ = four_bits(70, 192)
    x = np.array(normal(9, 192))
    x[4, 100] = value
    got = np.asarray(matrix(x))
    assert not np.isfinite(got[4]).any() and np.isfinite(np.delete(got, 4, 0)).all()


@pytest.mark.skipif(target.MACHINE != "x86_64", reason="others expand the weights")
def test_4_bit_products_give_a_token_the_same_bits_in_any_batch():
    matrix, _ = four_bits(130, 320)
    x = np.array(normal(product.CODED_ROWS, 320))
    whole = np.asarray(matrix(x))
    for rows in (1, 2, 5, 7, 13):
        np.testing.assert_array_equal(np.asarray(matrix(x[-rows:])), whole[-rows:])


@pytest.mark.parametrize("tokens", [1, 9, 300])
@pytest.mark.parametrize("bits", [0, 4, 6])
def test_a_stack_gives_each_row_the_bits_of_its_own_matrix(bits, tokens):
    """Some matrices get no row, some as many as others, and some more than a task takes."""
    random, weights = np.random.default_rng(tokens), normal(9, 70, 128).astype(mx.bfloat16)
    arrays = [mx.quantize(each, 64, bits) if bits else [each] for each in weights]
    matrices, bias = [Matrix(Arena(), *each, bits=bits) for each in arrays], np.array(normal(9, 70))
    chosen = random.choice(9, (tokens, 3), p=np.array([0, 40, 1, 1, 1, 0, 40, 12, 5]) / 100)
    stack, routing, x = Stack(matrices, bias), Routing(chosen), np.array(normal(tokens, 1, 128))
    got = np.asarray(routing.unsort(stack(routing.sort(x), routing.runs)))
    for number in np.unique(chosen):
        rows = x[np.nonzero(chosen == number)[0], 0]
        expected = np.asarray(matrices[number](rows)) + bias[number]
        np.testing.assert_array_equal(got[chosen == number], expected)
    with pytest.raises(ValueError, match="does not fit"):
        stack(routing.sort(x)[1:], routing.runs)
    with pytest.raises(IndexError):
        stack(x[:1, 0], Routing(np.array([9])).runs)


def test_tied_experts_are_chosen_as_mlx_chooses_them():
    scores = np.random.default_rng(0).integers(0, 4, (50, 40)).astype(np.float32)
    ours = functions._argpartition(scores.view(HostArray), kth=-6)[:, -6:]
    assert mx.array_equal(mx.sort(ours), mx.sort(mx.argpartition(mx.array(scores), -6)[:, -6:]))


@pytest.mark.parametrize("shape", [(5,), (3, 1, 77), (300, 64)])
def test_norms_and_activations(shape):
    x, other, weight = normal(*shape) * 30, normal(2, *shape)[1], normal(shape[-1])
    for got, expected in [
        (elementwise.rms_norm(x, weight, 1e-5), mx.fast.rms_norm(x, weight, 1e-5)),
        (elementwise.rms_norm(x, None, 0.5), mx.fast.rms_norm(x, None, 0.5)),
        (elementwise.swiglu(x, other), nn.silu(x) * other),
        (elementwise.swiglu(x, weight), nn.silu(x) * weight),
        (elementwise.gelu_approx(x), nn.gelu_approx(x)),
        (elementwise.relu2(x), nn.relu2(x)),
        (elementwise.swiglu_oai(np.array(x), 5 * other), activations.swiglu_oai(x, 5 * other)),
    ]:
        np.testing.assert_allclose(got, expected, atol=2e-6, rtol=1e-5)


def test_an_activation_hides_no_nan():
    got = elementwise.silu(np.array([np.nan, np.inf, -1e30, 1e30], np.float32))
    assert not np.isfinite(got[:2]).any() and abs(got[2]) < 1e-6 and got[3] > 9e29
    assert np.isnan(elementwise.relu2(np.array([np.nan], np.float32))).all()


@pytest.mark.parametrize("traditional", [False, True])
@pytest.mark.parametrize(
    "shape, dims", [((3, 2, 5, 64), 64), ((3, 4, 80), 36), ((3, 2, 2, 1, 6), 6)]
)
@pytest.mark.parametrize("offset", [0, 41, [7, 0, 300]])
def test_rope(traditional, shape, dims, offset):
    x, offset = normal(*shape), mx.array(offset) if isinstance(offset, list) else offset
    periods = mx.concatenate([1 + mx.arange(dims // 2 - 1) * 2.5, mx.array([mx.inf])])
    for base, freqs in [(500.0, None), (None, periods)]:
        options = {"traditional": traditional, "base": base, "freqs": freqs, "scale": 0.5}
        expected = mx.fast.rope(x, dims, offset=offset, **options)
        for array in (x, np.array(x).view(HostArray)):
            got = elementwise.rope(array, dims, offset=offset, **options)
            assert type(got) is type(array)
            np.testing.assert_allclose(np.asarray(got), expected, atol=2e-4)


@pytest.mark.parametrize("dim", [5, 72, 9000])
def test_layer_norm(dim):
    x = normal(3, 7, dim) + 30  # far from zero, where a variance of one pass would cancel
    for weight, bias in [(normal(dim), normal(1, dim)[0].astype(mx.bfloat16)), (None, None)]:
        expected = mx.fast.layer_norm(x, weight, bias, 1e-6)
        np.testing.assert_allclose(
            elementwise.layer_norm(x, weight, bias, 1e-6), expected, atol=3e-4
        )
