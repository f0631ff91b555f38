"""The `ChatCompletionClient` contract, called directly."""

import asyncio
import json
import threading
from typing import Literal

import PIL.Image
import pytest
from autogen_core import CancellationToken, Image
from autogen_core.model_context import TokenLimitedChatCompletionContext
from autogen_core.models import AssistantMessage, SystemMessage, UserMessage
from autogen_core.tools import FunctionTool
from pydantic import BaseModel

from kvmem import ContextLengthError, InvalidRequestError, KVMemError
from kvmem.autogen import KVMemChatCompletionClient
from tests.server.running import serving
from tests.tiny import text

HELLO = [SystemMessage(content="Be brief."), UserMessage(content="Hello", source="user")]


def paint(colour: Literal["red", "blue"]) -> str:
    return colour


def rest() -> str:
    return "rested"


PAINT, REST = FunctionTool(paint, "Paint the wall."), FunctionTool(rest, "Do nothing.")


class Verdict(BaseModel):
    guilty: bool
    court: Literal["high", "low"]


async def test_a_reply_and_its_usage(client, saying):
    model = client(saying("Hello", " there"))
    first = await model.create(HELLO)
    assert (first.content, first.finish_reason, first.cached) == ("Hello there", "stop", False)
    second = await model.create(HELLO, extra_create_args={"max_tokens": 1})
    assert (second.content, second.finish_reason) == ("Hello", "length")
    assert model.total_usage() == model.actual_usage()
    assert model.total_usage().prompt_tokens == 2 * first.usage.prompt_tokens
    assert model.total_usage().completion_tokens == first.usage.completion_tokens + 1


async def test_stop_strings(client, saying):
    assert (await client(saying("Hello", " there"), stop=" th").create(HELLO)).content == "Hello"


async def test_a_stream_joins_to_its_result(client):
    model = client(max_tokens=20)
    *pieces, result = [item async for item in model.create_stream(HELLO)]
    assert len(pieces) > 1
    assert "".join(pieces) == result.content
    assert model.total_usage() == result.usage


async def test_reasoning_becomes_the_thought(client, saying):
    model = client(saying("<think>", "Let me", " see.", "</think>", "Yes"))
    *pieces, streamed = [item async for item in model.create_stream(HELLO)]
    assert "".join(pieces) == "<think>Let me see.</think>Yes"
    for result in (streamed, await model.create(HELLO)):
        assert (result.thought, result.content) == ("Let me see.", "Yes")


@pytest.mark.parametrize("tools", [[REST, PAINT], [REST.schema, PAINT.schema]])
async def test_a_named_tool_is_called(client, tools):
    model = client(max_tokens=100, parallel_tool_calls=False)
    result = await model.create(HELLO, tools=tools, tool_choice=PAINT)
    (call,) = result.content
    assert (result.finish_reason, call.name) == ("function_calls", "paint")
    assert json.loads(call.arguments)["colour"] in ("red", "blue")


async def test_the_calls_own_tool_choice_beats_the_default(client):
    model = client(tool_choice="required")
    assert isinstance((await model.create(HELLO, tools=[REST], tool_choice="none")).content, str)
    assert isinstance((await model.create(HELLO)).content, str)


async def test_structured_output_and_json_mode(client, saying):
    result = await client(max_tokens=60).create(HELLO, json_output=Verdict)
    assert Verdict.model_validate_json(result.content).court in ("high", "low")
    result = await client(saying("Hello", '"a": 1}')).create(HELLO, json_output=True)
    assert json.loads(result.content) == {"a": 1}


async def test_token_counts_are_exact(client):
    model = client()
    used = (await model.create(HELLO, tools=[PAINT])).usage.prompt_tokens
    assert model.count_tokens(HELLO, tools=[PAINT]) == used > model.count_tokens(HELLO)
    assert model.remaining_tokens(HELLO, tools=[PAINT]) == 8192 - used


