"""The `BaseLLM` contract, called directly."""

import asyncio
import json
from typing import Literal

import pytest
from crewai.events.types.llm_events import (
    LLMCallCompletedEvent,
    LLMCallFailedEvent,
    LLMCallStartedEvent,
    LLMStreamChunkEvent,
    LLMThinkingChunkEvent,
)
from crewai.hooks import (
    clear_all_llm_call_hooks,
    register_after_llm_call_hook,
    register_before_llm_call_hook,
)
from crewai.llms.base_llm import LLMCallBlockedError, call_stop_override
from crewai.utilities.exceptions.context_window_exceeding_exception import (
    LLMContextLengthExceededError,
)
from pydantic import BaseModel

from kvmem import InvalidRequestError, KVMemError
from kvmem.crewai import KVMemLLM
from tests.server.running import serving
from tests.tiny import text

NUMBER = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
DOUBLE = {"type": "function", "function": {"name": "double", "parameters": NUMBER}}
CALL = ("<tool_call>", " 21}")


class Verdict(BaseModel):
    guilty: bool
    court: Literal["high", "low"]


async def test_a_reply_with_its_events_and_usage(llm, events):
    model, started, completed = llm(), events(LLMCallStartedEvent), events(LLMCallCompletedEvent)
    assert model.call("Hello") == await model.acall("Hello") == "All done"
    assert [e.call_id for e in started()] == [e.call_id for e in completed()]
    assert [(e.response, e.finish_reason) for e in completed()] == [("All done", "stop")] * 2
    usage, prompt = model.get_token_usage_summary(), model.get_input_tokens_count("Hello")
    assert (usage.successful_requests, usage.prompt_tokens) == (2, 2 * prompt)
    assert usage.cached_prompt_tokens == prompt - 1


def test_stop_words_follow_the_call(llm):
    model = llm(stop=" do")
    assert model.call("Hello") == "All"
    with call_stop_override(model, ["ne"]):
        assert model.call("Hello") == "All do"


async def test_streaming_events_keep_reasoning_apart(llm, saying, events):
    model = llm(saying("<think>", "Easy.", "</think>", "All", " done"), stream=True)
    chunks, thoughts = events(LLMStreamChunkEvent), events(LLMThinkingChunkEvent)
    assert model.call("Hello") == await model.acall("Hello") == "All done"
    assert [event.chunk for event in chunks()] == ["All", " done"] * 2
    assert [event.chunk for event in thoughts()] == ["Easy."] * 2


def test_tool_calls_are_returned_streamed_or_run(llm, saying, events):
    model, chunks = llm(saying(*CALL), stream=True), events(LLMStreamChunkEvent)
    (call,) = model.call("Twice 21?", tools=[DOUBLE])
    assert json.loads(call["function"]["arguments"]) == {"number": 21}
    assert [(e.tool_call.id, e.tool_call.function.name) for e in chunks()] == [
        (call["id"], "double")
    ]
    functions = {"double": lambda number: 2 * number}
    assert model.call("?", tools=[DOUBLE["function"]], available_functions=functions) == "42"


def test_tools_count_as_tokens(llm):
    model = llm()
    model.call("Hello", tools=[DOUBLE])
    used = model.get_token_usage_summary().prompt_tokens
    assert used == model.get_input_tokens_count("Hello", [DOUBLE])
    assert used > model.get_input_tokens_count("Hello")


def test_objects(llm, tiny):
    assert isinstance(llm(tiny(), stop='"').call("Judge.", response_model=Verdict), Verdict)
    assert isinstance(llm(tiny(), response_format=Verdict).call("Judge."), Verdict)
    with pytest.raises(ValueError, match="raise max_tokens"):
        llm(tiny(), max_tokens=5).call("Judge.", response_model=Verdict)


def test_the_context_window(llm):
    assert llm().get_context_window_size() == int(8192 * 0.85)
    assert llm(context_window_size=1000).get_context_window_size() == 850
    with pytest.raises(LLMContextLengthExceededError):
        llm().call(text(9000))


def test_bad_input_is_refused_by_name_and_reported(llm, events):
    failed = events(LLMCallFailedEvent)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(InvalidRequestError, match="image_url"):
        llm().call([{"role": "user", "content": [image]}])
    with pytest.raises(InvalidRequestError, match="'file'; only text"):
        llm().call([{"role": "user", "content": "See.", "files": {"photo": "photo.png"}}])
    with pytest.raises(InvalidRequestError, match="triple"):
        llm(tool_choice="triple").call("Hello", tools=[DOUBLE])
    assert len(failed()) == 3


def test_hooks_change_and_block_a_direct_call(llm, speakers):
    try:
        register_after_llm_call_hook(lambda context: context.response.upper())
        assert llm().call("Hello") == "ALL DONE"
        register_before_llm_call_hook(lambda context: False)
        with pytest.raises(LLMCallBlockedError):
            llm().call("Hello")
    finally:
        clear_all_llm_call_hooks()
    assert len(speakers()) == 1


async def test_cancelling_the_task_ends_the_request(llm, speakers):
    schema = {"name": "long", "schema": {"type": "string", "pattern": "^a{7000}$"}}
    model = llm(max_tokens=7000, response_format={"type": "json_schema", "json_schema": schema})

    async def until_running(count):
        async with asyncio.timeout(60):
            while (await asyncio.to_thread(model.engine.stats)).running != count:
                await asyncio.sleep(0.005)

    call = asyncio.create_task(model.acall("Hello"))
    await until_running(1)
    call.cancel()
    await until_running(0)
    assert call.cancelled()
    assert not speakers()


def test_the_key_reaches_the_server(saying, tmp_path):
    folder, key = saying("Hello", " there"), "a-long-enough-test-key"
    with serving(folder, tmp_path, keys=[key]) as url:
        assert KVMemLLM("any", base_url=url, api_key=key).call("Hello") == "Hello there"
        with pytest.raises(KVMemError, match="key"):
            KVMemLLM("any", base_url=url, api_key="wrong").call("Hello")
