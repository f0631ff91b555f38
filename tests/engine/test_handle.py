"""`Engine.submit`, and the handle that it returns."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvmem import Engine, EngineClosedError, InvalidRequestError, KVMemError, RequestTimeoutError
from tests.helpers import inside
from tests.tiny import conversation, text

HELLO = conversation("", "hi")
SHORT = {"max_tokens": 12, "seed": 3}
ENDLESS = {"logit_bias": {97: 100}}


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny(), disk_budget=0) as engine:
        yield engine


async def test_every_way_to_read_a_handle_gives_the_same_reply(engine):
    expected = engine.chat(HELLO, **SHORT).text
    for handle in (engine.submit(HELLO, **SHORT), await engine.asubmit(HELLO, **SHORT)):
        with ThreadPoolExecutor(2) as threads:
            waiting, looping = threads.submit(handle.result), threads.submit(list, handle)
            chunks = [chunk async for chunk in handle]
        assert "".join(chunk.text for chunk in chunks) == expected and len(chunks) > 1
        assert looping.result() == list(handle) == chunks
        assert waiting.result() is await handle is chunks[-1].reply
        handle.cancel()  # too late to change anything
        assert handle.done and handle.result().text == expected


def test_a_handle_needs_no_step_to_count_cancel_or_time_out(engine):
    with (hold := threading.Lock()):
        engine._worker._inbox.put(hold.acquire)
        cancelled, late = engine.submit(HELLO), engine.submit(HELLO, timeout=0.01)
        assert cancelled.prompt_tokens == engine.count_tokens(HELLO) and not cancelled.done
        threading.Timer(0.01, cancelled.cancel).start()
        for _ in range(2):
            with pytest.raises(KVMemError, match="cancelled"):
                cancelled.result()
            with pytest.raises(RequestTimeoutError):
                late.result()
    engine.flush()
    assert not inside(engine, lambda core: core.scheduler.requests)


async def test_leaving_a_loop_or_a_wait_leaves_it_running_until_the_block_ends(engine):
    with engine.submit(HELLO, **ENDLESS) as handle:
        next(iter(handle))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(handle, 0.01)
        assert not handle.done
    with pytest.raises(KVMemError, match="cancelled"):
        await handle


def test_a_prime_runs_although_nobody_waits_for_it(engine):
    messages = conversation(text(200), "one")
    tokens = engine.submit(messages, prime=True, agent="a").prompt_tokens
    reply = engine.chat(messages, agent="a", max_tokens=1)
    assert reply.usage.cached_tokens >= tokens // 64 * 64 > 0


def test_submit_itself_refuses_a_bad_request_and_a_closed_engine(tiny):
    with Engine(tiny(), disk_budget=0) as engine:
        with pytest.raises(InvalidRequestError):
            engine.submit([])
        running = engine.submit(HELLO, **ENDLESS)
    with pytest.raises(EngineClosedError):
        running.result()
    with pytest.raises(EngineClosedError):
        engine.submit(HELLO)
