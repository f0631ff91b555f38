"""A group chat as a program: MODEL FOLDER AGENTS FACTS TURNS [STATE]. Prints its turns as JSON."""

import asyncio
import json
import logging
import sys
from pathlib import Path

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core import EVENT_LOGGER_NAME
from autogen_core.logging import LLMCallEvent

from kvmem.autogen import KVMemChatCompletionClient

NAMES = ("writer", "critic", "editor", "printer", "reader")


class Turns(logging.Handler):
    def emit(self, record):
        if isinstance(record.msg, LLMCallEvent):
            print(record.msg)


def briefing(name, facts):
    lines = (f"Shelf {n} of the {name} holds {n * len(name)} books." for n in range(facts))
    return f"You are the {name}. " + " ".join(lines)


async def main(model, folder, agents, facts, turns, state=None):
    client = KVMemChatCompletionClient(model=model, cache_dir=folder, max_tokens=8, temperature=0)
    members = [
        AssistantAgent(name, client, system_message=briefing(name, int(facts)))
        for name in NAMES[: int(agents)]
    ]
    team = RoundRobinGroupChat(members, max_turns=int(turns))
    if state and Path(state).exists():
        await team.load_state(json.loads(Path(state).read_text()))
        await team.run()
    else:
        await team.run(task="Discuss your books.")
    if state:
        Path(state).write_text(json.dumps(await team.save_state(), default=str))
    print(json.dumps(sorted(agent.id for agent in client.engine.agents.list())))


if __name__ == "__main__":
    events = logging.getLogger(EVENT_LOGGER_NAME)
    events.setLevel(logging.INFO)
    events.addHandler(Turns())
    asyncio.run(main(*sys.argv[1:]))
