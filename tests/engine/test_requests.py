"""The calls of an engine: their results, their errors, and stopping them."""

import asyncio
import functools
import gc
import subprocess
import sys
import threading

import pytest

import kvmem
from kvmem import Engine
from kvmem_core import limits
from tests.helpers import ROUNDING, check, inside, record_batches, together
from tests.tiny import ask, conversation, text

HELLO = conversation("Be brief.", "hello")


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(max_position_embeddings=2048)


@pytest.fixture
def engine(model, tmp_path):
    with Engine(model, cache_dir=tmp_path, kv_bits=16, prefill_chunk=64) as engine:
        yield engine
        if not engine.closed:
            check(engine)


def test_the_public_names():
    assert kvmem.__all__ == [
        *("AgentInfo", "CapacityError", "Chunk", "Client", "ContextLengthError", "Embedder"),
        "Engine",
        *("EngineClosedError", "Handle", "InvalidRequestError", "InvalidToolCall", "KVMemError"),
        "Reply",
        *("RequestTimeoutError", "StorageError", "TokenLogprob", "ToolCall", "ToolCallDelta"),
        *("UnsupportedModelError", "image_block"),
    ]


def test_importing_loads_neither_mlx_nor_a_framework():
    code = "import sys, kvmem; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"mlx", "mlx_lm", "numba", "transformers", "langchain_core", "autogen_core", "crewai"}
    assert not heavy & set(loaded)


async def test_the_four_ways_to_ask_agree(engine):
    options = {"max_tokens": 20, "seed": 3}
    reply = engine.chat(HELLO, **options)
    assert (reply.finish_reason, reply.logprobs) == ("length", None)
    assert reply.usage.prompt_tokens == engine.count_tokens(HELLO)
    assert reply.usage.completion_tokens == 20
    assert 0 < reply.timing.first_token < reply.timing.total
    assert (await engine.achat(HELLO, **options)).text == reply.text
    streamed = [chunk async for chunk in engine.astream(HELLO, **options)]
    for chunks in (streamed, list(engine.stream(HELLO, **options))):
        assert "".join(chunk.text for chunk in chunks) == chunks[-1].reply.text == reply.text
        assert len(chunks) > 2 and not any(chunk.reply for chunk in chunks[:-1])


def test_a_seed_gives_one_reply_whatever_runs_beside_it(engine):
    def call(seed, **options):
        return functools.partial(engine.chat, HELLO, seed=seed, max_tokens=16, **options)

    calls = [call(1), call(2), call(1, top_k=5), call(-1, top_p=0.5), call(1, temperature=0)]
    alone = [call().text for call in calls]
    assert [reply.text for reply in together(engine, calls)] == alone
    assert len(set(alone)) == len(calls)
    assert call(None)().text != call(None)().text


def test_a_stop_string_ends_the_text(engine):
    whole = engine.chat(HELLO, seed=1, max_tokens=60).text
    stop = next(whole[n : n + 2] for n in range(5, 50) if whole[n : n + 2].isascii())
    reply = engine.chat(HELLO, seed=1, max_tokens=60, stop=stop)
    assert (reply.text, reply.finish_reason) == (whole.partition(stop)[0], "stop")


def test_prime_computes_without_generating(engine, stock, model):
    messages = conversation(text(300), "hello")
    primed = engine.prime(messages[:1], agent="a")
    assert (primed.text, primed.usage.completion_tokens) == ("", 0)
    assert engine.prime(messages[:1], agent="a").cache.match == "exact"
    reply = ask(engine, messages, agent="a")
    assert (reply.cache.match, reply.usage.cached_tokens) == ("extend", primed.usage.prompt_tokens)
    assert stock(model).error(messages, reply) < ROUNDING


def test_decodes_go_on_between_a_long_prompts_chunks(engine):
    batches = record_batches(engine)
    long = functools.partial(ask, engine, conversation(text(1000), "hi"), agent="long")
    together(engine, [long, functools.partial(ask, engine, HELLO, max_tokens=8)])
    assert max(count for batch in batches for _, count in batch) == 64
    assert sum(sorted(count for _, count in batch) == [1, 64] for batch in batches) >= 7
    assert all(len(batch) == 1 for batch in batches[-4:])  # the short one did not wait


def test_leaving_a_stream_cancels_it_and_keeps_its_work(engine):
    messages = conversation(text(200), "hello")
    batches = record_batches(engine)
    for _ in engine.stream(messages, agent="a", temperature=0):
        break
    engine.flush()
    assert engine.stats().running == 0
    assert batches[-1][0][0] < engine.context_length - 2
    assert ask(engine, messages, agent="a").usage.cached_tokens > 200


async def test_cancelling_a_task_cancels_its_request(engine):
    batches = record_batches(engine)
    task = asyncio.create_task(engine.achat(HELLO, temperature=0))
    while not batches:
        await asyncio.sleep(0.001)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    engine.flush()
    assert engine.stats().running == 0
    assert batches[-1][0][0] < engine.context_length - 2


def test_a_reply_ends_with_the_context(engine):
    reply = ask(engine, conversation(text(2000), "hi"), max_tokens=500, top_logprobs=None)
    assert reply.finish_reason == "length"
    assert reply.usage.prompt_tokens + reply.usage.completion_tokens == engine.context_length


