import gc
import json

from crewai import Agent, Crew, Task
from crewai.events import crewai_event_bus
from crewai.events.types.llm_events import LLMCallCompletedEvent
from crewai.tools import tool

import kvmem
from kvmem.crewai import KVMemLLM, _thoughts
from tests.controls import CONTROLS, THINKS_AND_CALLS, record_calls


@tool
def double(number: int) -> int:
    """Double a number."""
    return 2 * number


def crew(llm, planning_llm=None, **options):
    clerk = Agent(role="Clerk", goal="Help.", backstory="None.", llm=llm, **options)
    task = Task(description="Twice 21?", expected_output="A number.", agent=clerk)
    return Crew(agents=[clerk], tasks=[task], planning_llm=planning_llm)


def test_the_controls_reach_the_engine_and_no_defaults_do(location, saying, monkeypatch):
    where = location(saying("All", " done")) | {"agent": "a"}
    saved = crew(KVMemLLM(**where, **CONTROLS)).agents[0].model_dump_json()
    model = crew(json.loads(saved)["llm"]).agents[0].llm
    calls = record_calls(monkeypatch, model.engine)
    model.call("Hello")
    KVMemLLM(**where).call("Hello")
    assert [options for _, options in calls] == [CONTROLS | {"agent": "a"}, {"agent": "a"}]


def test_the_reasoning_and_text_beside_a_call_go_back(llm, saying, monkeypatch):
    model = llm(saying(*THINKS_AND_CALLS))
    calls = record_calls(monkeypatch, model.engine)
    result = crew(model, tools=[double], max_iter=2).kickoff()
    (asked,) = (message for message in calls[1][0] if message.get("tool_calls"))
    assert (asked["reasoning_content"], asked["content"]) == ("Easy.", "One moment.")
    assert result.token_usage.reasoning_tokens > 0


def test_that_text_is_kept_only_as_long_as_the_history(llm, saying):
    function = {"name": "double", "parameters": {"type": "object"}}
    calls = llm(saying(*THINKS_AND_CALLS)).call("Hi", [{"type": "function", "function": function}])
    copy = json.loads(json.dumps({"role": "assistant", "tool_calls": calls}))
    assert _thoughts.restored(copy)["content"] == "One moment."
    del calls
    crewai_event_bus.flush()
    gc.collect()
    assert _thoughts.restored(copy) == copy


def test_the_model_that_answered_is_reported(serve, saying, tmp_path, events):
    folder, completed = saying("All", " done"), events(LLMCallCompletedEvent)
    KVMemLLM("gpt-4o", base_url=serve(folder, tmp_path)).call("Hello")
    assert [event.model for event in completed()] == [folder]


def test_an_engine_is_used_as_it_is(saying):
    with kvmem.Engine(saying("All", " done"), disk_budget=0) as engine:
        copied = crew(KVMemLLM(engine), planning_llm=KVMemLLM(model=engine)).copy()
        assert copied.agents[0].llm.engine is copied.planning_llm.engine is engine
        assert copied.kickoff().raw == "All done"
        assert [agent.id for agent in engine.agents.list()] == ["crewai/Clerk"]


def test_an_llm_from_plain_data(saying):
    assert crew({"llm_type": "kvmem", "model": saying("All", " done")}).kickoff().raw == "All done"
