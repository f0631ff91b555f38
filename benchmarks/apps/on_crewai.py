"""Apps on CrewAI."""

import itertools

from crewai import Agent, Crew, Task
from crewai.tools import tool

from benchmarks.apps.stage import Stage
from kvmem.crewai import KVMemLLM

_RUNS = 4


def sequential(stage: Stage, role_prefix: str = "{topic} ") -> None:
    """Two agents, run on several topics. CrewAI's template puts the topic in their roles."""
    llm = KVMemLLM(stage)
    researcher, writer = (
        Agent(
            role=role_prefix + role,
            goal=stage.prose(20),
            backstory=stage.prose(150),
            llm=llm,
            tools=tools,
        )
        for role, tools in [("Researcher", [tool(stage.search_tool())]), ("Writer", [])]
    )
    tasks = [
        Task(
            description=stage.prose(40) + " The topic is {topic}.",
            expected_output=stage.prose(15),
            agent=agent,
        )
        for agent in (researcher, writer)
    ]
    crew = Crew(agents=[researcher, writer], tasks=tasks)
    for question in itertools.islice(stage.questions(), _RUNS):
        crew.kickoff({"topic": " ".join(question.split()[:3])})
