import asyncio
from typing import Literal

import pytest
from agent_framework import Agent, Content, Message, WorkflowBuilder, tool
from agent_framework.exceptions import ChatClientInvalidRequestException
from pydantic import BaseModel, ValidationError

import kvmem
from kvmem.agent_framework import KVMemChatClient, _convert
from tests.controls import CONTROLS, record_calls
from tests.tiny import text

CALL = ("<tool_call>", " 21}")
THINKS = ("<think>", "Let me", " see.", "</think>", "Yes")
HELLO = [Message("user", ["Hello"])]


class Verdict(BaseModel):
    guilty: bool
    court: Literal["high", "low"]


@pytest.fixture
def double():
    """A tool, and the numbers that it was given."""
    given = []

    @tool
    def double(number: int = 0) -> int:
        """Double a number."""
        given.append(number)
        return 2 * number

    return double, given


def ids(model):
    return {agent.id for agent in model.engine.agents.list(namespace=model.to_dict()["namespace"])}


def kinds(response):
    return [content.type for message in response.messages for content in message.contents]


async def test_agents_that_run_together_each_reuse_their_own_history(client, run):
    model = client()
    agents = [Agent(model, text(200, name), name=name) for name in ("writer", "研究员 2")]
    sessions = [agent.create_session() for agent in agents]

    def turn(question):
        pairs = zip(agents, sessions, strict=True)
        return asyncio.gather(*(run(agent, question, session=session) for agent, session in pairs))

    for first, second in zip(await turn("Hello"), await turn("And?"), strict=True):
        before, after = first.usage_details, second.usage_details
        assert before["cache_read_input_token_count"] < 64
        assert after["cache_read_input_token_count"] >= before["input_token_count"]
        assert after["total_token_count"] == after["input_token_count"] + 6
    assert ids(model) == {"agent-framework/writer", "agent-framework/研究员 2"}


async def test_an_agent_called_as_a_tool_keeps_its_own_name(client, saying, run):
    model = client(saying("<tool_call>", ' "hi"}'), max_tokens=100)
    model.function_invocation_configuration["max_iterations"] = 1
    child = Agent(model, "Help.", name="child")
    await run(Agent(model, "Delegate.", name="parent", tools=[child.as_tool()]), "Go")
    assert ids(model) == {"agent-framework/parent", "agent-framework/child"}


async def test_other_callers_get_other_ids(client):
    model = client()
    await Agent(model, "Be brief.").run("Hello")
    await Agent(model, name="named").run("Hello", options={"agent": "user-7"})
    response = await model.get_response(HELLO)
    direct = model.engine.chat([{"role": "user", "content": HELLO[0].text}], max_tokens=1)
    assert response.additional_properties["kvmem"]["agent"] == direct.cache.agent
    assert {"user-7", direct.cache.agent} < ids(model) and len(ids(model)) == 3
    await Agent(client(agent="fixed"), name="named").run("Hello")
    assert "fixed" in ids(model)


async def test_in_a_workflow_an_agent_answers_the_one_before(client, saying, monkeypatch):
    model = client(saying("Hello", " there"))
    calls = record_calls(monkeypatch, model.engine)
    writer, critic = Agent(model, name="writer"), Agent(model, name="critic")
    await WorkflowBuilder(start_executor=writer).add_edge(writer, critic).build().run("Write.")
    assert calls[1][0][-1] == {"role": "user", "name": "writer", "content": "Hello there"}
    assert ids(model) == {"agent-framework/writer", "agent-framework/critic"}


async def test_a_tool_is_run_and_its_result_reaches_the_model(client, saying, double, run):
    function, given = double
    model = client(saying(*CALL), max_tokens=100)
    model.function_invocation_configuration["max_iterations"] = 1
    schema = function.parameters() | {"required": ["number"]}
    strict = tool(function.func, schema=schema)
    response = await run(Agent(model, name="clerk", tools=[strict]), "Double 21.")
    assert given == [21] and kinds(response)[:2] == ["function_call", "function_result"]
    call, result = _convert.to_messages(response.messages[:2], None, "clerk")
    assert result == {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "42"}
    assert response.usage_details["cache_read_input_token_count"] > 0


@pytest.mark.parametrize("persist", [False, True])
async def test_a_call_waits_for_approval(client, saying, run, persist):
    given = []

    @tool(approval_mode="always_require")
    def double(number: int) -> None:
        given.append(number)

    model = client(saying(*CALL), max_tokens=100)
    agent = Agent(model, tools=[double], require_per_service_call_history_persistence=persist)
    session = agent.create_session()
    [request] = (await run(agent, "Double 21.", session=session)).user_input_requests
    assert given == []
    await run(
        agent, Message("user", [request.to_function_approval_response(True)]), session=session
    )
    assert given == [21]


async def test_a_call_that_was_cut_short_runs_nothing(client, saying, double, run):
    function, given = double
    agent = Agent(client(saying(*CALL), max_tokens=3), tools=[function])
    session = agent.create_session()
    for _ in range(2):  # the history holds the error, and must still be readable
        response = await run(agent, "Double 21.", session=session)
        assert kinds(response) == ["error"] and response.finish_reason == "length"
    assert given == []


async def test_tool_choice_forces_forbids_and_narrows(client, saying, double):
    model = client(saying("Hello", " 21}"), max_tokens=100)
    model.function_invocation_configuration["enabled"] = False
    tools = [double[0], tool(lambda: "noon", name="clock")]

    async def called(choice):
        response = await model.get_response(HELLO, options={"tools": tools, "tool_choice": choice})
        return [c.name for c in response.messages[0].contents if c.type == "function_call"][:1]

    for name in ("double", "clock"):
        assert await called({"mode": "required", "required_function_name": name}) == [name]
        assert await called({"mode": "required", "allowed_tools": [name]}) == [name]
    assert await called("auto") == await called("none") == []