def test_bad_requests_name_their_cause_and_the_engine_goes_on(engine):
    for messages, options, cause in [
        ([], {}, "messages"),
        ("hello", {}, "messages"),
        ([{"content": "hello"}], {}, "role"),
        (HELLO, {"temprature": 1}, "did you mean 'temperature'"),
        (HELLO, {"temperature": float("nan")}, "temperature"),
        (HELLO, {"max_tokens": 0}, "max_tokens"),
        (HELLO, {"max_tokens": "9"}, "max_tokens"),
        (HELLO, {"stop": [""]}, "stop"),
        (HELLO, {"agent": ""}, "agent"),
        (HELLO, {"agent": "\ud800"}, "agent"),
    ]:
        for call in (engine.chat, engine.stream):
            with pytest.raises(kvmem.InvalidRequestError, match=cause):
                call(messages, **options)
    with pytest.raises(kvmem.ContextLengthError, match=r"3031 tokens.* 2048"):
        engine.chat(conversation(text(3000), "hi"))
    with pytest.raises(kvmem.ContextLengthError, match="more than the 2048"):  # not counted
        engine.chat(conversation("word " * 3_000_000, "hi"))
    assert ask(engine, HELLO).usage.completion_tokens == 3


@pytest.mark.parametrize(
    "name, value",
    [
        *[("memory_budget", "lots"), ("disk_budget", -1), ("disk_budget", "2 GiBs")],
        *[("kv_bits", 5), ("share_prefixes", "maybe"), ("namespace", ""), ("kv_bit", 4)],
    ],
)
def test_bad_settings(model, name, value):
    with pytest.raises(kvmem.InvalidRequestError, match=name):
        Engine(model, **{name: value})


def test_settings_come_from_the_environment_unless_given(model, monkeypatch, tmp_path):
    monkeypatch.setenv("KVMEM_MEMORY_BUDGET", "1.5 MiB")
    monkeypatch.setenv("KVMEM_DISK_BUDGET", "1GB")
    with Engine(model, cache_dir=tmp_path / "none", disk_budget=0) as engine:
        ask(engine, HELLO)
        assert (engine.stats().memory_budget, engine.stats().disk_budget) == (3 << 19, 0)
    assert not (tmp_path / "none").exists()
    monkeypatch.setenv("KVMEM_KV_BITS", "four")
    with pytest.raises(kvmem.InvalidRequestError, match="KVMEM_KV_BITS"):
        Engine(model)


def test_a_failure_in_a_step_costs_only_its_own_request(engine, stock, model):
    network = inside(engine, lambda core: core.runner.network)
    forward = network.forward

    def faulty(parts):
        output = forward(parts)
        if any(part.start == 133 for part in parts):
            raise RuntimeError("out of luck")
        return output

    def unlucky():
        with pytest.raises(kvmem.KVMemError, match="out of luck"):
            ask(engine, conversation(text(100), "hi"), max_tokens=9)

    inside(engine, lambda core: core.runner).lookahead = False  # which would bypass `forward`
    network.forward = faulty
    _, reply = together(engine, [unlucky, functools.partial(ask, engine, HELLO, max_tokens=20)])
    assert stock(model).error(HELLO, reply) < ROUNDING
    assert ask(engine, HELLO).usage.completion_tokens == 3


def test_when_the_worker_dies_every_caller_hears(engine):
    inside(engine, lambda core: setattr(core.scheduler, "commit", None))

    def caller():
        with pytest.raises(kvmem.EngineClosedError, match="died"):
            ask(engine, HELLO)

    together(engine, [caller] * 3)
    caller()


def test_a_full_queue_is_refused(engine, monkeypatch):
    monkeypatch.setattr(limits, "MAX_QUEUED_REQUESTS", 0)
    with pytest.raises(kvmem.CapacityError, match="queue"):
        ask(engine, HELLO)


def test_closing_ends_running_requests_and_later_calls(engine):
    chunks = engine.stream(HELLO, temperature=0)
    next(chunks)
    engine.close()
    engine.close()
    for call in (
        lambda: list(chunks),
        lambda: ask(engine, HELLO),
        engine.flush,
        engine.agents.list,
    ):
        with pytest.raises(kvmem.EngineClosedError):
            call()


def test_an_engine_that_is_dropped_saves_and_ends_its_threads(model, tmp_path):
    before = set(threading.enumerate())
    ask(Engine(model, cache_dir=tmp_path), HELLO, agent="a")
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        if thread.name in ("kvmem-worker", "kvmem-read", "kvmem-write"):
            thread.join(60)
            assert not thread.is_alive()
    with Engine(model, cache_dir=tmp_path) as engine:
        assert ask(engine, HELLO, agent="a").cache.source == "disk"


def test_a_long_prefill_shows_its_progress(model, capsys, monkeypatch):
    from kvmem_core.engine import progress

    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    with Engine(model, disk_budget=0, progress=True, prefill_chunk=64) as engine:
        ask(engine, conversation(text(300), "hi"))
    assert "64/331" in capsys.readouterr().err
