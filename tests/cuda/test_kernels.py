"""The CUDA kernels for recurrent layers and for sampling, and attention in the emulator."""

import dataclasses
import functools
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from kvmem_core.backends.cuda import group, paged, pinned, stream
from kvmem_core.backends.cuda.group import CudaKernels
from kvmem_core.backends.cuda.replay.sampler import Logits
from kvmem_core.backends.cuda.replay.sampler import Sampler as DeviceSampler
from kvmem_core.backends.cuda.states import CudaStates
from kvmem_core.backends.cuda.storage import locate
from kvmem_core.cache.spec import GroupSpec
from kvmem_core.model.sampling import Draw, Row, Sampler
from kvmem_core.options import Options
from tests.kernels import cases
from tests.kernels.cases import assert_matches_portable, run
from tests.kernels.recurrent_cases import assert_matches_numpy

MANNERS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 2, "top_k": 7},
    {"temperature": 1.5, "top_p": 0.6},
    {"temperature": 3, "top_k": 20, "top_p": 0.8},
    {"temperature": 2, "min_p": 0.3},
    {"temperature": 1, "top_k": 10**6, "top_p": 0.01},
    {"temperature": 0.5, "repetition_penalty": 1.5, "frequency_penalty": 1, "logit_bias": {3: 7}},
    {"temperature": 0, "presence_penalty": 2},
]


@pytest.mark.parametrize("dtype, limit", [("float32", 1e-5), ("bfloat16", 0.01)])
@pytest.mark.parametrize("delta", [True, False], ids=["gated delta", "mamba-2"])
def test_recurrent_layers(device, delta, dtype, limit):
    assert_matches_numpy(functools.partial(CudaStates, device), delta, dtype, limit)


@pytest.mark.parametrize("keys, latent", [(64, False), (96, True)], ids=["in place", "gathered"])
def test_attention(keys, latent):
    kernels = CudaKernels(GroupSpec(1, 1, keys, 64, "float16", 4, latent=latent))
    assert_matches_portable(kernels, 2, passes=[(130, 3), (1, 1), (5, 1)])


def test_tiles_may_end_inside_a_token():
    kernels = CudaKernels(GroupSpec(1, 1, 64, 64, "float16", 4))
    assert_matches_portable(kernels, 3, passes=[(380, 3), (7, 1), (2, 6)], longest=8)


@pytest.mark.parametrize("bits", [4, 8])
def test_more_splits_than_one_batch_of_loads_are_merged(device, monkeypatch, bits):
    monkeypatch.setattr(cases, "SLOTS", 110)
    wide = dataclasses.replace(device, processors=132)
    kernels = CudaKernels(GroupSpec(1, 1, 64, 64, "bfloat16", bits), wide)
    assert_matches_portable(kernels, 1, passes=[(6600,), (2,)], longest=2)


@pytest.mark.parametrize("keys, window", [(64, None), (192, 100)])
def test_long_chunks_take_the_flash_kernel_of_ampere(device, monkeypatch, keys, window):
    monkeypatch.setattr(paged.PagedAttention, "plan", None)
    small = dataclasses.replace(device, wgmma=False, processors=1)
    kernels = CudaKernels(GroupSpec(1, 1, keys, 64, "float16", 4, window), small)
    assert_matches_portable(kernels, 3, passes=[(140,), (70,)], longest=70)


