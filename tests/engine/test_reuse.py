"""What is reused from which tier, and the reason that a reply gives."""

import functools
import logging

import pytest

from kvmem import CapacityError, Engine
from tests.helpers import (
    BOUNDS,
    ROUNDING,
    check,
    folder_bytes,
    follow_up,
    inside,
    record_batches,
    together,
)
from tests.tiny import ask, conversation, text

LONG = conversation(text(500), "hello")
PAGE_BYTES = 64 * 2 * 2 * 2 * 64 * 4  # the tiny llama's, unquantized


def test_each_kind_of_match_is_explained(tiny, tmp_path, caplog):
    caplog.set_level(logging.INFO, "kvmem")
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        first = ask(engine, LONG, agent="a")
        again = ask(engine, LONG, agent="a")
        longer = ask(engine, follow_up(LONG, again, "more"), agent="a")
        edited = ask(engine, conversation(text(300) + "!" + text(199), "hello"), agent="a")
        tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
        ask(engine, conversation("x", "hi"), agent="b")
        tooled = ask(engine, conversation("x", "hi"), agent="b", tools=[tool])
        assert engine.agents.get("a").reason == edited.cache.reason
    seen = [(r.cache.match, r.cache.source) for r in (first, again, longer, edited)]
    assert seen == [("miss", "none"), *((m, "memory") for m in ("exact", "extend", "diverge"))]
    assert "first turn" in first.cache.reason
    assert "messages[0] (system) differs at character 300" in edited.cache.reason
    assert edited.usage.cached_tokens == 256
    assert "tools changed" in tooled.cache.reason
    assert edited.cache.reason in caplog.text


def test_side_prompts_do_not_push_out_the_history(tiny, tmp_path):
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        messages = follow_up(LONG, ask(engine, LONG, agent="a"), "more")
        for seed in range(1, 9):
            ask(engine, conversation(text(80, seed), "route this"), agent="a")
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        assert engine.agents.get("a").branches == 9
        reply = ask(engine, messages, agent="a")
    assert (reply.cache.match, reply.cache.source) == ("extend", "disk")


def test_a_turn_longer_than_a_chunk_hits_after_a_restart(tiny, tmp_path):
    messages = conversation("short", "hi")
    with Engine(tiny(), cache_dir=tmp_path, prefill_chunk=64) as engine:
        messages = follow_up(messages, ask(engine, messages, agent="a"), text(500))
        last = ask(engine, messages, agent="a")
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        reply = ask(engine, follow_up(messages, last, "more"), agent="a")
    assert reply.usage.cached_tokens >= last.usage.prompt_tokens


@pytest.mark.parametrize("share, namespace", [(True, None), (True, "other"), (False, None)])
def test_a_prefix_is_stored_once_within_a_namespace(tiny, tmp_path, share, namespace):
    shared = share and not namespace
    with Engine(tiny(), cache_dir=tmp_path, share_prefixes=share) as engine:
        ask(engine, conversation(text(4000), "one"), agent="a")
        engine.flush()
        size, memory = folder_bytes(tmp_path / "pages"), engine.stats().memory_bytes
        reply = ask(engine, conversation(text(4000), "two"), agent="b", namespace=namespace)
        engine.flush()
        assert (reply.usage.cached_tokens > 3900) if shared else (reply.usage.cached_tokens == 0)
        assert (folder_bytes(tmp_path / "pages") < 1.1 * size) == shared
        assert (engine.stats().memory_bytes < 1.1 * memory) == shared


def test_a_4k_agent_takes_at_most_035_of_its_16_bit_size(tiny, tmp_path):
    sizes = {}
    for bits in (4, 16):
        with Engine(tiny(dtype="bfloat16"), cache_dir=tmp_path / str(bits), kv_bits=bits) as engine:
            ask(engine, conversation(text(4090), "hello"))
            memory = engine.stats().memory_bytes
        sizes[bits] = memory, folder_bytes(tmp_path / str(bits) / "pages")
    assert all(four <= 0.35 * sixteen for four, sixteen in zip(*sizes.values(), strict=True))


def test_the_least_recent_agent_moves_to_disk_and_a_pinned_one_stays(tiny, stock, tmp_path):
    prompts = {name: conversation(text(400, name), "hi") for name in "abcd"}
    options = {"kv_bits": 16, "memory_budget": 23 * PAGE_BYTES, "prefetch": False}
    with Engine(tiny(), cache_dir=tmp_path, **options) as engine:
        for name, messages in prompts.items():
            ask(engine, messages, agent=name)
            if name == "a":
                engine.agents.pin("a")
            check(engine)
        tiers = {info.id: info.tier for info in engine.agents.list()}
        assert tiers == {"a": "hot", "b": "warm", "c": "hot", "d": "hot"}
        reply = ask(engine, prompts["b"], agent="b")
        assert reply.cache.source == "disk"
        assert stock(tiny()).error(prompts["b"], reply) < ROUNDING
        ask(engine, conversation(text(1200), "hi"))  # it fits only without the pinned agent
        assert engine.agents.get("a").tier == "warm"
        with pytest.raises(CapacityError, match=r"2031 tokens need 4\.1 MiB.* is 2\.9 MiB"):
            ask(engine, conversation(text(2000), "hi"))
        check(engine)
    with Engine(tiny(), cache_dir=tmp_path, **options) as engine:
        assert {info.tier for info in engine.agents.list()} == {"cold"}


