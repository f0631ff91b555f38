"""`engine.agents`: seeing, moving and erasing agents, in memory and on disk together."""

import builtins
import dataclasses
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.messages import arguments_for
from kvmem_core.cache.naming import Name, scoped_agent
from kvmem_core.engine import saving
from kvmem_core.engine.worker import Worker
from kvmem_core.errors import CapacityError, StorageError, UnknownAgentError
from kvmem_core.options import check_name
from kvmem_core.store import archive
from kvmem_core.types import AgentInfo, Reply

if TYPE_CHECKING:
    from kvmem_core.engine.core import Core

_POLL_SECONDS = 0.002


class Agents:
    """An engine's agents. Every method takes a `namespace`, which defaults to the engine's."""

    def __init__(self, worker: Worker, namespace: str, prime: Callable[..., Reply]) -> None:
        self._worker = worker
        self._store = worker.store
        self._namespace = namespace
        self._prime = prime

    def list(self, *, namespace: str | None = None) -> builtins.list[AgentInfo]:
        """Return the agents that have a cache, most recently used first."""
        return find_agents(self._worker, self._space(namespace), None)

    def get(self, id: str, *, namespace: str | None = None) -> AgentInfo:
        """Describe one agent. Here as elsewhere, an unknown one raises InvalidRequestError."""
        name = self._name(id, namespace)
        if not (found := find_agents(self._worker, *name)):
            raise UnknownAgentError.of(name)
        return found[0]

    def delete(self, id: str, *, namespace: str | None = None) -> None:
        """Erase its text and its own pages, in every tier. A running request stores nothing."""
        name = self._name(id, namespace)
        worker = self._worker

        def forget(core: "Core") -> bool:
            core.forget(name)
            return core.tiers.keeper.begin_erasing(name)

        def erase() -> bool:
            known = worker.call(forget)
            try:
                known |= self._store.delete(name)
                return worker.shared.erase(name, known) if worker.shared else known
            finally:
                worker.call(lambda core: core.tiers.keeper.end_erasing(name))
                worker.open_core().preparer.chat.forget_text()

        # On a thread of ours, so that Ctrl-C cannot leave it half done.
        if not worker.offload(erase):
            raise UnknownAgentError.of(name)

    def fork(self, id: str, new_id: str, *, namespace: str | None = None) -> AgentInfo:
        """Make a new agent with the same conversations. No page is copied."""
        name = self._name(id, namespace)
        new = self._name(new_id, namespace)
        saving.save(self._worker, name)
        self._worker.offload(lambda: self._store.fork(name, new))
        self._merge(new, only_if_hot=True)  # its pages in memory must outlive the original's
        return self.get(new_id, namespace=namespace)

    def export(
        self, id: str, path: str | os.PathLike[str], *, namespace: str | None = None
    ) -> None:
        """Write an agent's conversations and their caches to one safetensors file."""
        name = self._name(id, namespace)
        tag = self._worker.open_core().tiers.tag
        saving.save(self._worker, name)
        self._worker.offload(lambda: archive.export(self._store, name, Path(path), tag))

    def import_(
        self, path: str | os.PathLike[str], *, id: str | None = None, namespace: str | None = None
    ) -> AgentInfo:
        """Add an exported agent, under its own id or `id`. That id must be free."""
        space = self._space(namespace)
        new_id = None if id is None else check_name("agent", id)
        saving.save(self._worker, None)
        model = self._worker.open_core().tiers.model
        add = functools.partial(archive.import_, self._store, Path(path), space, new_id, model)
        return self.get(self._worker.offload(add).agent, namespace=space)

    def prefetch(self, id: str, *, namespace: str | None = None) -> None:
        """Load its latest conversation into memory. Other requests go on meanwhile."""
        name = self._existing(id, namespace)
        self._merge(name)
        while (pages := self._worker.call(lambda core: core.tiers.prefetch(name))) == "wait":
            time.sleep(_POLL_SECONDS)
        if isinstance(pages, str):
            raise CapacityError(f"agent {id!r} does not fit in memory_budget at the moment")
        while not all(page.ready or page.failure is not None for page in pages):
            self._worker.check_open()
            time.sleep(_POLL_SECONDS)
        if causes := [page.failure for page in pages if page.failure]:
            raise StorageError(f"agent {id!r} was not loaded: {max(causes)}")

    def evict(self, id: str, *, namespace: str | None = None) -> None:
        """Save it, and free its memory. Pages that other agents hold stay."""
        name = self._existing(id, namespace)
        saving.save(self._worker, name)
        self._worker.call(lambda core: core.tiers.keeper.evict(name))

    def pin(self, id: str, *, namespace: str | None = None) -> None:
        """Keep it from eviction, on the disk and in any memory that it is loaded into."""
        self._set_pinned(self._name(id, namespace), True)

    def unpin(self, id: str, *, namespace: str | None = None) -> None:
        """Let it be evicted again."""
        self._set_pinned(self._name(id, namespace), False)

    def rebuild(self, id: str, *, namespace: str | None = None) -> AgentInfo:
        """Compute its stored conversations under this model, and drop other models' caches."""
        name = self._name(id, namespace)
        tag = self._worker.open_core().tiers.tag
        saving.save(self._worker, name)
        branches = self._worker.offload(lambda: self._store.branches(name))
        if not branches:
            raise UnknownAgentError.of(name)
        for branch in branches:
            self._prime(branch.messages, **_options_of(branch), agent=id, namespace=name.namespace)
        saving.save(self._worker, name)
        others = [branch.id for branch in branches if branch.tag != tag]
        self._worker.offload(lambda: self._store.drop_branches(name, others))
        return self.get(id, namespace=namespace)

    def _space(self, namespace: str | None) -> str:
        return check_name("namespace", namespace or self._namespace)

    def _name(self, id: str, namespace: str | None) -> Name:
        return Name(self._space(namespace), check_name("agent", id))

    def _existing(self, id: str, namespace: str | None) -> Name:
        return Name(self.get(id, namespace=namespace).namespace, id)

    def _merge(self, name: Name, *, only_if_hot: bool = False) -> None:
        """Tell memory of the agent's stored branches."""
        tiers = self._worker.open_core().tiers
        found = self._worker.offload(lambda: self._store.look_up(name, tiers.tag, count=-1))
        self._worker.call(lambda _: tiers.keeper.merge(name, found, only_if_hot=only_if_hot))

    def _set_pinned(self, name: Name, pinned: bool) -> None:
        saving.save(self._worker, name)
        self._worker.offload(lambda: self._store.pin(name, pinned))
        self._worker.call(lambda core: core.tiers.keeper.set_pinned(name, pinned))


def find_agents(worker: Worker, namespace: str | None, id: str | None) -> list[AgentInfo]:
    """List agents without waiting for the model's step. None matches every namespace or id."""
    core = worker.open_core()
    keeper = core.tiers.keeper
    found, erased = worker.offload(lambda: keeper.list_agents(namespace, id))
    if erased:
        worker.call(lambda _: keeper.forget_erased(erased))
    for index, info in enumerate(found if core.advisor.advice else ()):
        if advice := core.advisor.advice.get(Name(info.namespace, info.id)):
            found[index] = dataclasses.replace(info, advice=advice)
    return found


def _options_of(branch: Branch) -> dict[str, Any]:
    """Return the request options that render a stored conversation as its next turn will."""
    options = arguments_for(branch.messages, branch.rendering)
    agent = branch.name.agent
    if scoped_agent(agent, options.get("user"), options.get("cache_salt")) != agent:
        options |= {"user": None, "cache_salt": None}  # it was forked under a plain id
    return options
