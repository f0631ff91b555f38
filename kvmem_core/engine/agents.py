"""`engine.agents`: seeing, moving and erasing agents, in memory and on disk together."""

import builtins
import contextlib
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from kvmem_core.cache.naming import Name, scoped_agent
from kvmem_core.engine.worker import Worker
from kvmem_core.errors import CapacityError, StorageError
from kvmem_core.options import check_name
from kvmem_core.store import agents as stored
from kvmem_core.store import archive
from kvmem_core.types import AgentInfo, Reply

if TYPE_CHECKING:
    from kvmem_core.engine.core import Core

_POLL_SECONDS = 0.002
_LISTED_AT_ONCE = 64  # between two steps


class Agents:
    """An engine's agents. Every method takes a `namespace`, which defaults to the engine's."""

    def __init__(self, worker: Worker, namespace: str, prime: Callable[..., Reply]) -> None:
        self._worker = worker
        self._store = worker.store
        self._namespace = namespace
        self._prime = prime

    def list(self, *, namespace: str | None = None) -> builtins.list[AgentInfo]:
        """Return the agents that have a cache, most recently used first."""
        return self._list(check_name("namespace", namespace or self._namespace), None)

    def get(self, id: str, *, namespace: str | None = None) -> AgentInfo:
        """Describe one agent. Here as elsewhere, an unknown one raises InvalidRequestError."""
        name = self._name(id, namespace)
        if not (found := self._list(*name)):
            raise stored.unknown(name)
        return found[0]

    def delete(self, id: str, *, namespace: str | None = None) -> None:
        """Erase its text and its own pages, in every tier. A running request stores nothing."""
        name, worker = self._name(id, namespace), self._worker

        def forget(core: "Core") -> bool:
            agent = core.tiers.residents.agents.get(name)
            known = bool(agent and agent.pages)
            core.idle.cancel(name)
            core.tiers.erase(name, done=False)
            return known

        def erase() -> bool:
            known = worker.call(forget)
            try:
                known |= stored.delete(self._store, name)
                return worker.shared.erase(name, known) if worker.shared else known
            finally:
                worker.call(lambda core: core.tiers.erase(name, done=True))

        if not worker.offload(erase):
            raise stored.unknown(name)

    def fork(self, id: str, new_id: str, *, namespace: str | None = None) -> AgentInfo:
        """Make a new agent with the same conversations. No page is copied."""
        name, new = self._name(id, namespace), self._name(new_id, namespace)
        self._save(name)
        self._worker.offload(lambda: stored.fork(self._store, name, new))
        return self._adopt(new)

    def export(
        self, id: str, path: str | os.PathLike[str], *, namespace: str | None = None
    ) -> None:
        """Write an agent's conversations and their caches to one safetensors file."""
        name, tag = self._name(id, namespace), self._worker.open_core().tiers.residents.tag
        self._save(name)
        self._worker.offload(lambda: archive.export(self._store, name, Path(path), tag))

    def import_(
        self, path: str | os.PathLike[str], *, id: str | None = None, namespace: str | None = None
    ) -> AgentInfo:
        """Add an exported agent, under its own id or `id`. That id must be free."""
        space = check_name("namespace", namespace or self._namespace)
        new_id = None if id is None else check_name("agent", id)
        self._save(None)
        model = self._worker.open_core().tiers.model
        add = functools.partial(archive.import_, self._store, Path(path), space, new_id, model)
        return self._adopt(self._worker.offload(add))

    def prefetch(self, id: str, *, namespace: str | None = None) -> None:
        """Load its latest conversation into memory. Other requests go on meanwhile."""
        name = self._existing(id, namespace)
        for _ in range(3):  # compaction may move a page, and a damaged one is then left out
            while (pages := self._worker.call(lambda core: core.tiers.prefetch(name))) == "wait":
                time.sleep(_POLL_SECONDS)
            if isinstance(pages, str):
                raise CapacityError(f"agent {id!r} does not fit in memory_budget at the moment")
            while not all(page.ready or page.failure for page in pages):
                self._worker.check_open()
                time.sleep(_POLL_SECONDS)
            if not (causes := [page.failure.cause for page in pages if page.failure]):
                return
        raise StorageError(f"agent {id!r} was not loaded: {max(causes)}")

    def evict(self, id: str, *, namespace: str | None = None) -> None:
        """Save it, and free its memory. Pages that other agents hold stay."""
        name = self._existing(id, namespace)
        self._save(name)

        def evict(core: "Core") -> None:
            for held in list(core.tiers.residents.get(name).held.values()):
                if not held.unsaved:
                    core.tiers.residents.evict(held)

        self._worker.call(evict)

    def pin(self, id: str, *, namespace: str | None = None) -> None:
        """Exempt it from eviction, from the disk and from any memory that it is loaded into."""
        self._set_pinned(self._name(id, namespace), True)

    def unpin(self, id: str, *, namespace: str | None = None) -> None:
        """Let it be evicted again."""
        self._set_pinned(self._name(id, namespace), False)

    def rebuild(self, id: str, *, namespace: str | None = None) -> AgentInfo:
        """Compute its stored conversations under this model, and drop other models' caches."""
        name, tag = self._name(id, namespace), self._worker.open_core().tiers.residents.tag
        self._save(name)
        branches = self._worker.offload(lambda: stored.branches(self._store, name))
        for branch in branches:
            options = dict(branch.rendering)
            if scoped_agent(id, options.get("user"), options.get("cache_salt")) != id:
                options |= {"user": None, "cache_salt": None}  # it was forked under a plain id
            self._prime(branch.messages, **options, agent=id, namespace=name.namespace)
        self._save(name)
        others = [branch.id for branch in branches if branch.tag != tag]
        self._worker.offload(lambda: stored.drop_branches(self._store, others))
        return self.get(id, namespace=namespace)

    def _name(self, id: str, namespace: str | None) -> Name:
        return Name(check_name("namespace", namespace or self._namespace), check_name("agent", id))

    def _existing(self, id: str, namespace: str | None) -> Name:
        return Name(self.get(id, namespace=namespace).namespace, id)

    def _save(self, name: Name | None) -> None:
        self._worker.begin(lambda core, done: core.idle.drain(lambda: core.tiers.save(done, name)))

    def _adopt(self, name: Name) -> AgentInfo:
        def reload(core: "Core") -> None:
            core.tiers.residents.forget(name)  # an evicted namesake
            core.tiers.residents.get(name, -1)

        self._worker.call(reload)
        return self.get(name.agent, namespace=name.namespace)

    def _set_pinned(self, name: Name, pinned: bool) -> None:
        self._save(name)
        self._worker.offload(lambda: stored.pin(self._store, name, pinned))
        self._worker.call(lambda core: setattr(core.tiers.residents.get(name), "pinned", pinned))

    def _list(self, namespace: str | None, id: str | None) -> builtins.list[AgentInfo]:
        """Merge the catalog's agents with memory's. None matches everything."""
        worker, on_disk = self._worker, {}
        with contextlib.suppress(StorageError):
            found = worker.offload(lambda: stored.list_agents(self._store, namespace, id))
            on_disk = {Name(info.namespace, info.id): info for info in found}
        merged = dict(on_disk) if self._store.folder else {}
        residents = worker.open_core().tiers.residents
        names = worker.call(lambda _: builtins.list(residents.agents))
        names = [n for n in names if namespace in (None, n.namespace) and id in (None, n.agent)]
        for start in range(0, len(names), _LISTED_AT_ONCE):
            some = names[start : start + _LISTED_AT_ONCE]
            merged |= worker.call(lambda _: residents.describe(some, on_disk))  # noqa: B023
        return sorted(merged.values(), key=lambda info: -info.last_used)
