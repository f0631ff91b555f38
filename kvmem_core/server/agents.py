"""`engine.agents` for a server with several engines, which share one cache folder."""

import builtins
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from kvmem_core.engine.engine import Engine
from kvmem_core.errors import UnknownAgentError
from kvmem_core.types import AgentInfo

# Each engine's memory may hold an agent, so these must reach them all.
_ON_EVERY_ENGINE = ("delete", "evict", "pin", "unpin")


class AllAgents:
    """The methods of `engine.agents`. Those that need one model use `chosen`."""

    def __init__(self, engines: Sequence[Engine], chosen: Engine) -> None:
        self._engines = engines
        self._chosen = chosen

    def list(self, *, namespace: str | None, id: str | None = None) -> builtins.list[AgentInfo]:
        """List each agent once, most recently used first. None matches every namespace."""
        infos = [info for engine in self._engines for info in engine.agents._list(namespace, id)]
        found: dict[tuple[str, str], AgentInfo] = {}
        for info in sorted(infos, key=lambda i: (-i.last_used, -i.memory_bytes, i.tier == "cold")):
            if (latest := found.setdefault((info.namespace, info.id), info)) is not info:
                memory = latest.memory_bytes + info.memory_bytes
                found[info.namespace, info.id] = dataclasses.replace(latest, memory_bytes=memory)
        return [*found.values()]

    def get(self, id: str, *, namespace: str) -> AgentInfo:
        found = self.list(namespace=namespace, id=id)
        return found[0] if found else self._chosen.agents.get(id, namespace=namespace)

    def __getattr__(self, action: str) -> Callable[..., Any]:
        if action not in _ON_EVERY_ENGINE:
            return getattr(self._chosen.agents, action)

        def everywhere(id: str, *, namespace: str) -> None:
            unknown = []
            for engine in self._engines:
                try:
                    getattr(engine.agents, action)(id, namespace=namespace)
                except UnknownAgentError as error:
                    unknown.append(error)
            if len(unknown) == len(self._engines):
                raise unknown[0]

        return everywhere
