"""Agents and crews that share one LLM."""

import contextvars
import json
from typing import Literal

import pytest
from crewai import Agent, Crew, Process, Task
from crewai.events import LLMCallCompletedEvent, crewai_event_bus
from crewai.project import CrewBase
from crewai.project import agent as agent_method
from crewai.project import llm as llm_method
from crewai.state.checkpoint_config import CheckpointConfig
from crewai.tools import tool
from pydantic import BaseModel

from kvmem.crewai import KVMemLLM
from tests.tiny import text

CALL = ("<tool_call>", " 21}")


class Verdict(BaseModel):
    guilty: bool
    court: Literal["high", "low"]


def agent(role, model, **options):
    return Agent(role=role, goal="Help.", backstory=text(200, role), llm=model, **options)


def task(worker=None, description="Do the work.", **options):
    return Task(description=description, expected_output="A line.", agent=worker, **options)


def solo(worker, **options):
    return Crew(agents=[worker], tasks=[task(worker, **options)]).kickoff()


def pair(model, **options):
    agents = [agent("Researcher", model), agent("Writer", model)]
    return Crew(agents=agents, tasks=[task(one) for one in agents], **options)


@pytest.fixture
def double():
    """A tool, and the numbers that it was given."""
    given = []

    @tool("double")
    def run(number: int) -> int:
        """Double a number."""
        given.append(number)
        return 2 * number

    return run, given


def test_a_sequential_crew_reuses_each_agents_prompt(llm, speakers, events):
    completed, model = events(LLMCallCompletedEvent), llm()
    researcher, writer = agent("Researcher", model), agent("Writer", model)
    tasks = [task(researcher), task(writer), task(researcher, "Check the work.")]
    result = Crew(agents=[researcher, writer], tasks=tasks).kickoff()
    assert result.raw == "All done"
    assert speakers() == ["crewai/Researcher", "crewai/Writer", "crewai/Researcher"]
    assert completed()[2].usage["cached_prompt_tokens"] > 200
    assert result.token_usage.cached_prompt_tokens > 200


def test_an_id_is_the_role_before_interpolation(llm, speakers):
    analyst = agent("{topic} Analyst\n", llm())
    crew = Crew(agents=[analyst], tasks=[task(analyst)])
    crew.kickoff_for_each([{"topic": "Tea"}, {"topic": "Rice"}])
    assert speakers() == ["crewai/{topic} Analyst"] * 2


def test_a_lone_agent_a_fixed_id_and_a_call_from_no_agent(llm, speakers):
    assert agent("Clerk", llm()).kickoff("Hello").raw == "All done"
    solo(agent("Clerk", llm(agent="mine")))
    brief = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    llm().call(brief)
    lone, fixed, direct = speakers()
    assert (lone, fixed) == ("crewai/Clerk", "mine")
    assert direct == llm().engine.chat(brief, max_tokens=1).cache.agent


def test_a_manager_delegates(llm, saying, speakers):
    order = 'task": "Write.", "context": "None.", "coworker": "Writer"}'
    model = llm(saying("<tool_call>", "delegate", order), max_tokens=200)
    manager = agent("Boss", model, allow_delegation=True, max_iter=1)
    crew = Crew(
        agents=[agent("Writer", model)],
        tasks=[task()],
        process=Process.hierarchical,
        manager_agent=manager,
    )
    crew.kickoff()
    assert speakers() == ["crewai/Boss", "crewai/Writer", "crewai/Boss"]


def test_a_manager_llm(llm, speakers):
    model = llm()
    agents = [agent("Writer", model)]
    crew = Crew(agents=agents, tasks=[task()], process=Process.hierarchical, manager_llm=model)
    assert crew.kickoff().raw == "All done"
    assert speakers() == ["crewai/Crew Manager"]


