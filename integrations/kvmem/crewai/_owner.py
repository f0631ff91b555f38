"""Which crew or agent a memory or a knowledge store works for. CrewAI does not tell them."""

import traceback
from typing import Any

from crewai import Crew, Flow
from crewai.agents.agent_builder.base_agent import BaseAgent
from crewai.lite_agent import LiteAgent

from kvmem.crewai._llm import KVMemLLM


def current_owner() -> Any:
    """Return the innermost crew or agent whose method is running on this thread, if any."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_varnames[:1] != ("self",):
            continue
        candidate = frame.f_locals.get("self")
        if isinstance(candidate, Crew | BaseAgent | LiteAgent):
            return candidate
        # A flow that a user wrote may run any crews. CrewAI's own, such as an agent's executor,
        # work for their caller.
        if isinstance(candidate, Flow) and not type(candidate).__module__.startswith("crewai."):
            return None
    return None


def agents_of(crew: Crew) -> list[Any]:
    agents = [*crew.agents, *(task.agent for task in crew.tasks), crew.manager_agent]
    return [agent for agent in agents if agent is not None]


def kvmem_llm_of(owner: Any) -> KVMemLLM | None:
    """Return the first kvmem LLM of a crew or an agent."""
    return next((llm for llm in _llms_of(owner) if isinstance(llm, KVMemLLM)), None)


def runs_elsewhere(owner: Any) -> bool:
    """Whether the user put this crew or agent wholly on other LLMs. It keeps CrewAI's defaults."""
    llms = _llms_of(owner)
    return bool(llms) and not any(isinstance(llm, KVMemLLM) for llm in llms)


def _llms_of(owner: Any) -> list[Any]:
    if isinstance(owner, Crew):
        llms = [*(agent.llm for agent in agents_of(owner)), owner.manager_llm]
    else:
        llms = [getattr(owner, "llm", None)]
    return [llm for llm in llms if llm is not None]
