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
from kvmem_core.backends import device
from kvmem_core.backends.device import UsableMemory
from kvmem_core.backends.interface import Span
from kvmem_core.backends.memory import allowance, wiring
from kvmem_core.backends.memory.allowance import Share
from kvmem_core.config import Config
from kvmem_core.model.model import Model
from kvmem_core.model.network import Part
from tests.helpers import KERNELS, inside
from tests.tiny import ask, conversation, distributions, text

GIB = 1 << 30


class Weights:
    def __init__(self, gib):
        self.nbytes = gib * GIB


@pytest.fixture
def alone(monkeypatch):
    """No other test's engine counts, and the machine has 20 GiB to plan on."""
    monkeypatch.setattr(allowance, "_shares", ())
    monkeypatch.setattr(device, "usable_memory", lambda: UsableMemory(20 * GIB, 20 * GIB))


def weights_of(engine):
    return inside(engine, lambda core: core.model.weights)


def test_default_budgets_divide_what_the_weights_and_fixed_budgets_leave(alone):
    memory, small, large = UsableMemory(20 * GIB, 30 * GIB), Weights(2), Weights(6)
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


@pytest.mark.parametrize("free, budget", [(30, 16), (12, 8), (3, 4)])
def test_the_default_budget_heeds_free_memory_down_to_a_quarter(alone, free, budget):
    assert Share(UsableMemory(20 * GIB, free * GIB), Weights(4), None).budget == budget * GIB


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
        return Part(np.ones(count, np.int32), start, [span], slot, 1)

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
