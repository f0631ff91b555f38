"""Two places where CrewAI chooses a provider by name and has no hook for a new one."""

from typing import Any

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
    original = Converter._create_instructor

    def create_instructor(self: Converter) -> Any:
        return _JsonConversion(self) if isinstance(self.llm, KVMemLLM) else original(self)

    Converter._create_instructor = create_instructor  # type: ignore[method-assign]
