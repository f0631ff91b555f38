"""Layers that cannot rewind: what is reused, and what that costs in memory and on disk."""

import functools

import pytest

from kvmem import Engine
from tests.helpers import ROUNDING, follow_up, inside, page_files, record_batches, together
from tests.tiny import THINKING, ask, conversation, text

KINDS = ["qwen3_5", "gemma3_text"]


@pytest.mark.parametrize("architecture", KINDS)
def test_one_system_text_serves_other_agents_questions(tiny, stock, tmp_path, architecture):
    folder = tiny(architecture)
    for seed, agent in enumerate(["a", "b"]):
        messages = conversation(text(300), text(200, seed + 1))
        with Engine(folder, cache_dir=tmp_path, kv_bits=16) as engine:
            reply = ask(engine, messages, agent=agent)
    assert reply.usage.cached_tokens >= 256
    assert stock(folder).error(messages, reply) < ROUNDING


@pytest.mark.parametrize("architecture", ["llama", *KINDS])
def test_agents_that_start_together_compute_their_prefix_once(tiny, architecture):
    with Engine(tiny(architecture), disk_budget=0, prefill_chunk=128) as engine:
        prompts = [conversation(text(600), text(30, n + 1)) for n in range(3)]
        calls = [functools.partial(ask, engine, m, agent=str(n)) for n, m in enumerate(prompts)]
        cached = sorted(reply.usage.cached_tokens for reply in together(engine, calls))
    assert cached[0] == 0 and cached[1] >= 576


def test_after_a_restart_only_new_text_reaches_a_recurrent_model(tiny, tmp_path):
    messages = conversation(text(300), "one")
    with Engine(tiny("qwen3_5"), cache_dir=tmp_path) as engine:
        for question in ("two", text(30, 5)):
            messages = follow_up(messages, ask(engine, messages, agent="a"), question)
    with Engine(tiny("qwen3_5"), cache_dir=tmp_path) as engine:
        batches = record_batches(engine)
        ask(engine, messages, agent="a", max_tokens=1)
        new = engine.count_tokens(messages) - engine.count_tokens(messages[:-1])
        assert sum(count for batch in batches for _, count in batch) <= new + 1


@pytest.mark.parametrize("architecture", ["llama", *KINDS])
def test_a_template_that_drops_think_blocks_still_reuses_each_turn(tiny, stock, architecture):
    folder = tiny(architecture, chat_template=THINKING)
    messages = conversation(text(200), "one")
    with Engine(folder, disk_budget=0, kv_bits=16) as engine:
        for turn in range(3):
            reply = ask(engine, messages, agent="a", max_tokens=80)
            assert stock(folder).error(messages, reply) < ROUNDING
            if turn:  # the idle prefill has done the reply as history shows it
                assert reply.usage.prompt_tokens - reply.usage.cached_tokens < 30
            messages = follow_up(messages, reply, "more")
            engine.flush()


def test_a_windowed_layer_holds_only_its_window(tiny, tmp_path):
    with Engine(tiny("gemma3_text"), cache_dir=tmp_path) as engine:
        ask(engine, conversation(text(1000), text(1000, 1)), agent="a")
        engine.flush()
        held = inside(engine, lambda core: [len(pool.pages) for pool in core.pages.packed])
        assert held == [1, 30]
        assert engine.agents.get("a").tier == "hot"


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_bytes_written_follow_the_new_tokens(tiny, tmp_path, architecture):
    """The bounds in docs/internals/storage.md, over twenty short turns on a 4K history."""
    messages = conversation(text(4000), "hello")
    with Engine(tiny(architecture), cache_dir=tmp_path) as engine:
        spec = inside(engine, lambda core: core.pages.spec)
        packed, exact = spec.groups[0].packed_bytes, spec.groups[0].exact_bytes
        files = {}
        for turn in range(21):
            reply = ask(engine, messages, agent="a", max_tokens=2)
            messages = follow_up(messages, reply, text(6, turn))
            engine.flush()
            files |= {path.name: path.stat().st_size for path in page_files(tmp_path)}
            if not turn:
                before, start = sum(files.values()), reply.usage.prompt_tokens
    end = reply.usage.prompt_tokens
    checkpoint = spec.state_bytes + exact + 1024
    written, kept = (2, 4) if spec.state else (1, 1)
    pages = (end - start) // 64 + 1
    assert sum(files.values()) - before <= 2 * pages * packed + 20 * written * checkpoint
    size = sum(path.stat().st_size for path in page_files(tmp_path))
    assert size <= end // 64 * (packed + 64) + exact + kept * checkpoint
    assert len(page_files(tmp_path)) < 20  # small files were merged
