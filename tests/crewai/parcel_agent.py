"""A program: MODEL FOLDER. It runs a crew, or resumes the last run at its second task."""

import sys
from pathlib import Path

from crewai import Agent, Crew, Task
from crewai.events import LLMCallCompletedEvent, crewai_event_bus
from crewai.tools import tool

from kvmem.crewai import KVMemLLM
from tests import parcels


def main(model, folder):
    clerk = Agent(
        role="Clerk",
        goal="Answer questions about orders.",
        backstory=parcels.SYSTEM,
        llm=KVMemLLM(model, cache_dir=folder, **parcels.OPTIONS),
        tools=[tool(parcels.get_order), tool(parcels.track_parcel)],
        max_iter=5,
    )
    tasks = [
        Task(description=parcels.TASK, expected_output="Where the parcel is.", agent=clerk),
        Task(
            description=parcels.FOLLOW_UP,
            expected_output="The town, from the context.",
            agent=clerk,
        ),
    ]
    crew, saved, events = Crew(agents=[clerk], tasks=tasks), Path(folder, "task_id"), []
    crewai_event_bus.on(LLMCallCompletedEvent)(lambda source, event: events.append(event))
    answer = (crew.replay(saved.read_text()) if saved.exists() else crew.kickoff()).raw
    saved.write_text(str(tasks[1].id))
    crewai_event_bus.flush()
    usages = [event.usage for event in sorted(events, key=lambda event: event.emission_sequence)]
    parcels.report(answer, [(u["prompt_tokens"], u["cached_prompt_tokens"]) for u in usages])


if __name__ == "__main__":
    main(*sys.argv[1:])
