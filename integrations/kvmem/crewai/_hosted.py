"""Warnings for a crew that runs on kvmem and is about to use one of CrewAI's hosted defaults."""

import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from crewai import Crew
from crewai.constants import DEFAULT_LLM_MODEL
from crewai.hooks.dispatch import HookAborted, InterceptionPoint, register
from crewai.knowledge.storage import factory
from crewai.knowledge.storage.knowledge_storage import KnowledgeStorage
from crewai.rag.config.utils import get_active_rag_config

from kvmem.crewai._llm import KVMemLLM

_EMBEDDER = "embedder=kvmem.crewai.local_embedder()"
_MEMORY = f"give it memory=Memory(llm=llm, {_EMBEDDER})"
_KNOWLEDGE = ("its knowledge", f"give the crew {_EMBEDDER}")


def watch_for_hosted_defaults() -> None:
    """Register both checks through CrewAI's own hooks."""
    register(InterceptionPoint.EXECUTION_START, _before_kickoff)
    previous = factory._factory

    def before_knowledge(embedder: Any, collection: str | None) -> Any:
        """A crew embeds its sources while it is being built, so only the stack can name it."""
        storage = previous(embedder, collection) if previous else None
        if storage is None and _embeds_at_openai(embedder) and collection == "crew":
            owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
            crew = next((owner for owner in owners if isinstance(owner, Crew)), None)
            if crew and _runs_on_kvmem(crew):
                _warn(*_KNOWLEDGE)
        return storage

    factory.set_knowledge_storage_factory(before_knowledge)


def _before_kickoff(context: Any) -> None:
    if context.crew is None or not _runs_on_kvmem(context.crew):
        return
    try:
        for what, remedy in _hosted(context.crew):
            _warn(what, remedy)
    except UserWarning as error:  # a filter made it an error, and CrewAI would swallow that
        raise HookAborted(str(error)) from error


def _warn(what: str, remedy: str) -> None:
    message = f"kvmem: this crew will send {what} to OpenAI, by CrewAI's default; {remedy}"
    warnings.warn(message, stacklevel=1)


def _agents(crew: Crew) -> list[Any]:
    found = [*crew.agents, *(task.agent for task in crew.tasks), crew.manager_agent]
    return list({id(agent): agent for agent in found if agent}.values())


def _runs_on_kvmem(crew: Crew) -> bool:
    llms = [crew.manager_llm, *(agent.llm for agent in _agents(crew))]
    return any(isinstance(llm, KVMemLLM) for llm in llms)


def _hosted(crew: Crew) -> Iterator[tuple[str, str]]:
    """Yield what would leave the machine, each with its remedy."""
    if _hosted_memory(crew._memory):
        yield "its memory", f"give the crew {_EMBEDDER}" if crew.memory is True else _MEMORY
    if _hosted_knowledge(crew, crew.embedder):
        yield _KNOWLEDGE
    local = all(isinstance(agent.llm, KVMemLLM) for agent in crew.agents)
    if crew.planning and crew.planning_llm is None and not local:
        yield "its tasks, for planning,", "give the crew planning_llm=llm"
    for agent in _agents(crew):
        name = f"agent {agent.role.strip()!r}"
        if _is_default(agent.llm):
            yield f"the prompts of {name}", "give it llm=llm"
        if _hosted_memory(agent.memory):
            yield f"the memory of {name}", _MEMORY
        if _hosted_knowledge(agent, getattr(agent, "embedder", None) or crew.embedder):
            yield f"the knowledge of {name}", f"give it {_EMBEDDER}"


def _is_default(llm: Any) -> bool:
    return getattr(llm, "model", llm) == DEFAULT_LLM_MODEL and not isinstance(llm, KVMemLLM)


def _hosted_memory(memory: Any) -> bool:
    memory = getattr(memory, "_memory", memory)  # a scope or a slice is a view of one
    return bool(memory) and (memory.embedder is None or _is_default(memory.llm))


def _hosted_knowledge(owner: Any, embedder: Any) -> bool:
    if owner.knowledge is None:  # an agent's sources are embedded just after this check
        return bool(owner.knowledge_sources) and _embeds_at_openai(embedder)
    storage = owner.knowledge.storage
    return isinstance(storage, KnowledgeStorage) and _embeds_at_openai(storage.embedder)


def _embeds_at_openai(embedder: Any) -> bool:
    """Without an embedder, CrewAI uses the process's RAG config, which is OpenAI's unless set."""
    config = get_active_rag_config()
    function = getattr(config and config.embedding_function, "_embedding_function", None)
    return not embedder and (config is None or type(function).__name__ == "OpenAIEmbeddingFunction")
