"""The CPU's attention and codec against the portable kernels, over the same stored bytes."""

import sys

import mlx.core as mx
import numpy as np
import pytest

pytest.importorskip("numba")
if sys.platform != "linux":
    pytest.skip("the CPU kernels are for Linux", allow_module_level=True)

from kvmem_core.backends.cpu.group import CpuKernels
from kvmem_core.backends.cpu.host import HostArray
from kvmem_core.backends.interface import Span
from kvmem_core.backends.portable.group import PortableKernels
from kvmem_core.cache.spec import PAGE, GroupSpec

SLOTS = 48
CASES = [  # the spec, and query heads for each key head
    (GroupSpec(2, 3, 64, 64, "bfloat16", 4), 3),
    (GroupSpec(2, 2, 64, 64, "float16", 8), 4),
    (GroupSpec(2, 2, 16, 16, "float32", 16), 1),
    (GroupSpec(2, 1, 80, 80, "float16", 4, window=100), 2),
    (GroupSpec(2, 2, 96, 96, "bfloat16", 16, window=7), 2),
    (GroupSpec(2, 2, 192, 128, "bfloat16", 4), 1),
    (GroupSpec(2, 1, 21, 9, "bfloat16", 8, window=129), 7),
    (GroupSpec(2, 1, 576, 512, "bfloat16", 4, latent=True), 2),
    (GroupSpec(2, 1, 40, 24, "float16", 8, latent=True), 5),
    (GroupSpec(2, 1, 48, 32, "float32", 16, latent=True), 2),
]


def tokens(rng, spec, count):
    keys = rng.standard_normal((count, spec.kv_heads, spec.key_dim), np.float32)
    keys[..., 5] *= 50
    values = rng.standard_normal((count, spec.kv_heads, spec.value_dim), np.float32)
    return mx.array(keys), None if spec.latent else mx.array(values)


def queries(rng, spec, count, sharing):
    q = rng.standard_normal((count, spec.kv_heads * sharing, spec.key_dim), np.float32)
    q[..., 5] /= 50
    return mx.array(q)


