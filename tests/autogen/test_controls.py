import json

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_core.models import ChatCompletionClient, UserMessage

import kvmem
from kvmem.autogen import KVMemChatCompletionClient
from tests.controls import CONTROLS, THINKS_AND_CALLS, record_calls

HELLO = [UserMessage(content="Hello", source="user")]


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


async def test_the_controls_reach_the_engine_and_no_defaults_do(location, saying, monkeypatch):
    where = location(saying("Hello", " there")) | {"agent": "a"}
    saved = KVMemChatCompletionClient(**where, **CONTROLS).dump_component().model_dump_json()
    model = ChatCompletionClient.load_component(json.loads(saved))
    calls = record_calls(monkeypatch, model.engine)
    await model.create(HELLO)
    await KVMemChatCompletionClient(**where).create(HELLO)
    await KVMemChatCompletionClient(**where).create(HELLO, extra_create_args=CONTROLS)
    named = {"agent": "a"}
    assert [options for _, options in calls] == [CONTROLS | named, named, CONTROLS | named]


async def test_reasoning_goes_back_beside_calls_and_beside_text(client, saying, turns):
    model = client(saying(*THINKS_AND_CALLS), max_tokens=100)
    await AssistantAgent("ann", model, tools=[double], max_tool_iterations=2).run(task="Twice 21?")
    asked = turns()[-1]["messages"][-2]
    assert (asked["reasoning_content"], asked["content"]) == ("Easy.", "One moment.")
    assert turns()[-1]["reasoning_tokens"] > 0

    bob = AssistantAgent("bob", client(saying("<think>", "Let me", " see.", "</think>", "Yes")))
    for task in ("Well?", "Sure?"):
        await bob.run(task=task)
    said = turns()[-1]["messages"][-2]
    assert (said["reasoning_content"], said["content"]) == ("Let me see.", "Yes")


async def test_logprobs_have_their_tokens_text(client, saying):
    folder = saying("Hello", " thére")
    assert (await client(folder).create(HELLO)).logprobs is None
    result = await client(folder, logprobs=True, top_logprobs=1).create(HELLO)
    first, second, *_ = result.logprobs
    assert (first.token, second.token) == ("Hello", " thére")
    (top,) = second.top_logprobs
    assert (top.logprob, bytes(top.bytes)) == (second.logprob, " thére".encode())


async def test_the_model_that_answered_is_reported(serve, saying, tmp_path, turns):
    folder = saying("Hello", " there")
    await KVMemChatCompletionClient("gpt-4o", base_url=serve(folder, tmp_path)).create(HELLO)
    assert turns()[0]["model"] == folder


async def test_an_engine_is_used_as_it_is_and_never_replaced(saying):
    with kvmem.Engine(saying("Hello", " there"), disk_budget=0) as engine:
        model = KVMemChatCompletionClient(engine)
        saved = json.loads(model.dump_component().model_dump_json())
        assert ChatCompletionClient.load_component(saved).engine is engine
        assert KVMemChatCompletionClient(model=engine).engine is engine
        assert (await model.create(HELLO)).content == "Hello there"
        await model.close()
        assert not engine.closed
    saved["config"]["engine_id"] = "of another process"
    with pytest.raises(kvmem.EngineClosedError, match="another process"):
        await ChatCompletionClient.load_component(saved).create(HELLO)
