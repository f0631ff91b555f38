"""A CrewAI crew: a clerk with a tool, then a judge that returns an object.

    python examples/crewai_crew.py [MODEL]

Run it twice: the second run reads both agents' caches from disk.
"""

import os
import sys
from typing import Literal

# CrewAI reads these when it is imported. Without them, a local crew still calls home.
os.environ.update(
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_TRACING_ENABLED="false",
    OTEL_SDK_DISABLED="true",
)

from crewai import Agent, Crew, CrewOutput, Task
from crewai.tools import tool
from pydantic import BaseModel

from kvmem.crewai import KVMemLLM

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
JUDGE = """Shipping handles parcels that are late or lost. Billing handles payments and refunds. \
The workshop handles anything broken. A message is urgent if the customer cannot ride, or has \
been charged twice."""


class Ticket(BaseModel):
    team: Literal["shipping", "billing", "workshop"]
    urgent: bool


@tool("order_status", result_as_answer=True)
def order_status(order: Literal["A17", "B42"]) -> str:
    """Where an order is."""
    return {"A17": "A17 left on Monday.", "B42": "B42 was delivered on Friday."}[order]


def main() -> None:
    # One LLM serves both agents. A larger model needs no tool_choice.
    llm = KVMemLLM(
        model=MODEL, max_tokens=60, temperature=0, tool_choice="required", parallel_tool_calls=False
    )
    clerk = Agent(
        role="Clerk",
        goal="Look orders up.",
        backstory="You work in a bicycle shop.",
        tools=[order_status],
        llm=llm,
    )
    judge = Agent(role="Judge", goal="Sort customers' messages.", backstory=JUDGE, llm=llm)
    look_up = Task(description="Answer: {message}", expected_output="A status.", agent=clerk)
    sort = Task(
        description="Sort: {message}",
        expected_output="A ticket.",
        output_pydantic=Ticket,
        agent=judge,
    )
    crew = Crew(agents=[clerk, judge], tasks=[look_up, sort])
    result = crew.kickoff({"message": "Where is my order A17?"})
    assert isinstance(result, CrewOutput)

    print(f"Clerk: {result.tasks_output[0].raw}\nJudge: {result.pydantic!r}\n")
    for agent in (clerk, judge):
        cache = llm.engine.agents.get(f"crewai/{agent.role}")
        print(f"{cache.id}: {cache.reason}")


if __name__ == "__main__":
    main()
