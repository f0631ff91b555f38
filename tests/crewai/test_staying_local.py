"""Memory, knowledge and default LLMs. The mock of OpenAI in conftest.py must receive nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from crewai import Agent, Crew, Flow, Memory, Task
from crewai.events import LLMCallStartedEvent, crewai_event_bus
from crewai.flow import start
from crewai.flow.human_feedback import _resolve_llm_instance
from crewai.hooks.dispatch import HookAborted
from crewai.knowledge.knowledge import Knowledge
from crewai.knowledge.source.string_knowledge_source import StringKnowledgeSource
from crewai.lite_agent import LiteAgent
from crewai.memory.storage.lancedb_storage import LanceDBStorage
from crewai.memory.types import MemoryRecord
from crewai.rag.config.utils import clear_rag_config, get_rag_client, set_rag_config
from crewai.rag.qdrant.config import QdrantConfig
from crewai.state.checkpoint_config import CheckpointConfig

import kvmem
from kvmem.crewai import KVMemLLM, _llm, _memory, local_embedder

FACT = "The night ferry to Visby leaves from pier nine."
OTHER = "Sourdough needs twelve hours to rise."
QUESTION = "Where does the ferry to Visby leave from?"
LABELS = {"scope": "/trips", "categories": ["ferry"], "importance": 1}
OPENAI = {"provider": "openai", "config": {}}


@pytest.fixture(autouse=True)
def fresh_process(tmp_path, monkeypatch):
    monkeypatch.setenv("CREWAI_STORAGE_DIR", str(tmp_path))
    monkeypatch.setattr(_llm, "_latest_anywhere", None)
    _llm._latest_here.set(None)
    yield
    clear_rag_config()


@pytest.fixture
def model(saying, fresh_process):
    return KVMemLLM(saying("The ferry", " to Visby"), max_tokens=8)


def sources():
    return [StringKnowledgeSource(content=text) for text in (OTHER, FACT)]


def guide(model, **options):
    return Agent(role="Guide", goal="Help.", backstory="Local.", llm=model, **options)


def crew(model, agent=(), **options):
    member = guide(model, **dict(agent))
    task = Task(description=QUESTION, expected_output="A line.", agent=member)
    return Crew(agents=[member], tasks=[task], **options)


def prompts(calls):
    return "\n".join(str(call.messages) for call in calls())


def recalled(memory):
    return [match.record.content for match in memory.recall(QUESTION, depth="shallow")]


def foreign_table(path, size):
    storage = LanceDBStorage(path, compact_every=0)
    storage.save([MemoryRecord(content=OTHER, embedding=[size**-0.5] * size)])
    return storage


@pytest.mark.parametrize("chosen", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_crews_memory_and_knowledge_are_local(model, events, chosen):
    calls = events(LLMCallStartedEvent)
    embedder = local_embedder() if chosen else None
    original = crew(model, memory=True, knowledge_sources=sources(), embedder=embedder)
    remembered = "The ferry to Visby sells its tickets on board."
    original._memory.remember(remembered, **LABELS)
    original.copy().kickoff()  # as `kickoff_for_each` does
    prompt = next(str(call.messages) for call in calls() if "Current Task" in str(call.messages))
    assert remembered in prompt and prompt.index(FACT) < prompt.index(OTHER)


@pytest.mark.slow
@pytest.mark.parametrize(
    "memory", [lambda: True, Memory, lambda: Memory().scope("/trips")], ids=["True", "own", "view"]
)
def test_an_agents_memory_and_knowledge_in_a_crew(model, events, memory):
    calls = events(LLMCallStartedEvent)
    team = crew(model, {"memory": memory(), "knowledge_sources": sources()})
    team.agents[0].memory.remember("The ferry to Visby is blue.", **LABELS)
    team.kickoff()
    assert FACT in prompts(calls) and "is blue" in prompts(calls)


@pytest.mark.parametrize("kind", [Agent, pytest.param(LiteAgent, marks=pytest.mark.slow)])
def test_a_lone_agents_memory(model, events, kind):
    calls = events(LLMCallStartedEvent)
    lone = kind(role="Guide", goal="Help.", backstory="Local.", llm=model, memory=True)
    memory = lone.memory if kind is Agent else lone._memory
    memory.remember(FACT, **LABELS)
    lone.kickoff(QUESTION)
    memory.drain_writes()
    assert FACT in prompts(calls)


class Diary(Flow):
    @start()
    def write(self):
        self.remember(FACT)
        return recalled(self.memory)


def test_a_flows_memory_takes_the_llm_that_was_built_last(model, speakers):
    assert Diary().kickoff() == [FACT]
    assert speakers()


def test_a_memory_prefers_the_llm_of_its_own_thread():
    KVMemLLM("any", user="ann")
    with ThreadPoolExecutor(1) as other:
        other.submit(KVMemLLM, "any", user="bob").result()
    assert Memory()._llm.user == "ann"
    with ThreadPoolExecutor(1) as third:
        assert third.submit(lambda: Memory()._llm.model).result() == "any"


def test_a_memory_with_no_llm_anywhere_is_refused():
    with pytest.raises(kvmem.InvalidRequestError, match=r"Memory\(llm="):
        Diary().kickoff()


@pytest.mark.slow
def test_a_saved_memory_stays_local(model):
    memory = Memory()
    memory.remember(FACT, **LABELS)
    restored = Memory.model_validate_json(memory.model_dump_json())
    assert recalled(restored) == [FACT]
    assert isinstance(restored._llm, KVMemLLM)


def test_knowledge_and_the_rag_client_outside_any_crew():
    knowledge = Knowledge("notes", sources())
    knowledge.add_sources()
    assert knowledge.query([QUESTION])[0]["content"] == FACT
    assert len(get_rag_client().embedding_function(FACT)) == 384


@pytest.mark.slow
def test_a_mixed_crew_analyses_and_plans_on_kvmem(model):
    mixed = Crew(
        agents=[guide("gpt-4o"), guide(model)],
        tasks=crew(model).tasks,
        memory=True,
        planning=True,
    )
    assert isinstance(mixed._memory._llm, KVMemLLM)
    mixed._memory.remember(FACT, **LABELS)
    assert recalled(mixed._memory) == [FACT]
    with pytest.raises(Exception, match=r"max_tokens|Planning"):  # the model is too small to plan
        mixed._handle_crew_planning()
    assert mixed.planning_llm is model


def test_the_default_llm_is_kvmem_unless_the_environment_names_one(model, monkeypatch, caplog):
    assert guide(None).llm.engine is model.engine
    assert _resolve_llm_instance(None).model == model.model  # as `@human_feedback` does
    assert "No llm= was given" in caplog.text
    monkeypatch.setenv("MODEL", "gpt-4o")
    assert guide(None).llm.model == "gpt-4o"


def test_an_agent_built_on_the_hosted_default_stops_a_crew_on_kvmem(saying):
    stray = Agent(role="Stray", goal="Help.", backstory="Forgotten.")
    team = crew(KVMemLLM(saying("The ferry", " to Visby")))
    team.agents.append(stray)
    with pytest.raises(HookAborted, match="'Stray' has no LLM"):
        team.copy().kickoff()


def test_a_crew_that_moves_to_kvmem_after_its_memory_was_built_is_stopped(model):
    team = crew("gpt-4o", memory=True)
    team.agents[0].llm = model
    with pytest.raises(HookAborted, match="built for an agent on another LLM"):
        team.kickoff()


def test_a_memory_from_before_the_import_is_refused(model, monkeypatch):
    with monkeypatch.context() as before_import:
        before_import.setattr(Memory, "model_post_init", _memory._crewai_post_init)
        diary = Diary()
    with pytest.raises(kvmem.InvalidRequestError, match=r"before kvmem\.crewai was imported"):
        diary.kickoff()


@pytest.mark.slow
async def test_a_flow_whose_crew_has_a_manager_and_an_agent_that_plans(model):
    class Desk(Flow):
        @start()
        async def work(self):
            member = guide(
                model, planning=True, memory=True, knowledge_sources=sources(), max_iter=1
            )
            task = Task(description=QUESTION, expected_output="A line.", agent=member)
            team = Crew(
                agents=[member],
                tasks=[task],
                process="hierarchical",
                manager_llm=model,
                memory=True,
            )
            await team.akickoff()
            await member.kickoff_async(QUESTION)
            self.remember([FACT])
            return recalled(self.memory)

    assert await Desk().kickoff_async() == [FACT]


@pytest.mark.parametrize("feature", ["memory", "knowledge_sources"])
def test_an_embedder_that_cannot_load_stops_the_crew(model, monkeypatch, tmp_path, feature):
    monkeypatch.setenv("KVMEM_EMBEDDING_MODEL", str(tmp_path))
    with pytest.raises(HookAborted, match="cannot load embedding model"):
        crew(model, **{feature: feature == "memory" or sources()}).kickoff()


@pytest.mark.slow
def test_explicit_choices_stand(model, openai_requests):
    def paths():
        seen = set(openai_requests)
        openai_requests.clear()
        return seen

    crew(model, knowledge_sources=sources(), embedder=OPENAI)
    assert paths() == {"/v1/embeddings"}
    crew("gpt-4o", knowledge_sources=sources())
    assert paths() == {"/v1/embeddings"}
    with pytest.raises(Exception, match="400"):
        recalled(crew("gpt-4o", memory=True)._memory)
    assert paths() == {"/v1/embeddings"}
    Memory(llm=Memory.model_fields["llm"].default).extract_memories(FACT)
    assert paths()

    embedded = []
    set_rag_config(QdrantConfig(embedding_function=lambda t: embedded.append(t) or [1.0] * 384))
    crew(model, knowledge_sources=sources())
    assert FACT in embedded


@pytest.mark.parametrize("size", [384, 3072])
def test_another_embedders_memories_are_left_alone(model, tmp_path, caplog, size):
    def files():
        table = tmp_path / "memory" / "memories.lance"
        return {path: path.read_bytes() for path in table.rglob("*") if path.is_file()}

    foreign_table(tmp_path / "memory", size)
    before = files()
    crew(model, memory=True)._memory.remember(FACT, **LABELS)
    assert recalled(crew(model, memory=True)._memory) == [FACT]
    assert files() == before != {}
    assert caplog.text.count("stay as they are") == 1


@pytest.mark.slow
def test_a_given_storage_is_used_only_if_the_same_embedder_filled_it(model, tmp_path):
    foreign = foreign_table(tmp_path / "foreign", 384)
    with pytest.raises(kvmem.InvalidRequestError, match="was not filled by"):
        Memory(storage=foreign).remember(FACT, **LABELS)
    assert foreign.count() == 1
    Memory(storage=LanceDBStorage(tmp_path / "ours")).remember(FACT, **LABELS)
    assert recalled(Memory(storage=LanceDBStorage(tmp_path / "ours"))) == [FACT]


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