def test_a_native_tool_loop_extends_its_cache(llm, saying, double, events, speakers):
    completed, (run, given) = events(LLMCallCompletedEvent), double
    solo(agent("Clerk", llm(saying(*CALL)), tools=[run], max_iter=2))
    first, second, _ = completed()
    assert given[0] == 21
    assert [m["content"] for m in second.messages if m["role"] == "tool"] == ["42"]
    assert second.usage["cached_prompt_tokens"] > first.usage["prompt_tokens"] - 64
    assert speakers() == ["crewai/Clerk"] * 3  # the last, forced answer comes with no agent


def test_a_react_tool_loop_extends_its_cache(llm, saying, double, events):
    step = ("Thought: Easy.\nAction: double\n", 'Action Input: {"number": 21}', "\nObservation: 7")
    completed, (run, given) = events(LLMCallCompletedEvent), double
    solo(agent("Clerk", llm(saying(*step), native_tools=False), tools=[run], max_iter=2))
    first, second, _ = completed()
    assert given[0] == 21
    assert first.response == second.response == step[0] + step[1]
    assert "Observation: 42" in second.messages[2]["content"]
    assert second.usage["cached_prompt_tokens"] >= first.usage["prompt_tokens"]


def test_a_call_cut_short_becomes_an_error_result(llm, saying, double, events):
    completed, (run, given) = events(LLMCallCompletedEvent), double
    solo(agent("Clerk", llm(saying(*CALL), max_tokens=35), tools=[run], max_iter=1))
    (result,) = [m["content"] for m in completed()[-1].messages if m["role"] == "tool"]
    assert "Failed to parse tool arguments" in result
    assert not given


@pytest.mark.parametrize("kind", ["output_pydantic", "output_json"])
def test_structured_output(llm, tiny, kind):
    result = solo(agent("Judge", llm(tiny())), **{kind: Verdict})
    assert Verdict.model_validate(result.pydantic or result.json_dict).court in ("high", "low")


@pytest.mark.parametrize("kind", ["output_pydantic", "output_json"])
def test_prose_is_converted_by_the_same_agent(llm, saying, double, speakers, kind):
    model = llm(saying(*CALL))
    result = solo(agent("Judge", model, tools=[double[0]], max_iter=1), **{kind: Verdict})
    assert Verdict.model_validate(result.pydantic or result.json_dict).court in ("high", "low")
    assert speakers() == ["crewai/Judge"] * 3


async def test_async_kickoffs_and_tasks(llm, speakers):
    assert (await pair(llm()).akickoff()).raw == "All done"
    assert (await pair(llm()).kickoff_async()).raw == "All done"
    assert speakers() == ["crewai/Researcher", "crewai/Writer"] * 2


def test_tasks_that_run_at_once_keep_their_ids(llm, speakers):
    agents = [agent(role, llm()) for role in "ABC"]
    tasks = [task(one, async_execution=one.role != "C") for one in agents]
    Crew(agents=agents, tasks=tasks).kickoff()
    assert sorted(speakers()) == ["crewai/A", "crewai/B", "crewai/C"]


def test_a_streaming_crew(llm):
    output = pair(llm(), stream=True).kickoff()
    chunks = [(chunk.agent_role, chunk.content) for chunk in output]
    assert chunks == [(r, piece) for r in ("Researcher", "Writer") for piece in ("All", " done")]
    assert output.result.raw == "All done"


def test_a_crew_with_no_planning_llm_plans_locally(llm, saying, speakers):
    assert pair(llm(saying("All done", " []}")), planning=True).kickoff().raw
    assert speakers() == ["crewai/Task Execution Planner", "crewai/Researcher", "crewai/Writer"]


def test_a_guardrail_in_words_is_judged_locally(llm, saying, speakers):
    model = llm(saying("All done", " true", " null}"))
    assert solo(agent("Clerk", model), guardrail="It must be polite.").raw
    assert speakers() == ["crewai/Clerk", "crewai/Guardrail Agent"]


