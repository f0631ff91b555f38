"""What the engines of one process share: the weights, and one allowance for their caches."""

import gc
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from kvmem import Engine
from kvmem_core.backends.interface import Span
from kvmem_core.backends.memory import allowance, cgroup, usable, wiring
from kvmem_core.backends.memory.allowance import Share
from kvmem_core.backends.memory.usable import UsableMemory
from kvmem_core.cache.sequence import peak_bytes
from kvmem_core.cache.spec import CacheSpec, Field, GroupSpec
from kvmem_core.config import Config
from kvmem_core.model.model import Model
from kvmem_core.model.network import SequenceInput
from tests.helpers import KERNELS, follow_up, inside, record_batches
from tests.tiny import ask, conversation, distributions, text

GIB = 1 << 30


class Weights:
    def __init__(self, gib):
        self.nbytes = int(gib * GIB)


@pytest.fixture
def alone(monkeypatch):
    """No other test's engine counts, and the machine has 20 GiB to plan on."""
    monkeypatch.setattr(allowance, "_shares", ())
    monkeypatch.setattr(usable, "usable_memory", lambda *_: UsableMemory(20 * GIB, 20 * GIB))


def weights_of(engine):
    return inside(engine, lambda core: core.model.weights)


def test_default_budgets_divide_what_the_weights_and_fixed_budgets_leave(alone):
    memory, small, large = UsableMemory(20 * GIB, 20 * GIB), Weights(2), Weights(6)
    first, woken = Share(memory, small, None), []
    first.on_change = lambda: woken.append(first.budget)
    assert first.budget == 18 * GIB
    twin = Share(UsableMemory(1, 1), small, None)  # measured with the first in memory, so ignored
    fixed = Share(memory, large, 4 * GIB)
    assert (twin.budget, fixed.budget) == (4 * GIB, 4 * GIB)
    first.held = lambda: 7 * GIB
    assert (twin.budget, twin.entitled) == (GIB, 4 * GIB)
    fixed.close()
    twin.close()
    assert woken == [9 * GIB, 4 * GIB, 9 * GIB, 18 * GIB]


@pytest.mark.parametrize("free, budget", [(26, 16), (8, 8), (-1, 4)])
def test_the_default_budget_heeds_free_memory_down_to_a_quarter(alone, free, budget):
    share = Share(UsableMemory(20 * GIB, 24 * GIB, lambda: free * GIB), Weights(4), None)
    assert share.budget == budget * GIB
    assert share.budget_for(lambda: 18 * GIB) == 18 * GIB  # which only idle agents heed
    assert share.budget_for(lambda: 99 * GIB) == share.entitled == 20 * GIB


def test_free_memory_is_read_again_and_small_changes_are_ignored(alone, monkeypatch):
    monkeypatch.setattr(allowance, "_REREAD_SECONDS", 0)
    readings = iter([5, 4.9, 12, 0])
    share = Share(UsableMemory(20 * GIB, 20 * GIB, lambda: next(readings) * GIB), Weights(4), None)
    assert [share.budget // GIB for _ in range(3)] == [5, 5, 12]
    share.held = lambda: 9 * GIB  # what the caches hold is not lost to them
    assert share.budget == 9 * GIB


def attention(layers, heads, width, window=None):
    return GroupSpec(layers, heads, width, width, "bfloat16", 4, window)


DELTA_STATE = (Field("state", (48, 48, 128, 128), "float32"),)
# The working set, available memory and weights in GiB, and what the model caches.
MACS = {
    "Qwen3-4B in 8 GB": (5.3, 3, 2.1, [attention(36, 8, 128)], ()),
    "Qwen3-14B in 16 GB": (10.7, 6, 7.8, [attention(40, 8, 128)], ()),
    "Gemma 3 12B in 16 GB": (10.7, 6, 6.7, [attention(8, 8, 256), attention(40, 8, 256, 1024)], ()),
    "gpt-oss in 24 GB": (16, 10, 11.3, [attention(12, 8, 64), attention(12, 8, 64, 128)], ()),
    "Gemma 27B, 24 GB": (17.8, 12, 15, [attention(10, 16, 128), attention(52, 16, 128, 1024)], ()),
    "Qwen3.5-27B in 24 GB": (17.8, 12, 14.1, [attention(16, 4, 256)], DELTA_STATE),
    "Qwen3-32B in 24 GB": (17.8, 12, 17.2, [attention(64, 8, 128)], ()),
}


@pytest.mark.parametrize("mac", MACS)
def test_a_mac_holds_a_useful_prompt_in_useful_chunks(monkeypatch, caplog, mac):
    working_set, available, weights, groups, state = MACS[mac]
    host = SimpleNamespace(total=1.5 * working_set * GIB, available=(available - weights) * GIB)
    info = {"max_recommended_working_set_size": working_set * GIB}
    monkeypatch.setattr(allowance, "_shares", ())
    monkeypatch.setattr(usable, "device", SimpleNamespace(kind=lambda: "metal"))
    monkeypatch.setattr(usable, "mx", SimpleNamespace(device_info=lambda: info))
    monkeypatch.setattr(usable, "psutil", SimpleNamespace(virtual_memory=lambda: host))
    share, spec = Share(usable.usable_memory(), Weights(weights), None), CacheSpec(groups, state)
    chunk = share.fit(spec, 131072, 2048)
    assert chunk >= 512 and share.budget >= peak_bytes(spec, 16384, chunk)
    assert ("does not fit" in caplog.text) == (weights > 0.9 * working_set)


def test_a_prompt_above_the_budget_runs_and_then_gives_its_memory_back(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(allowance, "_shares", ())
    monkeypatch.setattr(allowance, "_MIN_BUDGET", 0)
    monkeypatch.setattr(allowance, "USEFUL_CONTEXT", 64)
    monkeypatch.setattr(usable, "usable_memory", lambda *_: UsableMemory(0, GIB, lambda: 0))
    with Engine(tiny(), cache_dir=tmp_path, kv_bits=16) as engine:
        budget = engine.stats().memory_budget
        reply = ask(engine, conversation(text(400), "go"), max_tokens=150, agent="a")
        assert reply.usage.completion_tokens == 150
        assert inside(engine, lambda core: core.pages.spec.bytes_at(400)) > 2 * budget
        engine.flush()
        inside(engine, lambda core: core.step())
        assert engine.stats().memory_bytes <= budget


@pytest.mark.parametrize(
    "membership, files, expected",
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "700", "memory.max": "900"}, 700),
        ("4:memory:/job\n3:cpu,cpuacct:/x", {"memory/job/memory.limit_in_bytes": "500"}, 500),
        ("4:memory:/job\n3:cpu:/x", {"memory/x/memory.limit_in_bytes": "5"}, float("inf")),
    ],
)
def test_the_tightest_memory_limit_of_our_cgroups_counts(tmp_path, membership, files, expected):
    for name, content in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert cgroup.memory_limit(tmp_path, tmp_path / "membership") == expected