async def test_structured_output_is_a_value(client, run):
    agent = Agent(client(max_tokens=100))
    assert isinstance(
        (await run(agent, "Judge.", options={"response_format": Verdict})).value, Verdict
    )
    bare = await run(agent, "Judge.", options={"response_format": Verdict.model_json_schema()})
    assert Verdict.model_validate(bare.value)


async def test_reasoning_comes_apart_and_goes_back_as_reasoning(client, saying, run, monkeypatch):
    agent = Agent(client(saying(*THINKS), max_tokens=20), name="sage")
    session = agent.create_session()
    response = await run(agent, "Well?", session=session)
    parts = [(content.type, content.text) for content in response.messages[0].contents]
    assert parts == [("text_reasoning", "Let me see."), ("text", "Yes")]
    assert response.usage_details["reasoning_output_token_count"] >= 2
    calls = record_calls(monkeypatch, agent.client.engine)
    await agent.run(session=session)
    _, said, cue = calls[0][0]
    assert (said["content"], said["reasoning_content"]) == ("Yes", "Let me see.")
    assert cue == {"role": "user", "content": "Continue."}


async def test_the_controls_reach_the_engine_and_no_defaults_do(location, saying, monkeypatch):
    where = location(saying("Hello", " there")) | {"agent": "a"}
    calls = record_calls(monkeypatch, KVMemChatClient(**where).engine)
    await KVMemChatClient(**where, **CONTROLS).get_response(HELLO)
    await KVMemChatClient(**where).get_response(HELLO)
    await Agent(KVMemChatClient(**where), default_options=CONTROLS).run("Hello")
    named = {"agent": "a"}
    assert [options for _, options in calls] == [CONTROLS | named, named, CONTROLS | named]


async def test_a_runs_options_override_the_clients(client, saying):
    folder = saying("Hello", " there")
    model = client(folder, max_tokens=1)
    assert (await model.get_response(HELLO)).finish_reason == "length"
    options = {"max_tokens": 9, "model": "gpt-4o", "store": False}
    response = await model.get_response(HELLO, options=options)
    assert (response.text, response.finish_reason, response.model) == (
        "Hello there",
        "stop",
        folder,
    )
    assert (await model.get_response(HELLO, options=options | {"stop": " th"})).text == "Hello"


@pytest.mark.parametrize(
    ("message", "options", "cause"),
    [
        (Content.from_uri("https://localhost/a.png", media_type="image/png"), {}, "image_url"),
        ("Hello", {"tools": [{"type": "web_search"}]}, "hosted 'web_search'"),
        ("Hello", {"temperatur": 1}, "did you mean 'temperature'"),
        ("Hello", {"tool_choice": "required"}, "no tools"),
        ("Hello", {"store": True}, "whole history"),
        ("word " * 20_000, {}, "context length exceeded"),
    ],
    ids=["image", "hosted", "misspelt", "no tools", "store", "long"],
)
async def test_bad_input_is_the_frameworks_error(client, run, message, options, cause):
    with pytest.raises(ChatClientInvalidRequestException, match=cause):
        await run(Agent(client()), Message("user", [message]), options=options)


async def test_a_cancelled_run_stops_the_engine(client, run):
    model = client(max_tokens=3000, logit_bias={40: 100})
    task = asyncio.create_task(run(Agent(model, name="endless"), "Go"))
    while not model.engine.stats().running:
        await asyncio.sleep(0.01)
    task.cancel()
    while model.engine.stats().running:
        await asyncio.sleep(0.01)
    assert all(
        a.tokens < 2000 for a in model.engine.agents.list(namespace=model.to_dict()["namespace"])
    )


async def test_it_takes_an_engine_and_leaves_it_open(saying):
    with kvmem.Engine(saying("Hello", " there"), disk_budget=0) as engine:
        async with KVMemChatClient(engine).as_agent(name="guest") as agent:
            assert (await agent.run("Hi")).text == "Hello there"
        assert [agent.id for agent in engine.agents.list()] == ["agent-framework/guest"]


def test_a_saved_client_keeps_its_options_and_not_its_key():
    saved = KVMemChatClient(
        "a/b", base_url="http://127.0.0.1:1", api_key="secret", top_k=3
    ).to_json()
    assert "secret" not in saved and KVMemChatClient.from_json(saved).to_dict()["top_k"] == 3
    with pytest.raises(ValidationError, match="max_token"):
        KVMemChatClient("a/b", max_token=3)


async def test_priming_reaches_the_agent_that_calls_later(client):
    model = client()
    clerk = Agent(model, "Be brief. " * 30, name="clerk")
    primed = await model.prime(name=clerk.name, options=clerk.default_options)
    response = await clerk.run("Hello")
    assert ids(model) == {primed.cache.agent} == {"agent-framework/clerk"}
    assert response.usage_details["cache_read_input_token_count"] >= 256


async def test_an_agents_block_leaves_its_client_open(client):
    model = client(max_batch=3)  # an engine of its own
    engine = model.engine
    async with Agent(model, name="clerk") as clerk:
        await clerk.run("Hello")
    assert not engine.closed


async def test_a_picture_in_a_tools_result_becomes_a_note(client):
    async def prompt_tokens(part):
        call = Content.from_function_call("1", "look", arguments={})
        result = Content.from_function_result("1", result=[Content.from_text("See:"), part])
        history = [*HELLO, Message("assistant", [call]), Message("tool", [result])]
        return (await client().get_response(history)).usage_details["input_token_count"]

    picture = Content.from_data(b"png", "image/png")
    note = Content.from_text("[A picture was left out here, because you can read only text.]")
    assert await prompt_tokens(picture) == await prompt_tokens(note)
