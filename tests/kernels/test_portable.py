"""The reference kernels against plain NumPy attention over the bytes that they store."""

import io
import sys

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from kvmem_core.backends.check import AttentionCheck
from kvmem_core.backends.interface import Span
from kvmem_core.backends.portable import lone, tuning
from kvmem_core.backends.portable.backend import PortableBackend
from kvmem_core.backends.portable.dense import DenseAttention
from kvmem_core.backends.portable.group import METHODS, PortableKernels
from kvmem_core.backends.portable.pools import Queries
from kvmem_core.backends.portable.tuning import decodes
from kvmem_core.backends.shared.tables import span_tables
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
    kernels = PortableKernels(spec, lambda _: METHODS[strategy])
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


# On CUDA, a product that reads pages in place compiles for a minute for each format.
STRATEGIES = ["dequantize"] if mx.cuda.is_available() else list(METHODS)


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
    assert peak(24) < 1.2 * max(peak(4) for _ in range(4))  # frees race with the queue


# Decodes, drafts, short chunks and a long one, in an order that the pass has to restore.
MIXED = [(130, 1), (60, 20), (0, 1), (200, 70), (187, 8), (64, 1), (0, 64), (300, 3)]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "spec",
    [
        GroupSpec(7, 2, 32, 32, "bfloat16", 4),
        GroupSpec(1, 1, 48, 80, "float16", 8, window=100),
        GroupSpec(1, 1, 48, 32, "bfloat16", 4, latent=True),
        GroupSpec(1, 2, 20, 36, "float32", 16, window=8),
    ],
)
def test_a_mixed_batch_matches_numpy(strategy, spec):
    trial = AttentionCheck(PortableKernels(spec, lambda _: METHODS[strategy]), MIXED)
    for sinks in (False, True):
        trial.check_attention(3 * spec.kv_heads, sinks=sinks)
    trial.check_fetch()


@pytest.mark.parametrize("span", [(128, 1), (330, 1), (191, 1), (200, 8)], ids=str)
@pytest.mark.parametrize(
    "spec",
    [
        GroupSpec(7, 2, 48, 128, "bfloat16", 4),
        GroupSpec(1, 1, 64, 64, "float16", 8, window=100),
        GroupSpec(1, 1, 48, 32, "bfloat16", 4, latent=True),
    ],
)
def test_a_gpus_lone_decode_matches_numpy(spec, span):
    def method(pools, tables, form):
        assert lone.suits(spec, tables[0])
        return lone.LoneAttention(pools, tables[0])

    trial = AttentionCheck(PortableKernels(spec, lambda _: method), [span])
    for sinks in (False, True):
        trial.check_attention(3 * spec.kv_heads, sinks=sinks)


