"""The places where CrewAI chooses a provider itself. Most have no hook for a new one."""

import logging
import os
from typing import Any

from crewai import Crew
from crewai.agents.agent_builder import base_agent
from crewai.hooks.dispatch import HookAborted, InterceptionPoint
from crewai.hooks.dispatch import register as register_hook
from crewai.utilities import llm_utils
from crewai.utilities.converter import Converter

import kvmem
from kvmem.crewai._knowledge import check_knowledge, keep_knowledge_local
from kvmem.crewai._llm import KVMemLLM, latest_llm
from kvmem.crewai._memory import check_memory, keep_memory_local
from kvmem.crewai._owner import agents_of, kvmem_llm_of

log = logging.getLogger("kvmem")

_MODEL_VARIABLES = ("MODEL", "MODEL_NAME", "OPENAI_MODEL_NAME")  # CrewAI's way to choose a default
_UNCHOSEN = "_kvmem_unchosen"  # a key in an LLM's private attributes, which its copies keep

_crewai_default_llm = llm_utils._llm_via_environment_or_fallback
_crewai_create_instructor = Converter._create_instructor
_crewai_plan = Crew._handle_crew_planning


def register() -> None:
    """Put kvmem in the place of CrewAI's defaults. What the user chose stays as it is."""
    base_agent._LLM_TYPE_REGISTRY["kvmem"] = "kvmem.crewai.KVMemLLM"  # restores checkpoints
    llm_utils._llm_via_environment_or_fallback = _default_llm
    Converter._create_instructor = _create_instructor  # type: ignore[method-assign, assignment]
    Crew._handle_crew_planning = _plan  # type: ignore[method-assign, assignment]
    _accept_images()
    keep_memory_local()
    keep_knowledge_local()
    register_hook(InterceptionPoint.EXECUTION_START, _before_kickoff)


def _accept_images() -> None:
    """CrewAI goes by a provider's name. For an unknown one, it offers a tool that reads base64."""
    try:
        from crewai_files.processing import constraints
    except ImportError:
        return
    images = constraints.ImageConstraints(max_size_bytes=32 << 20)
    constraints._PROVIDER_CONSTRAINTS_MAP["kvmem"] = constraints.ProviderConstraints(
        "kvmem", images
    )
    constraints.get_constraints_for_provider.cache_clear()


def _default_llm() -> Any:
    """Return the LLM of an agent, a `@human_feedback` or an evaluator that was given none."""
    if any(os.environ.get(name) for name in _MODEL_VARIABLES):
        return _crewai_default_llm()
    if local := latest_llm():
        log.warning("No llm= was given, so %s answers in place of CrewAI's default.", local.model)
        return local
    hosted: Any = _crewai_default_llm()
    hosted.__pydantic_private__[_UNCHOSEN] = True
    return hosted


class _JsonConversion:
    """All that a `Converter` asks of the instructor library, which does not know kvmem."""

    def __init__(self, converter: Converter) -> None:
        self._converter = converter

    def to_json(self) -> str:
        converter = self._converter
        value = converter.llm.call(converter._build_messages(), response_model=converter.model)
        return value.model_dump_json()


def _create_instructor(converter: Converter) -> Any:
    if isinstance(converter.llm, KVMemLLM):
        return _JsonConversion(converter)
    return _crewai_create_instructor(converter)


def _plan(crew: Crew) -> None:
    """With no `planning_llm`, CrewAI sends the tasks to OpenAI, whatever the agents use."""
    if crew.planning_llm is None:
        crew.planning_llm = kvmem_llm_of(crew)
    _crewai_plan(crew)


def _before_kickoff(context: Any) -> None:
    """Stop a crew on kvmem that would use a hosted default, or run without its memory."""
    crew = context.crew
    if crew is None or kvmem_llm_of(crew) is None:
        return
    try:
        check_memory(crew._memory)
        check_knowledge(crew.knowledge)
        for agent in agents_of(crew):
            _check_agent(agent)
    except kvmem.KVMemError as error:  # CrewAI ignores any other error from a hook
        raise HookAborted(str(error)) from error


def _check_agent(agent: Any) -> None:
    if _UNCHOSEN in (getattr(agent.llm, "__pydantic_private__", None) or {}):
        raise kvmem.InvalidRequestError(
            f"the agent {agent.role.strip()!r} has no LLM, and CrewAI's default would send the "
            "crew's text to OpenAI. Give it llm="
        )
    if isinstance(agent.llm, KVMemLLM):
        check_memory(agent.memory)
