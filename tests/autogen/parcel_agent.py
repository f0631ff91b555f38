"""A program: MODEL FOLDER. It does the parcel task, or goes on with the one saved in FOLDER."""

import asyncio
import json
import logging
import logging.handlers
import sys
from pathlib import Path

from autogen_agentchat.agents import AssistantAgent
from autogen_core import EVENT_LOGGER_NAME
from autogen_core.logging import LLMCallEvent

from kvmem.autogen import KVMemChatCompletionClient
from tests import parcels


async def main(model, folder):
    events, log = logging.getLogger(EVENT_LOGGER_NAME), logging.handlers.BufferingHandler(1000)
    events.setLevel(logging.INFO)
    events.addHandler(log)
    agent = AssistantAgent(
        "clerk",
        KVMemChatCompletionClient(model, cache_dir=folder, **parcels.OPTIONS),
        tools=[parcels.get_order, parcels.track_parcel],
        system_message=parcels.SYSTEM,
        max_tool_iterations=5,
    )
    saved, task = Path(folder, "state.json"), parcels.TASK
    if saved.exists():
        await agent.load_state(json.loads(saved.read_text()))
        task = parcels.FOLLOW_UP
    result = await agent.run(task=task)
    saved.write_text(json.dumps(await agent.save_state()))
    turns = [record.msg.kwargs for record in log.buffer if isinstance(record.msg, LLMCallEvent)]
    counts = [(turn["prompt_tokens"], turn["cached_tokens"]) for turn in turns]
    parcels.report(result.messages[-1].content, counts)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
