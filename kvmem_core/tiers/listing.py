"""Describing agents by what memory and the store know of them together.

This runs off the worker, so that a long step holds up no listing. It changes nothing, and copies
each collection in one call, which the interpreter does not interrupt.
"""

import dataclasses

from kvmem_core.cache.pages import Pages
from kvmem_core.tiers.agent import ResidentAgent
from kvmem_core.types import AgentInfo


def describe(
    pages: Pages, agent: ResidentAgent, stored: AgentInfo | None, model: str
) -> AgentInfo | None:
    """Update the store's entry for an agent. None if it has a cache in neither place."""
    latest = agent.latest
    if not latest or not (agent.pages or stored):
        return stored
    info = stored or AgentInfo(agent.name.agent, agent.name.namespace, "hot", 0, 0, 0)
    if latest.branch.last_used >= info.last_used:
        branches = list(agent.branches.values()) or [latest]
        lengths = [len(resident.branch.tokens) for resident in branches]
        if info.branches > len(branches):  # the longest may be on disk only
            lengths.append(info.tokens)
        info = dataclasses.replace(
            info,
            tokens=max(lengths),
            last_used=latest.branch.last_used,
            branches=max(len(branches), info.branches),
            model=model,
            reason=agent.reason or info.reason,
            label=latest.branch.label,
        )
    needed = map(pages.index.get, latest.needs)
    hot = bool(agent.pages) and all(page and page.ready for page in needed)
    return dataclasses.replace(info, tier="hot" if hot else "warm", memory_bytes=agent.memory_bytes)
