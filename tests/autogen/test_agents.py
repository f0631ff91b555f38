"""Agents and teams that share one client."""

import asyncio
import json
from typing import Literal

from autogen_agentchat.agents import AssistantAgent, SocietyOfMindAgent
from autogen_agentchat.messages import (
    HandoffMessage,
    ModelClientStreamingChunkEvent,
    ThoughtEvent,
    ToolCallExecutionEvent,
)
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm
from autogen_agentchat.tools import AgentTool
from autogen_core import AgentId, BaseAgent, SingleThreadedAgentRuntime
from autogen_core.memory import ListMemory, MemoryContent
from autogen_core.models import SystemMessage, UserMessage
from pydantic import BaseModel

from tests.tiny import text


def agent(name, model, **options):
    return AssistantAgent(name, model, system_message=text(150, name), **options)


def ids(turns):
    return [turn["cache_id"].removeprefix("autogen/") for turn in turns()]


def of_kind(result, kind):
    return [message for message in result.messages if isinstance(message, kind)]


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


async def test_lone_agents_have_their_own_names_from_the_first_turn(client, turns):
    model = client()
    agents = [AssistantAgent(name, model) for name in ("ann", "bob")]  # the same system prompt
    await asyncio.gather(*(one.run(task=f"You are {one.name}.") for one in agents))
    named = {turn["cache_id"]: turn["messages"][1]["content"] for turn in turns()}
    assert named == {"autogen/ann": "You are ann.", "autogen/bob": "You are bob."}


async def test_a_fixed_id_and_a_call_from_no_agent(client, turns):
    await agent("ann", client(agent="mine")).run(task="Hello")
    for system in ("One.", "Two.", "One."):
        await client().create([SystemMessage(content=system), UserMessage(content="?", source="u")])
    fixed, one, two, again = ids(turns)
    assert fixed == "mine"
    assert one == again != two
    messages = [{"role": "system", "content": "One."}, {"role": "user", "content": "?"}]
    assert one == client().engine.chat(messages, max_tokens=1).cache.agent


async def test_a_core_agent_is_named_by_its_type_and_key(client, turns):
    class Clerk(BaseAgent):
        async def on_message_impl(self, message, ctx):
            await client().create([message])

    runtime = SingleThreadedAgentRuntime()
    await Clerk.register(runtime, "clerk", lambda: Clerk("A clerk."))
    runtime.start()
    for key in ("default", "north"):
        await runtime.send_message(UserMessage(content="?", source="user"), AgentId("clerk", key))
    await runtime.stop()
    assert ids(turns) == ["clerk", "clerk/north"]


async def test_a_round_robin_team_streams_and_reuses(client, turns):
    model = client()
    writer, critic = agent("writer", model, model_client_stream=True), agent("critic", model)
    result = RoundRobinGroupChat([writer, critic], max_turns=4).run_stream(task="Write.")
    chunks = [item async for item in result if isinstance(item, ModelClientStreamingChunkEvent)]
    assert {chunk.source for chunk in chunks} == {"writer"}
    assert ids(turns) == ["writer", "critic"] * 2
    assert turns()[1]["messages"][-1]["name"] == "writer"
    for before, after in zip(turns(), turns()[2:], strict=False):
        assert after["cached_tokens"] > before["prompt_tokens"] - 64


async def test_a_selector_team(client, saying, turns):
    model = client(saying("critic"))
    agents = [agent("writer", model), agent("critic", model)]
    team = SelectorGroupChat(agents, model, max_turns=2, allow_repeated_speaker=True)
    result = await team.run(task="Write.")
    assert ids(turns) == ["SelectorGroupChatManager", "critic"] * 2
    assert [message.source for message in result.messages] == ["user", "critic", "critic"]


async def test_an_agent_that_speaks_twice_running_starts_a_new_reply(client, saying, turns):
    team = RoundRobinGroupChat([agent("ann", client(saying("Hello", " there")))], max_turns=3)
    await team.run(task="Go.")
    _, second, third = turns()
    assert second["messages"][-1]["role"] == "user"
    assert third["cached_tokens"] >= second["prompt_tokens"]


async def test_a_swarm_hands_off(client, turns):
    model = client(max_tokens=120, tool_choice="required", parallel_tool_calls=False)
    agents = [
        agent("desk", model, handoffs=["refunds"]),
        agent("refunds", model, handoffs=["desk"]),
    ]
    result = await Swarm(agents, max_turns=3).run(task="My money back, please.")
    assert [m.target for m in of_kind(result, HandoffMessage)] == ["refunds", "desk", "refunds"]
    assert ids(turns) == ["desk", "refunds", "desk"]
    assert turns()[2]["cached_tokens"] > turns()[0]["prompt_tokens"] - 64


