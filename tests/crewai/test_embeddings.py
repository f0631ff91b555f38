"""Memory and knowledge. In every test, the mock of OpenAI in conftest.py must receive nothing."""

import warnings

import pytest
from crewai import Agent, Crew, Memory, Task
from crewai.events import LLMCallStartedEvent, crewai_event_bus
from crewai.hooks.dispatch import HookAborted
from crewai.knowledge.source.string_knowledge_source import StringKnowledgeSource
from crewai.state.checkpoint_config import CheckpointConfig

from kvmem.crewai import KVMemLLM, local_embedder

FACT = "The night ferry to Visby leaves from pier nine."
OTHER = "Sourdough needs twelve hours to rise."
QUESTION = "Where does the ferry to Visby leave from?"


@pytest.fixture(autouse=True)
def own_storage(tmp_path, monkeypatch):
    monkeypatch.setenv("CREWAI_STORAGE_DIR", str(tmp_path))


@pytest.fixture(autouse=True)
def strict():
    """A warning stops the crew, before it can send anything."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "kvmem: this crew")
        yield


@pytest.fixture(scope="module")
def model(saying, tmp_path_factory):
    folder = saying("The ferry", " to Visby")
    return KVMemLLM(folder, cache_dir=tmp_path_factory.mktemp("cache"), max_tokens=20)


def sources():
    return [StringKnowledgeSource(content=text) for text in (OTHER, FACT)]


def crew(model, agent=(), **options):
    guide = Agent(role="Guide", goal="Help.", backstory="Local.", llm=model, **dict(agent))
    task = Task(description=QUESTION, expected_output="A line.", agent=guide)
    return Crew(agents=[guide], tasks=[task], **options)


def test_one_line_keeps_memory_and_knowledge_local(model, events):
    calls = events(LLMCallStartedEvent)
    original = crew(model, memory=True, knowledge_sources=sources(), embedder=local_embedder())
    remembered = "The ferry to Visby sells its tickets on board."
    original._memory.remember(remembered, scope="/trips", categories=["ferry"], importance=1)
    original.copy().kickoff()  # as `kickoff_for_each` does
    prompt = next(str(call.messages) for call in calls() if "Current Task" in str(call.messages))
    assert remembered in prompt and prompt.index(FACT) < prompt.index(OTHER)


def test_an_agent_takes_it_for_its_own_memory_and_knowledge(model, events):
    calls, embedder = events(LLMCallStartedEvent), local_embedder()
    memory = Memory(llm=model, embedder=embedder)
    crew(model, {"memory": memory, "knowledge_sources": sources()}, embedder=embedder).kickoff()
    assert any(FACT in str(call.messages) for call in calls())


@pytest.mark.parametrize(
    ("what", "options"),
    [
        ("its memory", lambda: {"memory": True}),
        ("its memory", lambda: {"memory": Memory(embedder=local_embedder())}),
        ("its memory", lambda: {"memory": Memory().scope("/trips")}),
        ("its knowledge", lambda: {"knowledge_sources": sources()}),
        ("the knowledge of agent 'Guide'", lambda: {"agent": {"knowledge_sources": sources()}}),
        # The crew's embedder does not reach an agent's own memory.
        ("the memory of agent", lambda: {"agent": {"memory": True}, "embedder": local_embedder()}),
    ],
)
def test_a_hosted_default_is_announced_before_it_is_used(model, what, options):
    with pytest.raises(HookAborted, match=f"will send {what}.* to OpenAI"):
        crew(model, **options()).kickoff()


def test_an_agent_with_no_llm_and_its_planning_are_announced(model):
    mixed = crew(model, planning=True)
    mixed.agents.append(Agent(role="Stray", goal="Help.", backstory="Forgotten."))
    with pytest.raises(HookAborted, match="its tasks, for planning"):
        mixed.kickoff()
    mixed.planning = False
    with pytest.warns(UserWarning, match="the prompts of agent 'Stray'"):
        assert mixed.kickoff().raw == "The ferry to Visby"


def test_the_warning_is_true_and_only_for_crews_on_kvmem(model, openai_requests):
    with pytest.warns(UserWarning, match="its knowledge"):
        crew(model, knowledge_sources=sources())
    assert set(openai_requests) == {"/v1/embeddings"}
    openai_requests.clear()
    crew("gpt-4o", knowledge_sources=sources())  # a warning would stop the request
    assert set(openai_requests) == {"/v1/embeddings"}
    openai_requests.clear()


@pytest.mark.slow
def test_a_checkpoint_keeps_the_servers_embeddings(model, serve, tiny, tmp_path):
    url = serve(tiny(), tmp_path / "cache")
    embedder = {"provider": "openai", "config": {"api_base": f"{url}/v1", "api_key": "none"}}
    saving = CheckpointConfig(location=str(tmp_path / "saved"))
    original = crew(model, knowledge_sources=sources(), embedder=embedder, checkpoint=saving)
    original.kickoff()
    assert original.knowledge.query([QUESTION])[0]["content"] == FACT
    crewai_event_bus.flush()
    assert url in next((tmp_path / "saved").rglob("*.json")).read_text()
