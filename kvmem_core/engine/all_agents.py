"""`engine.agents` for a server with several engines, which share one cache folder."""

import builtins
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from kvmem_core.cache.naming import Name
from kvmem_core.engine import saving
from kvmem_core.engine.agents import find_agents
from kvmem_core.engine.engine import Engine
from kvmem_core.errors import UnknownAgentError
from kvmem_core.types import AgentInfo


class AllAgents:
    """The methods of `engine.agents`. Those that need one model use the engine `chosen`.

    An engine sees another's turns only once they are on disk, so most methods save first.
    """

    def __init__(self, engines: Sequence[Engine], chosen: Engine) -> None:
        self._engines = engines
        self._chosen = chosen

    def list(self, *, namespace: str | None, id: str | None = None) -> builtins.list[AgentInfo]:
        """List each agent once, most recently used first. None matches every namespace."""
        each = [find_agents(engine._worker, namespace, id) for engine in self._engines]
        infos = [info for listed in each for info in listed]
        infos.sort(key=lambda info: (-info.last_used, -info.memory_bytes, info.tier == "cold"))
        found: dict[tuple[str, str], AgentInfo] = {}
        for info in infos:
            name = (info.namespace, info.id)
            if name in found:
                memory = found[name].memory_bytes + info.memory_bytes
                info = dataclasses.replace(found[name], memory_bytes=memory)
            found[name] = info
        return [*found.values()]

    def get(self, id: str, *, namespace: str) -> AgentInfo:
        found = self.list(namespace=namespace, id=id)
        return found[0] if found else self._chosen.agents.get(id, namespace=namespace)

    def delete(self, id: str, *, namespace: str) -> None:
        self._on_every_engine("delete", id, namespace)

    def evict(self, id: str, *, namespace: str) -> None:
        self._on_every_engine("evict", id, namespace)

    def pin(self, id: str, *, namespace: str) -> None:
        self._save(id, namespace)
        self._on_every_engine("pin", id, namespace)

    def unpin(self, id: str, *, namespace: str) -> None:
        self._on_every_engine("unpin", id, namespace)

    def fork(self, id: str, new_id: str, *, namespace: str) -> AgentInfo:
        self._save(id, namespace)
        self._save(new_id, namespace)  # so that an id in use is seen to be
        self._chosen.agents.fork(id, new_id, namespace=namespace)
        return self.get(new_id, namespace=namespace)

    def export(self, id: str, path: Path, *, namespace: str) -> None:
        self._save(id, namespace)
        self._chosen.agents.export(id, path, namespace=namespace)

    def import_(self, path: Path, *, id: str | None, namespace: str) -> AgentInfo:
        self._save(id, namespace)
        return self._chosen.agents.import_(path, id=id, namespace=namespace)

    def prefetch(self, id: str, *, namespace: str) -> None:
        self._chosen.agents.prefetch(id, namespace=namespace)

    def rebuild(self, id: str, *, namespace: str) -> AgentInfo:
        self._save(id, namespace)
        return self._chosen.agents.rebuild(id, namespace=namespace)

    def _save(self, id: str | None, namespace: str) -> None:
        """Save an agent's turns on the other engines. None saves every agent's."""
        for engine in self._engines:
            if engine is not self._chosen:
                saving.save(engine._worker, None if id is None else Name(namespace, id))

    def _on_every_engine(self, action: str, id: str, namespace: str) -> None:
        """Each engine's memory may hold the agent. It is unknown only if none knows it."""
        unknown = []
        for engine in self._engines:
            try:
                getattr(engine.agents, action)(id, namespace=namespace)
            except UnknownAgentError as error:
                unknown.append(error)
        if len(unknown) == len(self._engines):
            raise unknown[0]