async def test_an_agent_tools_child_has_its_own_cache(client, saying, turns):
    model = client(saying("<tool_call>", ' "Add up."}'), max_tokens=100)
    parent = agent("parent", model, tools=[AgentTool(agent("child", model))])
    await RoundRobinGroupChat([parent], max_turns=1).run(task="Delegate.")
    assert ids(turns) == ["parent", "child"]
    assert turns()[1]["messages"][-1]["content"] == "Add up."


async def test_a_team_inside_an_agent(client, turns):
    model = client()
    inner = RoundRobinGroupChat([agent("inner", model)], max_turns=1)
    await SocietyOfMindAgent("outer", inner, model).run(task="Think.")
    assert ids(turns) == ["inner", "outer"]


async def test_memory_adds_late_system_messages_and_keeps_the_prefix(client, turns):
    memory = ListMemory(
        memory_contents=[MemoryContent(content="Likes tea.", mime_type="text/plain")]
    )
    ann = agent("ann", client(), memory=[memory])
    for task in ("Hello", "Again"):
        await ann.run(task=task)
    first, second = turns()
    assert first["messages"][-1]["role"] == "system"
    assert second["cached_tokens"] > first["prompt_tokens"] - 64


async def test_a_tool_loop_keeps_reasoning_out_of_the_text(client, saying, turns):
    pieces = ("<think>", "Easy.", "</think>", "One moment.", "<tool_call>", " 21}")
    model = client(saying(*pieces), max_tokens=100)
    result = await agent("ann", model, tools=[double], max_tool_iterations=2).run(task="Twice 21?")
    assert result.messages[-1].content == "42"
    assert of_kind(result, ThoughtEvent)[0].content == "Easy.\n\nOne moment."
    first, second = turns()
    *_, asked, answered = second["messages"]
    assert asked["content"] == "One moment."
    assert asked["tool_calls"][0]["id"] == answered["tool_call_id"]
    assert second["cached_tokens"] > first["prompt_tokens"] - 64


async def test_a_call_cut_short_becomes_an_error_result(client, turns):
    model = client(max_tokens=45, tool_choice="required")
    result = await agent("ann", model, tools=[double], max_tool_iterations=2).run(task="Twice 21?")
    outcomes = [event.content[0] for event in of_kind(result, ToolCallExecutionEvent)]
    assert [(outcome.name, outcome.is_error) for outcome in outcomes] == [("double", True)] * 2
    assert turns()[0]["response"]["finish_reason"] == "length"


async def test_a_team_loaded_from_its_component_and_state_goes_on(client, turns):
    model = client()
    team = RoundRobinGroupChat([agent("ann", model), agent("bob", model)], max_turns=2)
    await team.run(task="Talk.")
    loaded = RoundRobinGroupChat.load_component(json.loads(team.dump_component().model_dump_json()))
    await loaded.load_state(await team.save_state())
    await loaded.run()
    assert ids(turns) == ["ann", "bob"] * 2
    for before, after in zip(turns(), turns()[2:], strict=False):
        assert after["cached_tokens"] > before["prompt_tokens"] - 64


class Forecast(BaseModel):
    city: Literal["Paris", "Rome"]
    sky: Literal["sunny", "rainy"]


async def test_a_real_model_calls_a_tool_and_returns_an_object(client, smol):
    asked = []

    def weather(city: str) -> str:
        """The weather in a city."""
        asked.append(city)
        return f"It is rainy in {city}."

    model = client(smol, max_tokens=60, tool_choice="required", parallel_tool_calls=False)
    forecaster = AssistantAgent(
        "forecaster", model, system_message=None, tools=[weather], output_content_type=Forecast
    )
    result = await forecaster.run(task="What is the weather in Paris?")
    assert asked == ["Paris"]
    assert isinstance(result.messages[-1].content, Forecast)


async def test_priming_reaches_the_agent_that_calls_later(client, turns):
    model = client()
    briefing = "Be brief. " * 30
    primed = await model.prime([SystemMessage(content=briefing)], name="ann")
    await AssistantAgent("ann", model, system_message=briefing).run(task="Hello")
    [turn] = turns()
    assert turn["cache_id"] == primed.cache.agent == "autogen/ann"
    assert turn["cached_tokens"] >= 256
