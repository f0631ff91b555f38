"""Apps on Microsoft Agent Framework. Each is one session."""

from typing import Any

from agent_framework import Agent, ContextProvider, InMemoryHistoryProvider

from benchmarks.apps.stage import Stage
from kvmem.agent_framework import KVMemChatClient


async def session(stage: Stage) -> None:
    await _talk(stage, KVMemChatClient(stage))


async def context_provider(stage: Stage, **advice: Any) -> None:
    """A provider adds what it remembers to the instructions of each run."""

    class Memories(ContextProvider):
        async def before_run(self, *, context: Any, **_: Any) -> None:
            context.extend_instructions(self.source_id, f"<memories>{stage.prose(60)}</memories>")

    providers = [InMemoryHistoryProvider(), Memories("memories")]
    await _talk(stage, KVMemChatClient(stage, **advice), context_providers=providers)


async def _talk(stage: Stage, client: KVMemChatClient, **options: Any) -> None:
    agent = Agent(client, stage.prose(150), name="clerk", tools=[stage.search_tool()], **options)
    history = agent.create_session()
    for question in stage.questions():
        await agent.run(question, session=history)