def test_an_integrated_gpu_plans_on_the_hosts_memory(monkeypatch):
    host = SimpleNamespace(total=120 * GIB, available=100 * GIB)
    monkeypatch.setattr(usable, "device", SimpleNamespace(kind=lambda: "cuda"))
    monkeypatch.setattr(usable, "mx", SimpleNamespace(device_info=lambda: {"free_memory": 2 * GIB}))
    monkeypatch.setattr(usable, "psutil", SimpleNamespace(virtual_memory=lambda: host))
    monkeypatch.setattr(cgroup, "memory_limit", lambda: float("inf"))
    memory = usable.usable_memory(integrated=True)
    assert (memory.planned, memory.available()) == (102 * GIB, 88 * GIB)
    assert usable.usable_memory().planned < 2 * GIB


@pytest.mark.parametrize("own_cache_limit", [8 * GIB, 1000])
def test_mlx_stays_within_the_free_memory_of_a_small_card(monkeypatch, own_cache_limit):
    def setter(limits):
        return lambda limit: limits.append(limit) or limits[-2]

    cache, memory = [own_cache_limit], [7.6 * GIB]
    card = SimpleNamespace(
        device_info=lambda: {"free_memory": 6.8 * GIB},
        get_active_memory=lambda: 0,
        set_cache_limit=setter(cache),
        set_memory_limit=setter(memory),
    )
    monkeypatch.setattr(usable, "device", SimpleNamespace(kind=lambda: "cuda"))
    monkeypatch.setattr(usable, "mx", card)
    usable.limit_mlx.__wrapped__()
    assert usable.usable_memory().limit + cache[-1] < memory[-1] < 6.8 * GIB
    assert cache[-1] <= own_cache_limit


def test_a_mac_prefills_in_long_chunks_unless_an_agent_is_decoding(alone, tiny, monkeypatch):
    mac = SimpleNamespace(kind=lambda: "metal")
    monkeypatch.setattr("kvmem_core.backends.portable.backend.device", mac)
    options = {"kernels": "portable", "kv_bits": 16, "wire_weights": False, "speculate": False}
    with Engine(tiny(num_hidden_layers=1), disk_budget=0, **options) as engine:
        batches = record_batches(engine)
        ask(engine, conversation(text(600), "go"), max_tokens=1)
        assert max(count for batch in batches for _, count in batch) > 512
        reply = engine.stream(conversation("", "hi"), max_tokens=8000, logit_bias={65: 100})
        next(reply)
        batches.clear()
        ask(engine, conversation(text(600, 1), "go"), max_tokens=1)
        reply.close()
        assert 448 <= max(count for batch in batches for _, count in batch) <= 512


def test_turns_after_a_pause_do_not_resize_the_portable_pools(tiny):
    capacities, messages = [], conversation(text(400), "go")
    with Engine(tiny(), disk_budget=0, kernels="portable") as engine:
        for turn in range(5):
            reply = ask(engine, messages, agent="a")
            messages = follow_up(messages, reply, text(100, turn))
            inside(engine, lambda core: core.pages.relax())
            capacities.append(inside(engine, lambda core: [p.capacity for p in core.pages.pools]))
    assert capacities[1:] == capacities[1:2] * 4


