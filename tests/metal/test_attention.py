"""The Metal text against the references, wherever the `metal` fixture can run it."""

import functools
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from kvmem_core.backends.check import AttentionCheck
from kvmem_core.backends.interface import Span
from kvmem_core.backends.metal import attention
from kvmem_core.backends.portable.group import PortableKernels
from kvmem_core.cache.spec import PAGE, GroupSpec
from tests.kernels.cases import CASES, LLAMA, PASSES, assert_matches_portable, run
from tests.metal.checker import KernelError

ON_A_GPU = mx.default_device().type == mx.gpu
COVERED = [name for name, (spec, _) in CASES.items() if attention.supports(spec)]
SMALL = GroupSpec(1, 1, 64, 64, "bfloat16", 4)
RAGGED = [(0, 1), (63, 1), (124, 8), (330, 2)]
# The CUDA kernels' passes, then drafts. On a CPU the long chunks, which are not this kernel's
# work, only fill the pages.
DRAFTS = {"passes": [*PASSES, (8, 3, 1, 5)], "longest": np.inf if ON_A_GPU else 8}


def fused(spec, most_rows=8):
    def choose(form):
        rows = attention.tile_rows(spec, form.heads, most_rows)
        return functools.partial(attention.FusedAttention, rows=rows)

    return PortableKernels(spec, choose)


def test_it_covers_what_the_cuda_kernel_covers():
    assert set(CASES) - set(COVERED) == {"latent", "float32"}


@pytest.mark.slow
@pytest.mark.parametrize("case", COVERED)
def test_ragged_passes_match_the_portable_kernels(metal, case):
    spec, group = CASES[case]
    assert_matches_portable(fused(spec), group, **DRAFTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec, heads, dtype",
    [
        (SMALL, 2, mx.bfloat16),
        (GroupSpec(6, 2, 80, 144, "float16", 8, window=100), 10, mx.float32),
        (GroupSpec(1, 1, 32, 16, "float16", 16, window=70), 1, mx.float16),
    ],
)
def test_no_access_is_out_of_bounds_or_races(sanitized, spec, heads, dtype):
    AttentionCheck(fused(spec, most_rows=4), RAGGED).check_attention(heads, dtype, sinks=True)


def test_decodes_share_a_pass_with_chunks(metal):
    assert_matches_portable(fused(SMALL), 2, passes=[(70, 1, 20, 2), (1, 66, 3, 9)])


def test_a_long_context_is_split_into_runs_of_several_pages(metal, monkeypatch):
    monkeypatch.setattr(attention, "_BUSY_SIMDGROUPS", 8)
    AttentionCheck(fused(SMALL), [(2900, 1), (70, 1)]).check_attention(2)


def test_results_do_not_depend_on_slots(metal):
    options = {"passes": [(200, 70), (1, 2)], "longest": 8}
    first, second = (run(fused(SMALL), 2, seed=seed, **options) for seed in (1, 2))
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.slow
@pytest.mark.skipif(ON_A_GPU, reason="only the emulator sees these")
@pytest.mark.parametrize(
    "old, new, found",
    [
        ("    simdgroup_barrier(mem_flags::mem_threadgroup);\n", "", "race|unwritten"),
        ("mine = simd * WIDEST * ROWS", "mine = 0", "race"),
        ("tops[SIMDS * ROWS]", "tops[SIMDS * ROWS - 1]", "out of bounds|AddressSanitizer"),
    ],
    ids=["a missing barrier", "shared scratch", "a short array"],
)
def test_the_emulator_finds_faults_planted_in_our_kernel(sanitized, plant, old, new, found):
    plant(old, new)
    with pytest.raises(KernelError, match=found):
        AttentionCheck(fused(SMALL), RAGGED).check_attention(2)


@pytest.mark.slow
@pytest.mark.skipif(not mx.cuda.is_available(), reason="takes 25 GiB of an NVIDIA GPU")
def test_offsets_do_not_overflow_in_pools_above_4_gib(metal):
    """The same pages give the same bits from the bottom of the pools and from their top."""
    kernels = fused(replace(LLAMA, layers=1))
    AttentionCheck(kernels, [(4 * PAGE + 9, 1)]).check_attention(32)
    step = kernels.begin([Span(0, 2 * PAGE, ~np.arange(2, dtype=np.int32))])
    step.append(0, *mx.random.normal((2, 2 * PAGE, 8, 128)))
    kernels.seal([1], [0])
    queries, outputs = mx.random.normal((1, 32, 128)).astype(mx.bfloat16), []
    exact, packed = 34_000, 140_000  # 4.2 and 4.3 GiB in each array of keys
    kernels.exact.resize(exact + 2)
    kernels.packed.resize(packed + 1)
    kernels.exact.copy([0, 1], [exact, exact + 1])
    kernels.packed.copy([0], [packed])
    for slots in ([~0, 0, ~1], [~exact, packed, ~(exact + 1)]):
        step = kernels.begin([Span(2 * PAGE + 30, 1, np.array(slots, np.int32))])
        outputs.append(np.array(step.attend(0, queries, 0.1).astype(mx.float32)))
    assert np.abs(outputs[0]).min(-1).max() > 0
    np.testing.assert_array_equal(*outputs)
