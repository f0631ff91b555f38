"""`engine.agents`: seeing, moving and erasing agents, in memory and on disk together."""

import builtins
import dataclasses
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

from kvmem_core.cache.branch import Name
from kvmem_core.engine.tiers import bytes_of
from kvmem_core.engine.worker import Worker
from kvmem_core.errors import CapacityError, StorageError
from kvmem_core.options import check_name
from kvmem_core.store import agents as stored
from kvmem_core.store import archive
from kvmem_core.store.threads import settle
from kvmem_core.types import AgentInfo, Reply

if TYPE_CHECKING:
    from kvmem_core.engine.core import Core

_POLL_SECONDS = 0.002


class Agents:
    """Every method takes a `namespace`, which defaults to the engine's."""

    def __init__(self, worker: Worker, namespace: str, prime: Callable[..., Reply]) -> None:
        self._worker = worker
        self._store = worker.store
        self._namespace = namespace
        self._prime = prime

    def list(self, *, namespace: str | None = None) -> builtins.list[AgentInfo]:
        """Most recently used first."""
        return self._list(check_name("namespace", namespace or self._namespace), None)

    def get(self, id: str, *, namespace: str | None = None) -> AgentInfo:
        name = self._name(id, namespace)
        if not (found := self._list(*name)):
            raise stored.unknown(name)
        return found[0]

    def delete(self, id: str, *, namespace: str | None = None) -> None:
        """Erase its text and its own pages, in every tier. A running request stores nothing."""
        name = self._name(id, namespace)

        def start(core: "Core", done: "Future[bool]") -> None:
            known = bool(_in_memory(core, name.namespace, name.agent, []))
            core.residents.forget(name)
            core.saver.after_writes(
                lambda: stored.delete(self._store, name) or known,
                lambda outcome: settle(done, outcome.result),
            )

        known, shared = self._worker.begin(start), self._worker.shared
        if not (shared.erase(name, known) if shared else known):
            raise stored.unknown(name)

    def fork(self, id: str, new_id: str, *, namespace: str | None = None) -> AgentInfo:
        """A new agent with the same conversations. No page is copied."""
        name, new = self._name(id, namespace), self._name(new_id, namespace)
        self._flush()
        stored.fork(self._store, name, new)
        return self._adopt(new)

    def export(
        self, id: str, path: str | os.PathLike[str], *, namespace: str | None = None
    ) -> None:
        name = self._name(id, namespace)
        self._flush()
        archive.export(self._store, name, Path(path), self._worker.open_core().residents.tag)

    def import_(
        self, path: str | os.PathLike[str], *, id: str | None = None, namespace: str | None = None
    ) -> AgentInfo:
        """Add an exported agent, under its own id or `id`. That id must be free."""
        space = check_name("namespace", namespace or self._namespace)
        new_id = None if id is None else check_name("agent", id)
        self._flush()
        record = self._worker.open_core().record
        return self._adopt(archive.import_(self._store, Path(path), space, new_id, record))

    def prefetch(self, id: str, *, namespace: str | None = None) -> None:
        """Load its latest conversation into memory. Other requests go on meanwhile."""
        name = self._existing(id, namespace)

        def advance(core: "Core") -> bool:
            room = core.tiers.prefetch(name, core.scheduler.running)
            if room == "full":
                raise CapacityError(f"agent {id!r} does not fit in memory_budget at the moment")
            pages = core.residents.get(name).pages()
            return room == "ready" and all(page.status != "loading" for page in pages)

        while not self._worker.call(advance):
            time.sleep(_POLL_SECONDS)

    def evict(self, id: str, *, namespace: str | None = None) -> None:
        """Save it, and free its memory. Pages that other agents hold stay."""
        name = self._existing(id, namespace)
        self._flush()

        def evict(core: "Core") -> None:
            for held in core.residents.get(name).held.values():
                if not held.unsaved:
                    core.residents.evict(held)

        self._worker.call(evict)

    def pin(self, id: str, *, namespace: str | None = None) -> None:
        """Exempt it from eviction, from the disk and from any memory that it is loaded into."""
        self._set_pinned(self._name(id, namespace), True)

    def unpin(self, id: str, *, namespace: str | None = None) -> None:
        self._set_pinned(self._name(id, namespace), False)

    def rebuild(self, id: str, *, namespace: str | None = None) -> AgentInfo:
        """Compute its stored conversations under this model, and drop other models' caches."""
        name = self._name(id, namespace)
        self._flush()
        branches = stored.branches(self._store, name)
        for branch in branches:
            self._prime(branch.messages, **branch.rendering, agent=id, namespace=name.namespace)
        self._flush()
        tag = self._worker.open_core().residents.tag
        stored.drop_branches(self._store, [branch.id for branch in branches if branch.tag != tag])
        return self.get(id, namespace=namespace)

    def _name(self, id: str, namespace: str | None) -> Name:
        return Name(check_name("namespace", namespace or self._namespace), check_name("agent", id))

    def _existing(self, id: str, namespace: str | None) -> Name:
        return Name(self.get(id, namespace=namespace).namespace, id)

    def _flush(self) -> None:
        self._worker.begin(lambda core, done: core.flush(done))

    def _adopt(self, name: Name) -> AgentInfo:
        def reload(core: "Core") -> None:
            core.residents.forget(name)  # an evicted namesake
            core.residents.get(name)

        self._worker.call(reload)
        return self.get(name.agent, namespace=name.namespace)

    def _set_pinned(self, name: Name, pinned: bool) -> None:
        self._flush()
        stored.pin(self._store, name, pinned)
        self._worker.call(lambda core: setattr(core.residents.get(name), "pinned", pinned))

    def _list(self, namespace: str | None, id: str | None) -> builtins.list[AgentInfo]:
        """None matches everything."""
        self._worker.check_open()
        try:
            on_disk = stored.list_agents(self._store, namespace, id)
        except StorageError:
            on_disk = []
        warm = self._worker.call(lambda core: _in_memory(core, namespace, id, on_disk))
        kept = on_disk if self._store.folder else []
        merged = {(info.namespace, info.id): info for info in (*kept, *warm)}
        return sorted(merged.values(), key=lambda info: -info.last_used)


def _in_memory(
    core: "Core", namespace: str | None, id: str | None, on_disk: list[AgentInfo]
) -> list[AgentInfo]:
    saved = {Name(info.namespace, info.id): info for info in on_disk}
    found = []
    for name, agent in core.residents.agents.items():
        wanted = namespace in (None, name.namespace) and id in (None, name.agent)
        if not wanted or not agent.held:
            continue
        branches, pages = agent.branches, set(agent.pages())
        if not pages and not (name in saved and core.store.folder):
            continue
        latest = branches[-1]
        info = saved.get(name) or AgentInfo(name.agent, name.namespace, "hot", 0, 0, 0)
        if latest.last_used >= info.last_used:
            info = dataclasses.replace(
                info,
                tokens=max(len(branch.tokens) for branch in branches),
                last_used=latest.last_used,
                branches=max(len(branches), info.branches),
                model=core.record.name,
                reason=agent.reason or info.reason,
            )
        hot = pages and core.residents.is_hot(latest)
        found.append(
            dataclasses.replace(info, tier="hot" if hot else "warm", memory_bytes=bytes_of(pages))
        )
    return found