@pytest.mark.parametrize("window", [None, 70])
def test_a_gpu_before_ampere_builds_its_scores_in_pieces(device, monkeypatch, window):
    def counted(queries, keys, *args, **options):
        scores.append(4 * queries.size // queries.shape[-1] * keys.shape[2])
        return attention(queries, keys, *args, **options)

    scores, attention = [], mx.fast.scaled_dot_product_attention
    spec = GroupSpec(1, 1, 64, 64, "float16", 4, window)
    kernels = CudaKernels(spec, dataclasses.replace(device, mma=False, wgmma=False))
    monkeypatch.setattr(group, "_SCORE_BYTES", 40_000)
    assert_matches_portable(kernels, 2, passes=[(150, 3), (90, 1)])
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", counted)
    run(kernels, 2, passes=[(150, 3), (90, 1)])
    assert 20_000 < max(scores) <= 40_000


def test_pinned_memory_is_lent_until_its_last_view_goes():
    arena = pinned.Arena(3)
    view, other = arena.rows(2, 1 << 20)[1:, 5:], arena.rows(3, 7)
    assert arena.holds(view) and arena.holds(other) and not np.shares_memory(view, other)
    assert not arena.holds(arena.rows(1, 1))
    del view
    assert arena.holds(arena.rows(2, 1 << 20)) and not arena.holds(arena.rows(3, 1 << 20))


@pytest.mark.parametrize("units", [0, 1], ids=["ordinary", "pinned"])
def test_pages_travel_through_either_kind_of_host_memory(monkeypatch, units):
    arena = pinned.Arena(2)
    monkeypatch.setattr(pinned, "arena", lambda: arena)
    taken = arena.rows(2 - 2 * units, 1 << 20)
    storage = CudaKernels(GroupSpec(3, 1, 64, 64, "float16", 4)).packed
    rows = arena.rows(3, storage.row_bytes)
    rows[:] = np.random.default_rng(0).integers(0, 256, rows.shape, np.uint8)
    storage.resize(5)
    storage.write([4, 0, 2], rows)
    back = storage.read([2, 4, 0])
    np.testing.assert_array_equal(back, rows[[2, 0, 1]])
    assert arena.holds(rows) == arena.holds(back) == (not taken.size)


def on_device(device, logits):
    tokens = mx.zeros(1024, mx.int32)
    at, tokens_at = locate(device, [logits, tokens])
    program = SimpleNamespace(
        logits=at, tokens=tokens_at, dtype=logits.dtype, kept=(logits, tokens)
    )
    program.vocabulary = logits.shape[1]
    return Logits(DeviceSampler(device, stream.Stream(device), program), range(len(logits)))


@pytest.mark.parametrize("vocabulary, dtype", [(9001, mx.float32), (3000, mx.bfloat16)])
def test_the_sampler_draws_what_mlx_does(device, vocabulary, dtype):
    rng = np.random.default_rng(0)
    options = [Options.parse({"seed": n, **manner}) for n, manner in enumerate(MANNERS)]
    ours, theirs = ([Sampler(o, range(0, 900, 3)) for o in options] for _ in range(2))
    values, drawn = 2 * rng.standard_normal((len(MANNERS), vocabulary), np.float32), set()
    for step in range(8):
        logits = mx.array(values + rng.standard_normal(values.shape, np.float32) / 4).astype(dtype)
        mask = rng.random(vocabulary) < 0.3 if step % 2 else None
        tokens = []
        for samplers, source in [(theirs, logits + 0), (ours, on_device(device, logits))]:
            draw = Draw(source, [Row(n, s, mask) for n, s in enumerate(samplers)]).wait()
            tokens.append([draw.take(n)[:2] for n in range(len(samplers))])
        assert tokens[0] == tokens[1]
        drawn |= set(tokens[0])
    assert len(drawn) > 40


def test_the_sampler_reports_logits_that_are_not_finite(device):
    logits = np.zeros((4, 3000), np.float32)
    logits[0, 5], logits[1, 2999], logits[2, 7], logits[2, 9] = np.nan, np.inf, -np.inf, 50
    rows = [Row(n, Sampler(Options.parse({"temperature": 1, "top_p": 0.9}))) for n in range(3)]
    draw = Draw(on_device(device, mx.array(logits).astype(mx.bfloat16)), rows).wait()
    samples = [draw.take(n) for n in range(3)]
    assert [sample.finite for sample in samples] == [False, False, True]
    assert samples[2].token == 9