def test_two_engines_plan_on_one_allowance(alone, tiny):
    with Engine(tiny(), disk_budget=0) as first:
        whole = first.stats().memory_budget
        assert whole == 20 * GIB - weights_of(first).nbytes
        with Engine(tiny(), disk_budget=0) as second:
            assert first.stats().memory_budget == second.stats().memory_budget == whole // 2
        assert first.stats().memory_budget == whole


@pytest.mark.parametrize("kernels", KERNELS)
def test_engines_share_weights_and_answer_at_once_as_they_do_alone(tiny, kernels):
    folder, options = tiny(seed=7), {"disk_budget": 0, "kernels": kernels}
    prompts = [conversation(text(20 + 50 * n, n), "go") for n in range(2)]

    def say(engine, messages):
        return [distributions(ask(engine, messages, namespace=name)) for name in "abc"]

    with Engine(folder, **options) as first:
        second = Engine(folder, kv_bits=8, **options)
        assert weights_of(first) is weights_of(second)
        with ThreadPoolExecutor(2) as threads:
            at_once = list(threads.map(say, [first, second], prompts))
        expected = distributions(ask(first, prompts[0]))
    np.testing.assert_array_equal(at_once[0], [expected] * 3)
    with second:  # it outlives the thread that loaded its weights
        np.testing.assert_array_equal(at_once[1], [distributions(ask(second, prompts[1]))] * 3)


def test_weights_that_changed_on_disk_are_loaded_again(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    with Engine(folder, disk_budget=0) as old:
        shutil.copyfile(Path(tiny(seed=1), "model.safetensors"), folder / "model.safetensors")
        with Engine(folder, disk_budget=0) as new:
            messages = conversation("", "hi")
            assert (distributions(ask(old, messages)) != distributions(ask(new, messages))).any()


@pytest.fixture
def limits(monkeypatch):
    """The wired limits that MLX is given, on a device that recommends 10 GiB."""
    given = [0]
    fake = SimpleNamespace(
        clear_cache=mx.clear_cache,
        device_info=lambda: {"max_recommended_working_set_size": 10 * GIB},
        set_wired_limit=lambda limit: given.append(limit) or given[-2],
    )
    monkeypatch.setattr(wiring, "mx", fake)
    monkeypatch.setattr(wiring, "_wired", {})
    return given


def test_only_live_weights_are_wired_and_within_the_working_set(limits):
    small, large = Weights(4), Weights(8)
    wiring.wire(small)
    wiring.wire(small)
    assert limits[-1] == pytest.approx(4 * GIB, rel=0.02)
    wiring.wire(large)
    assert limits[-1] == 10 * GIB
    del small, large
    assert limits[-1] == 0


@pytest.mark.parametrize("wired", [True, False])
def test_the_option_decides_whether_a_mac_wires(tiny, limits, monkeypatch, wired):
    mac = SimpleNamespace(kind=lambda: "metal")
    monkeypatch.setattr("kvmem_core.backends.portable.backend.device", mac)
    with Engine(
        tiny(seed=7), disk_budget=0, kv_bits=16, kernels="portable", wire_weights=wired
    ) as engine:
        size = weights_of(engine).nbytes
        assert limits[-1] == pytest.approx(size * wired, rel=0.02)
    gc.collect()
    assert limits[-1] == 0


def test_a_decode_beside_a_chunk_does_not_copy_a_hybrids_pool(tiny):
    model = Model(tiny("lfm2"), Config.parse({"kernels": "portable"}), lambda _, compute: compute())
    network = model.network(16)
    (kernels,) = network.kernels
    kernels.exact.resize(1000)

    def part(slot, start, count):
        span = Span(start, count, np.array([~slot], np.int32))
        return SequenceInput(np.ones(count, np.int32), start, [span], slot, 1)

    for parts in ([part(0, 0, 5)], [part(0, 5, 1), part(1, 0, 9)]):
        mx.synchronize()
        mx.reset_peak_memory()
        before, output = mx.get_active_memory(), network.forward(parts)
        mx.eval(output.logits, output.pending)
        output.keep()
    assert mx.get_peak_memory() - before < 100 * kernels.exact.row_bytes
    model.close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forks_in_the_middle_of_a_reply_leave_it_as_it_was(tiny):
    messages, options = conversation(text(300), "go"), {"max_tokens": 60}
    with Engine(tiny(), disk_budget=0, prefill_chunk=64) as engine:
        with ThreadPoolExecutor(1) as thread:
            reply, forks = thread.submit(ask, engine, messages, **options), 0
            while not reply.done():
                if not (child := os.fork()):
                    os._exit(0)
                forks += os.waitpid(child, 0)[1] == 0
                time.sleep(0.01)
        expected = ask(engine, messages, namespace="calm", **options)
    assert forks
    np.testing.assert_array_equal(distributions(reply.result()), distributions(expected))
