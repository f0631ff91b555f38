"""The CUDA kernels against the portable ones, which compute in float32."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from kvmem_core.backends.cuda import driver
from kvmem_core.backends.cuda.group import CudaKernels
from kvmem_core.backends.interface import Span
from kvmem_core.backends.portable.group import PortableKernels
from kvmem_core.cache.spec import PAGE, GroupSpec
from tests.kernels.cases import CASES, LLAMA, assert_matches_portable, random, run

pytestmark = pytest.mark.skipif(not mx.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.mark.parametrize("case", CASES)
def test_ragged_passes_match_the_portable_kernels(case):
    spec, group = CASES[case]
    assert_matches_portable(CudaKernels(spec), group)


def test_float32_queries_read_16_bit_pages():
    spec, group = CASES["odd"]
    assert_matches_portable(CudaKernels(spec), group, dtype=mx.float32)


@pytest.mark.parametrize("mma", [False, True])
def test_the_paths_of_older_gpus_match(mma):
    device = driver.current_device()
    device = replace(device, mma=mma and device.mma, wgmma=False)
    assert_matches_portable(CudaKernels(LLAMA, device), 4, passes=[(700, 1), (1, 70)])


@pytest.mark.parametrize("case", ["llama", "8 bits", "16 bits", "window", "wide", "unequal"])
def test_the_flash_kernel_matches_within_the_shared_memory_of_an_rtx_card(case):
    spec, group = CASES[case]
    device = replace(driver.current_device(), wgmma=False, processors=8, shared_bytes=100 << 10)
    kernels = CudaKernels(spec, device)
    assert_matches_portable(kernels, group)
    assert kernels.attention(spec.kv_heads * group).prefill.kernel.shared <= 99 << 10


def test_a_context_split_many_ways_matches():
    passes = [(2500, 1), (2500, 1), (1, 1), (2, 1), (32, 1)]
    assert_matches_portable(CudaKernels(LLAMA), 4, passes=passes)


def test_results_depend_on_neither_slots_nor_thread():
    first = run(CudaKernels(LLAMA), 4, seed=1)
    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(lambda: run(CudaKernels(LLAMA), 4, seed=2)).result()
        thread.submit(mx.clear_streams)
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("case", ["llama", "unequal", "odd", "latent"])
def test_pages_hold_the_portable_kernels_bytes(case):
    spec, rows = CASES[case][0], []
    for kernels in (CudaKernels(spec), PortableKernels(spec)):
        rng = np.random.default_rng(0)
        kernels.exact.resize(2)
        kernels.packed.resize(3)
        step = kernels.begin([Span(0, 2 * PAGE, ~np.array([1, 0], np.int32))])
        for layer in range(spec.layers):
            keys = random(rng, spec, 2 * PAGE, spec.kv_heads, spec.key_dim, shift=20)
            values = random(rng, spec, 2 * PAGE, spec.kv_heads, spec.value_dim)
            keys[..., 3], values[5] = 1.5, -2  # groups with no range
            step.append(layer, keys, None if spec.latent else values)
        kernels.seal([0, 1], [2, 0])
        rows.append([kernels.exact.read([0, 1]), kernels.packed.read([0, 2])])
    for ours, theirs in zip(*rows, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("spec", [replace(LLAMA, layers=32), GroupSpec(3, 1, 5, 7, "float16", 4)])
def test_rows_survive_a_copy_and_resizes(spec):
    storage = CudaKernels(spec).packed
    rows = np.random.default_rng(0).integers(0, 256, (24, storage.row_bytes), np.uint8)
    storage.resize(48)
    storage.write(range(47, 23, -1), rows)
    storage.resize(60)
    storage.copy(range(47, 23, -1), range(24))
    storage.resize(24)
    np.testing.assert_array_equal(storage.read(range(24)), rows)
    with pytest.raises(IndexError):
        storage.read([24])


def test_a_resize_holds_one_pool_and_an_eighth():
    storage = CudaKernels(replace(LLAMA, layers=32)).packed
    storage.resize(100)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    storage.resize(101)
    assert mx.get_peak_memory() - before < 20 * storage.row_bytes
