"""The agents that memory knows, kept in step with the catalog, and the order of their eviction."""

import collections
import contextlib
import dataclasses
import hashlib
import math
import time
from collections.abc import Collection, Iterator, Mapping
from sqlite3 import Connection
from typing import Any

from kvmem_core.cache.branch import RECENT, Branch, Name, message_digests
from kvmem_core.cache.keys import Entries, root_id
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.pool import Page
from kvmem_core.errors import StorageError
from kvmem_core.store import catalog, index
from kvmem_core.store.models import ModelRecord, find_tag
from kvmem_core.store.store import Store
from kvmem_core.tiers import explain
from kvmem_core.tiers.agent import Agent, Held, Lookup
from kvmem_core.types import AgentInfo, Tier

MAX_WARM_AGENTS = 256
MAX_WARM_BRANCHES = 1024
_REMEMBERED_ERASURES = 4096


class Residents:
    def __init__(
        self, pages: Pages, store: Store, model: ModelRecord, share_prefixes: bool
    ) -> None:
        self._pages = pages
        self._store = store
        self._share_prefixes = share_prefixes
        self._model_name = model.name
        self.tag = model.own_tag
        with contextlib.suppress(StorageError), store.database.reading() as sql:
            self.tag = find_tag(sql, model)
        self.agents: collections.OrderedDict[Name, Agent] = collections.OrderedDict()  # by recency
        # By branch id, least recent first: those with pages, and those with none.
        self._hot: collections.OrderedDict[str, Held] = collections.OrderedDict()
        self._warm: collections.OrderedDict[str, Held] = collections.OrderedDict()
        self._erased_at: dict[int, float] = {}  # by the digest of a name

    def get(self, name: Name, branches: int = RECENT) -> Agent:
        """Return an agent with its latest branches, as the catalog has them. -1 means all."""
        return self.look_up(name, [], time.monotonic(), branches)[0]

    def look_up(
        self, name: Name, messages: list[dict[str, Any]], asked_at: float, branches: int = RECENT
    ) -> tuple[Agent, Lookup]:
        """Return an agent with the branches that these messages may go on with."""
        lookup = Lookup(message_digests(name, self.tag, messages))
        if asked_at < self._erased_at.get(name.digest, -math.inf):
            return Agent(name, self.default_salt(name), erased=True), lookup
        try:
            with self._store.database.reading() as sql:
                known = self.agents.get(name)
                if known and catalog.erased_since(sql, name, known.erasure):  # by another engine
                    self.forget(name)
                agent = self._agent(name)
                self._refresh(sql, agent, lookup, branches)
        except StorageError:  # what memory knows is still right
            agent, lookup.loss = self._agent(name), explain.UNREADABLE
        return agent, lookup

    def needs(self, branch: Branch) -> Entries:
        return branch.chain().entries(self._pages.spec, len(branch.tokens))

    def root(self, agent: Agent) -> bytes:
        return root_id(self.tag, agent.name.namespace, agent.salt)

    def default_salt(self, name: Name) -> str:
        return "" if self._share_prefixes else hashlib.sha256(name.agent.encode()).hexdigest()

    def commit(self, held: Held, replaced: list[Branch], *, used: bool) -> None:
        """Add a turn's branch in place of those that it continues."""
        agent, id = held.agent, held.branch.id
        older = [agent.held[branch.id] for branch in replaced]
        held.unsaved = bool(self._store.folder)  # else its pages have nowhere to go
        held.replaces = {i for old in older for i in (old.branch.id, *old.replaces)} - {id}
        self._add(held, older)
        agent.seen, agent.other_model = True, False
        if used:
            self.touch(held)

    def hot(self, id: str) -> Held | None:
        return self._hot.get(id)

    def touch(self, held: Held) -> None:
        """Make a branch the last to be evicted."""
        if held.branch.id in self._hot:
            self._hot.move_to_end(held.branch.id)

    def load(self, held: Held, pages: Mapping[bytes, Page]) -> None:
        """Give a branch one reference to each of these pages."""
        self._pages.release(held.agent.lose(held, pages.keys() & held.pages.keys()))
        held.agent.gain(held, pages)
        self._file(held)

    def evict(self, held: Held, keep: Entries | None = None) -> None:
        self._pages.release(held.agent.lose(held, held.pages.keys() - (keep or {}).keys()))
        self._file(held)

    def drop_failed(self) -> None:
        """Let go of the pages that were prefetched in vain."""
        for held in list(self._hot.values()):
            if any(page.failure for page in held.pages.values()):
                self.evict(held, {key: 0 for key, page in held.pages.items() if not page.failure})

    def victim(self, spare: Collection[str], *, unsaved: bool) -> Held | None:
        """Return the branch to evict next: the least recent that may go."""
        # With no disk an eviction is for good, so those that were never resumed go first.
        for only_new in (False,) if self._store.folder else (True, False):
            for id, held in self._hot.items():
                kept = held.agent.pinned or id in spare or (held.unsaved and not unsaved)
                if not kept and not (only_new and held.branch.resumed):
                    return held
        return None

    def pinned_pages(self) -> Iterator[Page]:
        for agent in self.agents.values():
            if agent.pinned:
                yield from agent.pages

    def forget(self, name: Name) -> None:
        if agent := self.agents.pop(name, None):
            agent.erased, agent.latest = True, None
            for held in list(agent.held.values()):
                self._drop(held)

    def erase(self, name: Name, *, done: bool) -> None:
        """Forget an agent, and keep nothing of the turns that are asked for until it is `done`."""
        self.forget(name)
        self._erased_at.pop(name.digest, None)
        self._erased_at[name.digest] = time.monotonic() if done else math.inf
        if len(self._erased_at) > _REMEMBERED_ERASURES:
            del self._erased_at[next(iter(self._erased_at))]

    def describe(
        self, names: list[Name], stored: Mapping[Name, AgentInfo]
    ) -> dict[Name, AgentInfo]:
        """Add what memory knows of these agents to the catalog's entries."""
        agents = [self.agents[name] for name in names if name in self.agents]
        with contextlib.suppress(StorageError), self._store.database.reading() as sql:
            for agent in agents:
                if agent.name not in stored and catalog.erased_since(
                    sql, agent.name, agent.erasure
                ):
                    self.forget(agent.name)
        found = {agent.name: self._describe(agent, stored.get(agent.name)) for agent in agents}
        return {name: info for name, info in found.items() if info}

    def _describe(self, agent: Agent, stored: AgentInfo | None) -> AgentInfo | None:
        latest = agent.latest
        if not latest or not (agent.pages or (stored and self._store.folder)):
            return None
        info = stored or AgentInfo(agent.name.agent, agent.name.namespace, "hot", 0, 0, 0)
        if latest.branch.last_used >= info.last_used:
            tokens = max(len(held.branch.tokens) for held in agent.held.values())
            info = dataclasses.replace(
                info,
                tokens=max(tokens, info.tokens * (info.branches > len(agent.held))),
                last_used=latest.branch.last_used,
                branches=max(len(agent.held), info.branches),
                model=self._model_name,
                reason=agent.reason or info.reason,
            )
        index = self._pages.index
        hot = agent.pages and latest.needs.keys() <= index.keys()
        if hot and self._pages.loading:
            hot = self._pages.loading.isdisjoint(map(index.__getitem__, latest.needs))
        tier: Tier = "hot" if hot else "warm"
        return dataclasses.replace(info, tier=tier, memory_bytes=agent.memory_bytes)

    def _agent(self, name: Name) -> Agent:
        if name not in self.agents:
            self._forget_some()
            self.agents[name] = Agent(name, self.default_salt(name))
        self.agents.move_to_end(name)
        return self.agents[name]

    def _refresh(self, sql: Connection, agent: Agent, lookup: Lookup, count: int) -> None:
        agent.erasure = catalog.erasure(sql, agent.name)
        if not (record := catalog.read_agent(sql, agent.name)):
            return
        agent.seen, agent.pinned = True, record.pinned
        if not agent.users:
            agent.salt = record.salt or self.default_salt(agent.name)
        recent = index.recent(sql, agent.name, count)
        for id, tag, last_used in [
            *reversed(recent),
            *index.matching(sql, agent.name, lookup.digests),
        ]:
            old = agent.held.get(id)
            if tag != self.tag or (old and (old.unsaved or old.branch.last_used >= last_used)):
                continue
            if branch := self._store.read_branch(sql, id):
                self._add(Held(agent, branch, self.needs(branch)), [old] if old else [])
            else:
                lookup.loss = explain.DAMAGED
        own = agent.latest.branch.last_used if agent.latest else 0
        agent.other_model = bool(recent) and recent[0].tag != self.tag and recent[0].last_used > own
        if index.was_evicted(sql, lookup.digests[agent.shared_messages(lookup.digests) :]):
            lookup.loss, lookup.resumes = explain.DROPPED, True

    def _add(self, held: Held, older: list[Held]) -> None:
        index, agent = self._pages.index, held.agent
        keys = held.branch.entries.keys() & index.keys()
        agent.gain(held, {key: self._pages.hold(index[key]) for key in keys})
        agent.held.pop(held.branch.id, None)
        agent.add(held)
        self._file(held)  # in the place of its older version
        for old in older:
            self._drop(old)

    def _drop(self, held: Held) -> None:
        self._pages.release(held.agent.lose(held, list(held.pages)))
        held.unsaved = False
        held.agent.remove(held)
        for queue in (self._hot, self._warm):
            if queue.get(held.branch.id) is held:
                del queue[held.branch.id]

    def _file(self, held: Held) -> None:
        """Queue a branch as hot or warm. The oldest warm ones are left to the catalog."""
        id = held.branch.id
        if held.agent.held.get(id) is not held:
            return
        (self._warm if held.pages else self._hot).pop(id, None)
        (self._hot if held.pages else self._warm)[id] = held
        if len(self._warm) > MAX_WARM_BRANCHES:
            self._drop(next(iter(self._warm.values())))

    def _forget_some(self) -> None:
        """Turn warm agents cold, so that many agents take no more memory than a few."""
        if len(self.agents) >= MAX_WARM_AGENTS and len(self.agents) % 32 == 0:
            warm = [a for a in self.agents.values() if not (a.users or a.pages)]
            for agent in warm[: -MAX_WARM_AGENTS // 2]:
                del self.agents[agent.name]
                for held in list(agent.held.values()):
                    self._drop(held)
