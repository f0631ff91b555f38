"""A crew as a program: MODEL FOLDER. Prints its turns and the stored agents as JSON."""

import json
import sys

from crewai import Agent, Crew, Task
from crewai.events import LLMCallCompletedEvent, crewai_event_bus

from kvmem.crewai import KVMemLLM


def member(role, llm):
    lines = (f"Shelf {n} of the {role} holds {n * len(role)} books." for n in range(75))
    return Agent(role=role, goal="Count books.", backstory=" ".join(lines), llm=llm)


def main(model, folder):
    llm = KVMemLLM(model=model, cache_dir=folder, max_tokens=8, temperature=0)
    agents = [member("Researcher", llm), member("Writer", llm)]
    tasks = [Task(description="Name a shelf.", expected_output="A line.", agent=a) for a in agents]
    turns = {}

    @crewai_event_bus.on(LLMCallCompletedEvent)
    def record(source, event):
        turns[event.agent_role] = event.usage

    Crew(agents=agents, tasks=tasks).kickoff()
    crewai_event_bus.flush()
    print(json.dumps([turns, sorted(agent.id for agent in llm.engine.agents.list())]))


if __name__ == "__main__":
    main(*sys.argv[1:])
