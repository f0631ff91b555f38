"""What an engine leaves behind, and what can be asked of it while it is busy."""

import gc
import os
import sys
import threading
import time

import pytest

from kvmem import CapacityError, ContextLengthError, Engine
from tests.tiny import ask, conversation, text

MESSAGES = conversation(text(100), "hi")


@pytest.mark.parametrize("holder", [None, "agents", "submit"])
def test_an_engine_closes_once_nothing_holds_it(tiny, tmp_path, holder):
    gc.disable()
    try:
        engine = Engine(tiny(), cache_dir=tmp_path)
        worker = engine._worker
        ask(engine, MESSAGES, agent="a")
        agents = engine.agents if holder == "agents" else None
        handle = engine.submit(MESSAGES, agent="a", max_tokens=9) if holder == "submit" else None
        del engine
        assert not agents or agents.get("a").tokens > 100
        assert not handle or handle.result().usage.completion_tokens == 9
        del agents, handle
        assert worker.closed
    finally:
        gc.enable()
    worker._thread.join(60)
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        assert ask(engine, MESSAGES, agent="a").cache.source == "disk"


@pytest.mark.skipif(sys.platform != "linux", reason="counts native threads in /proc")
def test_closing_leaves_no_thread(tiny, tmp_path):
    def use_an_engine():
        with Engine(tiny(), cache_dir=tmp_path, progress=True) as engine:
            ask(engine, conversation(text(600), "hi"))

    def threads():
        return set(os.listdir("/proc/self/task"))

    use_an_engine()  # the process's own pools start with the first
    before = threads()
    use_an_engine()
    give_up = time.monotonic() + 10
    while threads() - before and time.monotonic() < give_up:
        time.sleep(0.01)  # the system lists a thread for a moment after `join`
    assert not threads() - before


def test_stats_do_not_wait_for_a_step(tiny, tmp_path):
    in_step, go_on = threading.Event(), threading.Event()

    def long_step(plan, started):
        in_step.set()
        assert go_on.wait(60)

    with Engine(tiny(), cache_dir=tmp_path) as engine:
        engine._worker.open_core().observers.append(long_step)
        first = engine.submit(MESSAGES, max_tokens=1)
        assert in_step.wait(60)
        second = engine.submit(MESSAGES, max_tokens=1)
        busy = engine.stats()
        go_on.set()
        assert (busy.running, busy.waiting) == (1, 1) and busy.memory_bytes > 0
        assert first.result().text is not None and second.result().text is not None
        assert (engine.stats().running, engine.stats().waiting) == (0, 0)


def test_the_capacity_is_what_fits_the_context_and_the_budget(tiny):
    with Engine(tiny(), disk_budget=0, context_length=500) as engine:
        assert engine.capacity == 500
    with Engine(tiny(), disk_budget=0, kv_bits=16, memory_budget="1MiB") as engine:
        capacity = engine.capacity
        overhead = engine.count_tokens(conversation("", "a")) - 1
        assert capacity < engine.context_length
        reply = engine.chat(conversation("", "a" * (capacity - overhead - 1)))
        assert reply.usage.prompt_tokens + reply.usage.completion_tokens == capacity
        with pytest.raises(ContextLengthError, match=f"prompt is too long.* {capacity} fit") as too:
            engine.chat(conversation("", "a" * (capacity - overhead)))
        assert isinstance(too.value, CapacityError)
