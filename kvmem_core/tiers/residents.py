"""The agents and branches that memory knows, in the order of their last use."""

import collections
import math
import time
from collections.abc import Collection, Iterator, Mapping

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import Entries
from kvmem_core.cache.messages import options_of
from kvmem_core.cache.naming import Name, text_hash
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.pool import Page
from kvmem_core.store.store import Found
from kvmem_core.tiers.agent import ResidentAgent, ResidentBranch
from kvmem_core.tiers.guesses import Guesses

MAX_WARM_AGENTS = 256
MAX_WARM_BRANCHES = 1024
_REMEMBERED_ERASURES = 4096


class Residents:
    """It never reads the store. `merge` takes in what another thread has read."""

    def __init__(self, pages: Pages, tag: str, share_prefixes: bool) -> None:
        self.tag = tag
        self._pages = pages
        self._share_prefixes = share_prefixes
        self.agents: collections.OrderedDict[Name, ResidentAgent] = collections.OrderedDict()
        # LRU queues by branch id. A hot branch has pages in memory, and a warm one has none.
        self.hot: collections.OrderedDict[str, ResidentBranch] = collections.OrderedDict()
        self._warm: collections.OrderedDict[str, ResidentBranch] = collections.OrderedDict()
        self.guesses = Guesses(pages)
        self._erased_at: dict[str, float] = {}  # by the digest of a name

    def default_salt(self, name: Name) -> str:
        return "" if self._share_prefixes else text_hash(name.agent)

    def needs(self, branch: Branch) -> Entries:
        return branch.chain().entries(self._pages.spec, len(branch.tokens))

    def open(self, name: Name, found: Found | None, asked_at: float) -> ResidentAgent:
        """Return the agent for a turn, until `close`. It keeps nothing if it was erased since."""
        if asked_at < self._erased_at.get(name.digest, -math.inf):
            agent = ResidentAgent(name, erased=True)
        else:
            agent = self.merge(name, found)
        agent.open_turns += 1
        return agent

    def close(self, agent: ResidentAgent) -> None:
        agent.open_turns -= 1

    def merge(self, name: Name, found: Found | None) -> ResidentAgent:
        """Return an agent, with what the store has that is newer than memory."""
        if found:
            self.forget_if_erased(name, found.epoch)
        if name not in self.agents:
            self._forget_warm_agents()
            self.agents[name] = ResidentAgent(name)
        self.agents.move_to_end(name)
        agent = self.agents[name]
        if not found:
            return agent
        agent.epoch = max(agent.epoch or 0, found.epoch)
        agent.seen |= found.seen
        agent.pinned = found.pinned
        agent.own_salt = found.agent_salt or agent.own_salt
        for branch in found.branches:
            old = agent.branches.get(branch.id)
            if not old or old.branch.last_used < branch.last_used:
                chain = branch.chain()
                needs = chain.entries(self._pages.spec, len(branch.tokens))
                self._add(ResidentBranch(agent, branch, chain, needs), [old] if old else [])
        return agent

    def commit(self, resident: ResidentBranch, replaced: list[Branch], reason: str | None) -> None:
        """Add a turn's branch in place of those that it continues. A caller's has a `reason`."""
        agent = resident.agent
        self._add(resident, [agent.branches[branch.id] for branch in replaced])
        agent.seen = True
        if reason is not None:
            agent.reason = reason
            self.touch(resident)

    def supersede(self, agent: ResidentAgent, old: Branch | None, new: Branch) -> None:
        """Note that a conversation has left a branch behind, so that a guess may take its room."""
        resident = agent.branches.get(old.id) if old else None
        if resident and resident.branch is old:
            same_options = options_of(resident.branch.rendering) == options_of(new.rendering)
            resident.superseded = same_options

    def set_pinned(self, name: Name, pinned: bool) -> None:
        if name in self.agents:
            self.agents[name].pinned = pinned

    def touch(self, resident: ResidentBranch) -> None:
        """Make a branch the last to be evicted."""
        if resident.id in self.hot:
            self.hot.move_to_end(resident.id)

    def load(self, resident: ResidentBranch, pages: Mapping[bytes, Page]) -> None:
        """Give a branch one reference to each of these pages."""
        agent = resident.agent
        self._pages.release(agent.lose(resident, pages.keys() & resident.pages.keys()))
        agent.gain(resident, pages)
        self._update_lru(resident)

    def evict(self, resident: ResidentBranch, keep: Collection[bytes] = ()) -> None:
        self._pages.release(resident.agent.lose(resident, resident.pages.keys() - keep))
        self._update_lru(resident)

    def drop_failed(self) -> None:
        """Let go of the pages that were prefetched in vain."""
        for resident in list(self.hot.values()):
            good = [key for key, page in resident.pages.items() if page.failure is None]
            if len(good) < len(resident.pages):
                self.evict(resident, keep=good)

    def drop(self, resident: ResidentBranch) -> None:
        """Forget a branch, with its text."""
        self._pages.release(resident.agent.lose(resident, list(resident.pages)))
        resident.agent.remove(resident)
        for queue in (self.hot, self._warm):
            if queue.get(resident.id) is resident:
                del queue[resident.id]

    def of(self, name: Name) -> list[ResidentBranch]:
        return list(self.agents[name].branches.values()) if name in self.agents else []

    def pinned(self) -> Iterator[ResidentAgent]:
        return (agent for agent in self.agents.values() if agent.pinned)

    def begin_erasing(self, name: Name) -> None:
        """Forget an agent, and keep nothing of the turns that arrive before `end_erasing`."""
        self._forget(name)
        self._erased_at[name.digest] = math.inf

    def end_erasing(self, name: Name) -> None:
        self._erased_at.pop(name.digest, None)
        self._erased_at[name.digest] = time.monotonic()
        if len(self._erased_at) > _REMEMBERED_ERASURES:
            del self._erased_at[next(iter(self._erased_at))]

    def forget_if_erased(self, name: Name, epoch: int) -> None:
        """Another engine may have erased it, or an import may have taken its id."""
        agent = self.agents.get(name)
        if agent and agent.epoch is not None and epoch > agent.epoch:
            self._forget(name)

    def _forget(self, name: Name) -> None:
        self.guesses.forget(name)
        if agent := self.agents.pop(name, None):
            agent.erased = True
            agent.latest = None  # or each drop would search for the next
            for resident in list(agent.branches.values()):
                self.drop(resident)

    def _add(self, resident: ResidentBranch, older: list[ResidentBranch]) -> None:
        index = self._pages.index
        keys = resident.branch.entries.keys() & index.keys()
        if older:  # most pages only change hands
            held = older[0].pages
            resident.pages = {key: held.pop(key) for key in keys if held.get(key) is index[key]}
        new = keys - resident.pages.keys()
        resident.agent.gain(resident, {key: self._pages.hold(index[key]) for key in new})
        resident.agent.add(resident)
        self._update_lru(resident)  # it takes the place of its older version in the queue
        for old in older:
            self.drop(old)

    def _update_lru(self, resident: ResidentBranch) -> None:
        """Queue a branch as hot or warm. The oldest warm ones are left to the store."""
        if not resident.agent.has(resident):
            return
        (self._warm if resident.pages else self.hot).pop(resident.id, None)
        (self.hot if resident.pages else self._warm)[resident.id] = resident
        if len(self._warm) > MAX_WARM_BRANCHES:
            self.drop(next(iter(self._warm.values())))

    def _forget_warm_agents(self) -> None:
        """Turn warm agents cold, so that many agents take no more memory than a few."""
        if len(self.agents) >= MAX_WARM_AGENTS and len(self.agents) % 32 == 0:
            warm = [a for a in self.agents.values() if not (a.open_turns or a.pages)]
            for agent in warm[: -MAX_WARM_AGENTS // 2]:
                del self.agents[agent.name]
                for resident in list(agent.branches.values()):
                    self.drop(resident)
