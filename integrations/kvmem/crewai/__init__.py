"""kvmem as a CrewAI LLM."""

from kvmem._adapter import needs_extra

with needs_extra("crewai"):
    from kvmem.crewai._embedder import local_embedder
    from kvmem.crewai._llm import KVMemLLM
    from kvmem.crewai._register import register

register()

__all__ = ["KVMemLLM", "local_embedder"]