def prepare(kernels, shapes, seed=0):
    """Spans for (history, new tokens) pairs, in shuffled slots that first held NaN."""
    spec, rng = kernels.spec, np.random.default_rng(0)
    free = np.random.default_rng(seed).permutation(SLOTS).tolist()
    for storage in (kernels.exact, kernels.packed):
        storage.resize(SLOTS)
        storage.write(range(SLOTS), np.full((SLOTS, storage.row_bytes), 255, np.uint8))
    spans = []
    for past, count in shapes:
        slots = ~np.array([free.pop() for _ in range(-(-(past + count) // PAGE))], np.int32)
        if past:
            step = kernels.begin([Span(0, past, slots[: -(-past // PAGE)])])
            for layer in range(spec.layers):
                step.append(layer, *tokens(rng, spec, past))
            mx.eval(step.pending())
        if full := [page for page in range(past // PAGE) if spec.is_packed(page)]:
            kernels.seal((~slots[full]).tolist(), (~slots[full[::-1]]).tolist())
            slots[full] = ~slots[full[::-1]]
        spans.append(Span(past, count, slots[spec.first_page(past) :]))
    return spans


def floats(array):
    return np.array(array.astype(mx.float32))


@pytest.mark.parametrize("spec, sharing", CASES)
def test_a_ragged_pass_matches_the_portable_kernels(spec, sharing):
    shapes = [(850, 1), (0, 1), (63, 1), (128, 1), (0, 70), (190, 75), (800, 2)]
    count = sum(new for _, new in shapes)
    ours, reference = CpuKernels(spec), PortableKernels(spec)
    spans = prepare(ours, shapes)
    for source, to in ((ours.exact, reference.exact), (ours.packed, reference.packed)):
        to.resize(SLOTS)
        to.write(range(SLOTS), source.read(range(SLOTS)))
    rng = np.random.default_rng(1)
    new, q = tokens(rng, spec, count), queries(rng, spec, count, sharing)
    sinks = mx.array(rng.standard_normal(q.shape[1], np.float32) * 3) if sharing % 2 else None
    steps = ours.begin(spans), reference.begin(spans)
    for step in steps:
        step.append(1, *new)
    got, expected = (floats(step.attend(1, q, spec.key_dim**-0.5, sinks)) for step in steps)
    assert np.isfinite(got).all()
    np.testing.assert_allclose(got, expected, atol=5e-4 if spec.latent else 2e-5, rtol=1e-4)
    everything = range(SLOTS)
    np.testing.assert_array_equal(ours.exact.read(everything), reference.exact.read(everything))
    for span in (1, 5):
        for got, expected in zip(*(step.fetch(1, span) for step in steps), strict=True):
            if expected is None:
                assert got is None
            else:  # MLX rounds twice as it dequantizes in 16 bits
                assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
                error = np.linalg.norm(floats(got) - floats(expected))
                assert error <= 0.02 * np.linalg.norm(floats(expected))


@pytest.mark.parametrize("spec", [spec for spec, _ in CASES if spec.bits < 16])
def test_sealed_bytes_are_the_portable_codecs(spec):
    keys, values = tokens(np.random.default_rng(2), spec, PAGE)
    keys[..., 3] = 1.7  # constant groups
    keys[..., 4] = keys[..., 4] * 1e-5
    keys[..., 6] = keys[..., 6] + 300
    if values is not None:
        values[9] = -0.3
    rows = []
    for kernels in (CpuKernels(spec), PortableKernels(spec)):
        kernels.exact.resize(2)
        kernels.packed.resize(3)
        step = kernels.begin([Span(0, PAGE, np.array([~1], np.int32))])
        for layer in range(spec.layers):
            step.append(layer, keys * (layer + 1), values)
        kernels.seal([1], [2])
        rows.append(kernels.packed.read([2]))
    np.testing.assert_array_equal(*rows)


def test_scores_far_apart_neither_overflow_nor_vanish():
    spec, rng = CASES[2][0], np.random.default_rng(5)
    new, q = tokens(rng, spec, 900), queries(rng, spec, 900, 2)
    results = []
    for kernels in (CpuKernels(spec), PortableKernels(spec)):
        step = kernels.begin(prepare(kernels, [(0, 900)]))
        step.append(0, *new)
        results.append(floats(step.attend(0, q, 20.0)))
    assert np.isfinite(results[0]).all()
    np.testing.assert_allclose(*results, atol=1e-3)


def test_a_result_depends_on_neither_slots_nor_the_batch():
    spec, rng = CASES[0][0], np.random.default_rng(3)
    (keys, values), q = tokens(rng, spec, 41), queries(rng, spec, 41, 3)
    results = []
    for seed, shapes in enumerate([[(1500, 1)], [(1500, 1), (100, 40)], [(1500, 1), (9, 1)]]):
        kernels, count = CpuKernels(spec), sum(new for _, new in shapes)
        step = kernels.begin(prepare(kernels, shapes, seed))
        step.append(0, keys[:count], values[:count])
        results.append(np.array(step.attend(0, q[:count], 0.125))[0])
    np.testing.assert_array_equal(results[0], results[1])
    np.testing.assert_array_equal(results[0], results[2])


def test_a_result_is_the_kind_of_array_that_the_queries_are():
    spec, rng = CASES[0][0], np.random.default_rng(4)
    kernels = CpuKernels(spec)
    step = kernels.begin(prepare(kernels, [(200, 3)]))
    step.append(0, *(np.array(x).view(HostArray) for x in tokens(rng, spec, 3)))
    q = queries(rng, spec, 3, 3).astype(mx.bfloat16)
    narrow, host = step.attend(0, q, 0.125), step.attend(0, floats(q).view(HostArray), 0.125)
    assert narrow.dtype == mx.bfloat16 and isinstance(host, HostArray)
    np.testing.assert_allclose(floats(narrow), np.asarray(host), rtol=2**-8)


def test_what_would_reach_outside_the_pages_is_refused():
    spec = CASES[0][0]
    kernels = CpuKernels(spec)
    kernels.exact.resize(1)
    with pytest.raises(IndexError):
        kernels.begin([Span(0, 1, np.array([~1], np.int32))])
    with pytest.raises(ValueError, match="fewer pages"):
        kernels.begin([Span(60, 5, np.array([~0], np.int32))])
    step = kernels.begin([Span(0, 2, np.array([~0], np.int32))])
    with pytest.raises(ValueError, match="shape"):
        step.append(0, *tokens(np.random.default_rng(0), spec, 1))
    with pytest.raises(IndexError):
        step.append(2, *tokens(np.random.default_rng(0), spec, 2))


def test_rows_survive_a_copy_and_resizes():
    storage = CpuKernels(CASES[3][0]).packed
    rows = np.random.default_rng(0).integers(0, 256, (2, storage.row_bytes), np.uint8)
    storage.resize(6)
    storage.write([5, 1], rows)
    storage.resize(4000)
    storage.copy([5], [0])
    storage.resize(2)
    kept = storage.read([0, 1])
    storage.resize(0)
    np.testing.assert_array_equal(kept, rows)
