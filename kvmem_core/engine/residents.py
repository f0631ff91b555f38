"""The agents that memory knows: hot ones hold their pages, warm ones only their branches."""

import collections
import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvmem_core.cache.branch import Branch, Name, continued, surplus
from kvmem_core.cache.keys import Chain, Entries, root_id
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.pool import Page
from kvmem_core.errors import StorageError
from kvmem_core.store import catalog
from kvmem_core.store.store import Store

MAX_WARM_AGENTS = 256


@dataclass(eq=False)
class Held:
    """A branch, and one reference to each of its pages that is in memory."""

    branch: Branch
    pages: dict[bytes, Page] = field(default_factory=dict)
    unsaved: bool = False
    replaces: set[str] = field(default_factory=set)  # stored branches to delete with its save


@dataclass(eq=False)
class Agent:
    name: Name
    salt: str = ""
    pinned: bool = False
    reason: str = ""
    seen: bool = False  # it has had a turn, even if nothing is left of it
    other_model: bool = False  # its latest stored turn ran on another model
    users: int = 0  # requests in flight
    held: dict[str, Held] = field(default_factory=dict)

    @property
    def branches(self) -> list[Branch]:
        """Oldest first."""
        return sorted((held.branch for held in self.held.values()), key=lambda b: b.last_used)

    @property
    def unsaved(self) -> bool:
        return any(held.unsaved for held in self.held.values())

    def pages(self) -> Iterator[Page]:
        for held in self.held.values():
            yield from held.pages.values()


class Residents:
    def __init__(self, pages: Pages, store: Store, tag: str, share_prefixes: bool) -> None:
        self._pages = pages
        self._store = store
        self._share_prefixes = share_prefixes
        self.tag = tag
        self.agents: collections.OrderedDict[Name, Agent] = collections.OrderedDict()  # by recency

    def get(self, name: Name) -> Agent:
        """Brought up to date with the catalog, which other processes write too."""
        agent = self.agents.get(name)
        if agent is None:
            self._forget_some()
            agent = self.agents[name] = Agent(name, self._default_salt(name))
        self.agents.move_to_end(name)
        if not agent.unsaved:
            with contextlib.suppress(StorageError):  # what memory knows is still right
                self._refresh(agent)
        return agent

    def root(self, agent: Agent) -> bytes:
        return root_id(self.tag, agent.name.namespace, agent.salt)

    def resume_entries(self, branch: Branch) -> Entries:
        """What the branch's next turn will need, as opposed to its older checkpoints."""
        if self._pages.spec.rewinds:
            return branch.entries
        chain = Chain(root_id(branch.tag, branch.name.namespace, branch.salt), branch.tokens)
        return chain.entries(self._pages.spec, len(chain))

    def is_hot(self, branch: Branch) -> bool:
        pages = map(self._pages.index.get, self.resume_entries(branch))
        return all(page and page.status == "ready" for page in pages)

    def commit(self, agent: Agent, branch: Branch, *, used: bool) -> Held:
        """Add a turn's branch in place of those that it continues, or pushes out."""
        held = self._hold(branch)
        held.unsaved = True
        others = [other for other in agent.branches if other.id != branch.id]
        gone = continued(others, branch.tokens)
        gone += surplus([*(other for other in others if other not in gone), branch])
        for id in {branch.id, *(other.id for other in gone)} & agent.held.keys():
            held.replaces |= {id, *agent.held[id].replaces} - {branch.id}
            self._drop(agent, id)
        agent.held[branch.id] = held
        agent.seen, agent.other_model = True, False
        if used:
            self.agents.move_to_end(agent.name)
        return held

    def evict(self, held: Held, keep: Entries | None = None) -> None:
        gone = [key for key in held.pages if key not in (keep or ())]
        self._pages.release([held.pages.pop(key) for key in gone])

    def evictable(self, spare: Agent | None = None) -> Iterator[Held]:
        """Least recent first."""
        for agent in self.agents.values():
            if not agent.pinned and agent is not spare:
                with_pages = (held for held in agent.held.values() if held.pages)
                yield from sorted(with_pages, key=lambda held: held.branch.last_used)

    def forget(self, name: Name) -> None:
        if agent := self.agents.pop(name, None):
            for id in list(agent.held):
                self._drop(agent, id)

    def knows(self, agent: Agent) -> bool:
        """False once the agent has been deleted."""
        return self.agents.get(agent.name) is agent

    def _default_salt(self, name: Name) -> str:
        return "" if self._share_prefixes else hashlib.sha256(name.agent.encode()).hexdigest()

    def _hold(self, branch: Branch) -> Held:
        index = self._pages.index
        return Held(branch, {k: self._pages.hold(index[k]) for k in branch.entries if k in index})

    def _drop(self, agent: Agent, id: str) -> None:
        held = agent.held.pop(id)
        held.unsaved = False
        self.evict(held)

    def _refresh(self, agent: Agent) -> None:
        with self._store.database.reading() as sql:
            if not (record := catalog.read_agent(sql, agent.name)):
                return
            newer = [
                catalog.read_branch(sql, id)
                for id, (tag, last_used) in record.versions.items()
                if tag == self.tag
                and (id not in agent.held or agent.held[id].branch.last_used < last_used)
            ]
        tags = [tag for tag, _ in record.versions.values()]
        agent.seen, agent.pinned = True, record.pinned
        agent.other_model = bool(tags) and tags[-1] != self.tag
        if not agent.users:
            agent.salt = record.salt or self._default_salt(agent.name)
        for branch in newer:
            held = self._hold(branch)
            if branch.id in agent.held:
                self._drop(agent, branch.id)
            agent.held[branch.id] = held

    def _forget_some(self) -> None:
        """Warm agents turn cold, so that many agents take no more memory than a few."""
        if len(self.agents) >= MAX_WARM_AGENTS and len(self.agents) % 32 == 0:
            warm = [
                agent.name
                for agent in self.agents.values()
                if not (agent.users or agent.unsaved or any(agent.pages()))
            ]
            for name in warm[: -MAX_WARM_AGENTS // 2]:
                self.forget(name)
