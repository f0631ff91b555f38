"""Attention that is not causal, within an image and in a tower, against NumPy."""

import mlx.core as mx
import numpy as np
import pytest

from kvmem_core.backends.interface import Span, to_numpy
from kvmem_core.backends.select import select_backend
from kvmem_core.backends.shared.tables import SpanTable
from kvmem_core.cache.spec import PAGE, GroupSpec
from tests.helpers import KERNELS

DIM = 24
SCALE = 0.3


def draw(tokens):
    """Queries, keys and values, with two query heads for each key head."""
    random = np.random.default_rng(tokens)
    return [random.standard_normal((tokens, heads, DIM), np.float32) for heads in (4, 2, 2)]


def attended(queries, keys, values, visible):
    scores = np.einsum("qhd,khd->hqk", queries, keys.repeat(2, 1)) * SCALE
    weights = np.exp(scores) * visible
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values.repeat(2, 1))


def in_window(start, end, window):
    return np.arange(start, end)[:, None] - np.arange(end) < (window or end)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("start, end", [(0, 5), (100, 330)])
def test_a_span_sees_all_of_itself_and_its_window(kernels, window, start, end):
    spec = GroupSpec(1, 2, DIM, DIM, "float32", 16, window)
    pools = select_backend(kernels).kernels(spec)
    pools.exact.resize(8)
    pools.exact.write(range(8), np.full((8, pools.exact.row_bytes), 255, np.uint8))
    slots = ~np.arange(-(-end // PAGE), dtype=np.int32)
    queries, keys, values = draw(end + 3)
    if start:
        step = pools.begin([Span(0, start, slots[: -(-start // PAGE)])])
        step.append(0, mx.array(keys[:start]), mx.array(values[:start]))
        mx.eval(step.pending())

    image = Span(start, end - start, slots[spec.first_page(start) :], both_ways=True)
    step = pools.begin([image, Span(0, 3, np.array([~7], np.int32))])
    step.append(0, mx.array(keys[start:]), mx.array(values[start:]))
    got = to_numpy(step.attend(0, mx.array(queries[start:]), SCALE))

    expected = attended(queries[start:end], keys[:end], values[:end], in_window(start, end, window))
    np.testing.assert_allclose(got[:-3], expected, atol=1e-5)
    text = attended(queries[end:], keys[end:], values[end:], np.tri(3))
    np.testing.assert_allclose(got[-3:], text, atol=1e-5)


@pytest.mark.parametrize("window", [None, 40])
def test_the_pieces_of_a_span_see_all_of_it(window):
    start, end = 100, 230
    spec = GroupSpec(1, 2, DIM, DIM, "float32", 16, window)
    slots = ~np.arange(spec.first_page(start), -(-end // PAGE), dtype=np.int32)
    table = SpanTable(spec, Span(start, end - start, slots, both_ways=True), 0)
    queries, keys, values = draw(end)
    rows = mx.array(queries[start:, :, None])
    dense = [mx.array(x[spec.first_position(start) :].swapaxes(0, 1)[None]) for x in (keys, values)]
    pieces = [
        piece.attend(rows, [x[:, :, seen] for x in dense], SCALE, None)
        for piece, seen in table.split(43)
    ]
    expected = attended(queries[start:], keys, values, in_window(start, end, window))
    np.testing.assert_allclose(to_numpy(mx.concatenate(pieces))[:, :, 0], expected, atol=1e-5)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("tokens", [1, 64, 250])
def test_a_towers_tokens_all_see_each_other(kernels, tokens):
    arrays = draw(tokens)
    got = select_backend(kernels).attend_all(*map(mx.array, arrays), SCALE)
    np.testing.assert_allclose(to_numpy(got), attended(*arrays, 1), atol=1e-5)
