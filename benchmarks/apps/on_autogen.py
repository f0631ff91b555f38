"""Apps on AutoGen."""

import itertools
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat
from autogen_core.model_context import BufferedChatCompletionContext

from benchmarks.apps.stage import Stage
from kvmem.autogen import KVMemChatCompletionClient

_MEMBERS = ("planner", "analyst", "writer")


async def buffered(stage: Stage) -> None:
    await _talk(stage, model_context=BufferedChatCompletionContext(10))


async def reflection(stage: Stage, **advice: Any) -> None:
    await _talk(stage, tools=[stage.search_tool()], reflect_on_tool_use=True, **advice)


async def round_robin(stage: Stage) -> None:
    team = RoundRobinGroupChat(_members(stage), max_turns=stage.turns)
    await team.run(task=stage.prose(40))


async def selector(stage: Stage, **advice: Any) -> None:
    speakers = itertools.cycle(_MEMBERS)

    def script(messages: Any, options: dict[str, Any]) -> dict[str, Any]:
        is_selector = options["agent"].endswith("Manager")
        return stage.say(next(speakers) if is_selector else None)

    stage.script = script
    client = KVMemChatCompletionClient(stage)
    team = SelectorGroupChat(_members(stage), client, max_turns=stage.turns, **advice)
    await team.run(task=stage.prose(40))


def _members(stage: Stage) -> list[Any]:
    client = KVMemChatCompletionClient(stage)
    return [
        AssistantAgent(name, client, description=stage.prose(15), system_message=stage.prose(150))
        for name in _MEMBERS
    ]


async def _talk(stage: Stage, **options: Any) -> None:
    client = KVMemChatCompletionClient(stage)
    agent = AssistantAgent("assistant", client, system_message=stage.prose(150), **options)
    for question in stage.questions():
        await agent.run(task=question)
