"""The places where CrewAI chooses a provider itself and has no hook for a new one."""

from typing import Any

from crewai import Crew
from crewai.agents.agent_builder import base_agent
from crewai.utilities.converter import Converter

from kvmem.crewai._llm import KVMemLLM


class _JsonConversion:
    """All that a `Converter` asks of the instructor library, which does not know kvmem."""

    def __init__(self, converter: Converter) -> None:
        self._converter = converter

    def to_json(self) -> str:
        converter = self._converter
        value = converter.llm.call(converter._build_messages(), response_model=converter.model)
        return value.model_dump_json()


def register() -> None:
    """Other LLMs behave as before."""
    base_agent._LLM_TYPE_REGISTRY["kvmem"] = "kvmem.crewai.KVMemLLM"  # restores checkpoints
    _convert_json_locally()
    _plan_locally()


def _convert_json_locally() -> None:
    original = Converter._create_instructor

    def create_instructor(self: Converter) -> Any:
        return _JsonConversion(self) if isinstance(self.llm, KVMemLLM) else original(self)

    Converter._create_instructor = create_instructor  # type: ignore[method-assign]


def _plan_locally() -> None:
    """With no `planning_llm`, a crew sends its tasks to OpenAI, whatever its agents use."""
    original = Crew._handle_crew_planning

    def plan(self: Crew) -> None:
        llms = [agent.llm for agent in self.agents]
        if self.planning_llm is None and llms and all(isinstance(m, KVMemLLM) for m in llms):
            self.planning_llm = llms[0]
        original(self)

    Crew._handle_crew_planning = plan  # type: ignore[method-assign]