@pytest.mark.parametrize(("limit", "kept"), [(300, 2), (10, 0)])
async def test_a_token_limited_context(client, limit, kept):
    history = [UserMessage(content=text(100, seed), source="user") for seed in range(5)]
    context = TokenLimitedChatCompletionContext(
        client(), token_limit=limit, initial_messages=history
    )
    assert len(await context.get_messages()) == kept


async def test_bad_input_is_refused_by_name(client):
    model, picture = client(), Image(PIL.Image.new("RGB", (1, 1)))
    with pytest.raises(InvalidRequestError, match=r"messages\[0\].content\[1\].*image_url"):
        await model.create([UserMessage(content=["See:", picture], source="user")])
    with pytest.raises(InvalidRequestError, match="paint"):
        await model.create(HELLO, tools=[REST], tool_choice=PAINT)
    with pytest.raises(InvalidRequestError, match="no tools"):
        await model.create(HELLO, tool_choice="required")
    with pytest.raises(InvalidRequestError, match="temprature"):
        await model.create(HELLO, extra_create_args={"temprature": 1})
    with pytest.raises(InvalidRequestError, match="LLMMessage"):
        await model.create([{"role": "user", "content": "Hello"}])
    with pytest.raises(ContextLengthError):
        await anext(model.create_stream([UserMessage(content=text(9000), source="user")]))


def endless(client):
    """A reply that cannot end before the context does."""
    schema = {"type": "string", "pattern": "^a{7000}$"}
    wanted = {"type": "json_schema", "json_schema": {"name": "long", "schema": schema}}
    return client(max_tokens=7000, response_format=wanted)


async def until_running(model, count):
    async with asyncio.timeout(60):
        while (await asyncio.to_thread(model.engine.stats)).running != count:
            await asyncio.sleep(0.005)


async def test_a_token_cancels_a_call_from_any_thread(client, turns):
    model, token = endless(client), CancellationToken()
    call = asyncio.create_task(model.create(HELLO, cancellation_token=token))
    await until_running(model, 1)
    threading.Thread(target=token.cancel).start()
    with pytest.raises(asyncio.CancelledError):
        await call
    await until_running(model, 0)
    with pytest.raises(asyncio.CancelledError):
        await model.create(HELLO, cancellation_token=token)
    assert not turns()


async def test_a_token_cancels_a_stream(client, caplog):
    caplog.set_level("INFO", "kvmem")
    model, token = endless(client), CancellationToken()
    stream = model.create_stream(HELLO, cancellation_token=token)
    await anext(stream)
    token.cancel()
    with pytest.raises(asyncio.CancelledError):
        await anext(stream)
    await until_running(model, 0)
    assert "Nothing was reused" not in caplog.text  # what the engine logs for a finished turn


async def test_closing_one_client_leaves_the_engine_to_the_others(client):
    first, second = client(), client(temperature=1, namespace="other")
    engine = first.engine
    assert second.engine is engine
    await first.close()
    assert (await second.create(HELLO)).usage.completion_tokens
    assert second.engine is engine


async def test_the_key_reaches_the_server(saying, tmp_path):
    folder, key = saying("Hello", " there"), "a-long-enough-test-key"
    with serving(folder, tmp_path, keys=[key]) as url:
        assert (
            await KVMemChatCompletionClient("any", base_url=url, api_key=key).create(HELLO)
        ).content == "Hello there"
        with pytest.raises(KVMemError, match="key"):
            await KVMemChatCompletionClient("any", base_url=url, api_key="wrong").create(HELLO)


def test_an_earlier_picture_becomes_a_note(client):
    picture = Image(PIL.Image.new("RGB", (1, 1)))
    note = "[A picture was left out here, because you can read only text.]"
    later = [AssistantMessage(content="No idea.", source="a"), *HELLO]
    seen, noted = (
        client().count_tokens([UserMessage(content=["See:", part], source="user"), *later])
        for part in (picture, note)
    )
    assert seen == noted