@pytest.mark.parametrize("room", [1, 2, 9], ids="room for {} layers".format)
def test_each_layer_gets_its_own_of_the_pages_that_were_gathered_ahead(monkeypatch, room):
    kernels = PortableKernels(spec := GroupSpec(11, 2, 32, 64, "bfloat16", 4))
    monkeypatch.setattr(lone, "_AHEAD_BYTES", room * 4 * spec.packed_bytes // spec.layers)
    (table,) = span_tables(spec, decodes(kernels, [200]))
    mx.random.seed(0)
    for layer in range(spec.layers):
        for array in kernels.exact.layer(layer):
            array[:] = mx.random.normal(array.shape).astype(array.dtype)
    kernels.seal([0, 1], [1, 0])
    ours, plain = lone.LoneAttention(kernels, table), DenseAttention(kernels, table)
    queries = mx.random.normal((1, 4, 1, 32))
    for layer in [*range(spec.layers), 4, 4]:  # a layer that shares another's pages comes back
        assert mx.allclose(*(f(layer, queries, 0.2, None) for f in (ours, plain)), atol=1e-2)


def test_one_agent_and_a_batch_each_get_the_method_that_suits_them(monkeypatch, tmp_path):
    seconds = {METHODS["dequantize"]: [1.0, 2.8], METHODS["grouped"]: [2.0, 3.0]}
    candidates = tuning.Candidates({name: METHODS[name] for name in ("dequantize", "grouped")})
    monkeypatch.setattr(tuning, "folder", lambda: tmp_path)
    monkeypatch.setattr(tuning, "_check", lambda *_: None)
    monkeypatch.setattr(tuning, "time_decode", lambda s, f, method, n: seconds[method][len(n) > 1])
    monkeypatch.setattr(PortableBackend, "candidates", lambda *_: candidates)
    kernels = PortableBackend().kernels(spec := GroupSpec(1, 1, 16, 16, "bfloat16", 4))
    method = kernels.choose(form := Queries(1, mx.bfloat16))
    tables = span_tables(spec, decodes(kernels, [130, 200]))
    assert isinstance(method(kernels, tables[:1], form), DenseAttention)
    assert method(kernels, tables, form)._shape.strategy == "grouped"


@pytest.mark.parametrize("spoilt", ["queries", "keys", "values"])
def test_one_sequences_nan_reaches_no_other(spoilt):
    kernels = PortableKernels(GroupSpec(1, 1, 32, 32, "bfloat16", 4))
    step = kernels.begin(decodes(kernels, [200, 70, 130]))
    arrays = {name: mx.ones((3, 1, 32), mx.bfloat16) for name in ("queries", "keys", "values")}
    arrays[spoilt][1] = mx.nan
    step.append(0, arrays["keys"], arrays["values"])
    finite = mx.isfinite(step.attend(0, arrays["queries"], 1.0)).all(axis=(1, 2))
    assert finite.tolist() == [True, False, True]


def operations(*arrays):
    mx.export_to_dot(graph := io.StringIO(), *arrays)
    return graph.getvalue().count("shape=rectangle")


def layer_cost(strategy, lengths, tokens):
    """The operations and the lines of Python that a pass's second layer takes."""
    kernels = PortableKernels(GroupSpec(8, 2, 32, 32, "bfloat16", 4), lambda _: METHODS[strategy])
    step = kernels.begin([Span(s.start, tokens, s.slots) for s in decodes(kernels, lengths)])
    x, lines = mx.ones((tokens * len(lengths), 2, 32), mx.bfloat16), []

    def layer(index):
        step.append(index, x, x)
        return step.attend(index, x, 1.0)

    def trace(frame, event, argument):
        lines.append(event)
        return trace

    mx.eval(layer(0))
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        output = layer(1)
    finally:
        sys.settrace(before)
    return operations(output), lines.count("line")


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("tokens", [1, 4, 30])
def test_a_layer_costs_the_host_little_more_for_sixteen_agents(strategy, tokens):
    one = layer_cost(strategy, [640], tokens)
    sixteen = layer_cost(strategy, [64 * n for n in range(1, 17)], tokens)
    assert sixteen[0] <= 1.5 * one[0] and sixteen[1] <= 1.5 * one[1]
    assert sixteen == layer_cost(strategy, [640, 128], tokens)


def test_sealing_and_restoring_take_few_operations_for_any_number_of_pages(monkeypatch):
    kernels = PortableKernels(GroupSpec(36, 1, 16, 64, "bfloat16", 4))
    kernels.exact.resize(9)
    kernels.packed.resize(9)
    counts, evaluate = [], mx.eval
    monkeypatch.setattr(
        mx,
        "eval",
        lambda x: counts.append(operations(*(a for _, a in tree_flatten(x)))) or evaluate(x),
    )

    def cost(action):
        counts.clear()
        action()
        return sum(counts)

    def restore(pages):
        kernels.packed.write(range(pages), np.zeros((pages, kernels.packed.row_bytes), np.uint8))

    seals = [cost(lambda n=n: kernels.seal(range(n), range(n))) for n in (2, 9)]
    restores = [cost(lambda n=n: restore(n)) for n in (2, 9)]
    assert seals[0] == seals[1] < 36 * 25
    assert restores[0] == restores[1] < 36 * 4


def test_a_growth_that_fails_keeps_the_rows_and_no_more_memory(monkeypatch):
    storage = PortableKernels(GroupSpec(8, 1, 16, 16, "bfloat16", 4)).packed
    rows = np.random.default_rng(0).integers(0, 120, (3, storage.row_bytes), np.uint8)
    storage.resize(3)
    storage.write(range(3), rows)
    zeros, granted = mx.zeros, iter(range(7))

    def scarce(shape, dtype):
        if shape[0] > 6 and next(granted, None) is None:
            raise RuntimeError("out of memory")
        return zeros(shape, dtype)

    monkeypatch.setattr(mx, "zeros", scarce)
    with pytest.raises(RuntimeError, match="out of memory"):
        storage.resize(50)
    np.testing.assert_array_equal(storage.read(range(3)), rows)
    assert sum(array.nbytes for n in range(0, 8, 2) for array in storage.layer(n)) == rows.nbytes