def test_with_no_disk_an_evicted_agent_is_told_so(tiny):
    with Engine(tiny(), disk_budget=0, kv_bits=16, memory_budget=12 * PAGE_BYTES) as engine:
        ask(engine, LONG, agent="a")
        ask(engine, conversation(text(500, 1), "hi"), agent="b")
        assert [info.id for info in engine.agents.list()] == ["b"]
        assert "evicted" in ask(engine, LONG, agent="a").cache.reason


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5", "gemma3_text"])
@pytest.mark.parametrize("bits, disk_budget", [(16, 0), (16, "1GiB"), (4, "600KiB")])
def test_replies_that_outgrow_memory_take_turns(
    tiny, reference, tmp_path, architecture, bits, disk_budget
):
    folder = tiny(architecture)
    budget = (12 if architecture == "llama" else 7) * PAGE_BYTES * (1 if bits == 16 else 0.36)
    options = {"kv_bits": bits, "memory_budget": budget, "disk_budget": disk_budget}
    prompts = [conversation(text(60, seed), "hi") for seed in range(4)]
    with Engine(folder, cache_dir=tmp_path, prefill_chunk=64, speculate=False, **options) as engine:
        batches = record_batches(engine)
        calls = [functools.partial(ask, engine, m, max_tokens=170) for m in prompts]
        for messages, reply in zip(prompts, together(engine, calls), strict=True):
            assert reply.usage.completion_tokens == 170 or reply.finish_reason == "stop"
            assert reference(folder, bits).error(messages, reply) < BOUNDS[bits]
        assert len(batches) > 200  # they could not all decode together
        check(engine)


def test_the_next_speaker_is_loaded_while_another_decodes(tiny, tmp_path):
    prompts = {name: conversation(text(400, name), "hi") for name in "abcde"}
    with Engine(tiny(), cache_dir=tmp_path, kv_bits=16, memory_budget=18 * PAGE_BYTES) as engine:
        for _ in range(3):
            sources = []
            for name, messages in prompts.items():
                sources.append(ask(engine, messages, agent=name).cache.source)
                engine.flush()
                while inside(
                    engine, lambda core: core.tiers._order.predict() or core.pages.loading
                ):
                    pass
        assert sources == ["memory"] * 5
        assert sum(info.tier == "hot" for info in engine.agents.list()) == 2


def test_a_prefetch_leaves_the_next_prefill_its_slots(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("kvmem_core.tiers.saver.SAVE_DELAY_SECONDS", 3600)
    monkeypatch.setattr("kvmem_core.engine.worker._TRIM_AFTER_SECONDS", 3600)

    def squeeze(core):
        """So that "a" fits only in the exact pool's spare slots, or once "b" is saved."""
        (exact,), (packed,) = core.pages.exact, core.pages.packed
        core.pages.trim({exact: 3})
        assert (exact.spare, packed.spare) == (3, 0)
        core.pages.budget = core.pages.allocated
        return exact.capacity

    with Engine(
        tiny(), cache_dir=tmp_path, prefill_chunk=256, prefetch=False, memory_budget="1GiB"
    ) as engine:
        ask(engine, conversation(text(130, "a"), "hi"), agent="a")
        engine.agents.evict("a")
        ask(engine, conversation(text(3500, "b"), "hi"), agent="b")
        capacity = inside(engine, squeeze)
        engine.agents.prefetch("a")
        assert [engine.agents.get(name).tier == "hot" for name in "ab"] == [True, False]
        assert inside(engine, lambda core: core.pages.exact[0].capacity) == capacity
        check(engine)


def test_abandoned_prompts_do_not_add_up(tiny, tmp_path):
    with Engine(tiny(), cache_dir=tmp_path, memory_budget=6 * PAGE_BYTES) as engine:
        for seed in range(60):
            chunks = engine.stream(conversation(text(100, seed), "hi"), agent="a", max_tokens=6)
            next(chunks) if seed % 3 == 0 else list(chunks)
            chunks.close()
        engine.flush()
        check(engine)
        assert inside(engine, lambda core: len(core.pages.index)) <= 4 * 3