def test_a_yaml_crew(llm, speakers, tmp_path):
    (tmp_path / "agents.yaml").write_text(
        "clerk:\n  role: >\n    Senior Clerk\n  goal: Help.\n  backstory: None.\n  llm: local\n"
    )
    (tmp_path / "tasks.yaml").write_text("{}")

    @CrewBase
    class Office:
        agents_config = str(tmp_path / "agents.yaml")
        tasks_config = str(tmp_path / "tasks.yaml")

        @llm_method
        def local(self):
            return llm()

        @agent_method
        def clerk(self):
            return Agent(config=self.agents_config["clerk"])

    assert solo(Office().clerk()).raw == "All done"
    assert speakers() == ["crewai/Senior Clerk"]


def test_a_checkpoint_restores_the_llm_and_the_ids(llm, speakers, tmp_path):
    model = llm(top_k=3)
    pair(model, checkpoint=CheckpointConfig(location=str(tmp_path))).kickoff()
    crewai_event_bus.flush()

    def finished(path):
        (saved,) = (e for e in json.loads(path.read_text())["entities"] if "tasks" in e)
        return sum(bool(one["output"]) for one in saved["tasks"])

    halfway = min(tmp_path.rglob("*.json"), key=finished)
    context = contextvars.copy_context()  # a restore sets the current task, and leaves it set
    restored = context.run(Crew.from_checkpoint, CheckpointConfig(restore_from=halfway))
    assert isinstance(restored.agents[1].llm, KVMemLLM)
    assert restored.agents[1].llm.to_config_dict() == model.to_config_dict()
    assert context.run(restored.kickoff).raw == "All done"
    assert speakers() == ["crewai/Researcher", "crewai/Writer", "crewai/Writer"]
    assert restored.agents[1].llm.get_token_usage_summary().cached_prompt_tokens > 200


@pytest.mark.parametrize("tools", [0, 1])
def test_an_overflow_is_summarised(llm, speakers, double, tools):
    reader = agent("Reader", llm(), tools=[double[0]] * tools)
    assert solo(reader, description=text(8200)).raw == "All done"
    *summaries, last = speakers()
    assert set(summaries) == {"crewai/summarizer"}
    assert last == "crewai/Reader"


class Forecast(BaseModel):
    city: Literal["Paris", "Rome"]
    sky: Literal["sunny", "rainy"]


def test_a_real_model_calls_a_tool_and_returns_an_object(llm, smol):
    model, asked = llm(smol, max_tokens=40, tool_choice="required", parallel_tool_calls=False), []

    @tool("weather")
    def weather(city: str) -> str:
        """The weather in a city."""
        asked.append(city)
        model.tool_choice = "none"
        return f"It is rainy in {city}."

    forecaster = Agent(role="Forecaster", goal="Help.", backstory="", llm=model, tools=[weather])
    result = solo(forecaster, description="What is the weather in Paris?", output_pydantic=Forecast)
    assert asked == ["Paris"]
    assert isinstance(result.pydantic, Forecast)


def test_priming_computes_the_system_prompt_and_the_tools(llm):
    @tool
    def lookup(word: str) -> str:
        """Look a word up."""
        return word

    model = llm(kv_bits=16)
    clerk = Agent(role="Clerk", goal="Help.", backstory="Old. " * 60, llm=model, tools=[lookup])
    primed = model.prime(clerk)
    result = Crew(agents=[clerk], tasks=[task(clerk)]).kickoff()
    assert primed.cache.agent == "crewai/Clerk"
    assert result.token_usage.cached_prompt_tokens > primed.usage.prompt_tokens - 64 > 400


def test_a_restored_role_keeps_the_inputs_out_of_its_id(llm, speakers):
    analyst = agent("Tea and Rice Analyst", llm())
    crew = Crew(agents=[analyst], tasks=[task(analyst)])
    crew.checkpoint_inputs = {"topic": "Tea and Rice", "grade": "A"}
    crew.kickoff()
    assert speakers() == ["crewai/{topic} Analyst"]
