"""`tiers.keeper`: what flushing, listing and managing agents need from memory.

Call its methods on the worker, but for those that say otherwise.
"""

import contextlib
from collections.abc import Callable

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.messages import Messages
from kvmem_core.cache.naming import Name
from kvmem_core.cache.pages import Pages
from kvmem_core.errors import StorageError
from kvmem_core.store.store import Found, Store
from kvmem_core.tiers import ledger, listing
from kvmem_core.tiers.agent import ResidentBranch
from kvmem_core.tiers.ledger import Ledger, Losses, Receipt, Receipts
from kvmem_core.tiers.order import TurnOrder
from kvmem_core.tiers.residents import Residents
from kvmem_core.tiers.saver import Saver
from kvmem_core.types import AgentInfo


class Keeper:
    def __init__(
        self,
        pages: Pages,
        store: Store,
        residents: Residents,
        saver: Saver,
        order: TurnOrder,
        model_name: str,
    ) -> None:
        self._pages = pages
        self._store = store
        self._residents = residents
        self._saver = saver
        self._order = order
        self._model_name = model_name
        self._ledger = Ledger()

    def keep(
        self, resident: ResidentBranch, replaced: list[Branch], epoch: int | None, *, finished: bool
    ) -> None:
        """Queue a branch's save, and answer for it at the next flush if its turn finished."""
        branch = resident.branch
        receipt = Receipt(branch.name, branch.last_used, branch.digests[-1], epoch)
        replaces = [old.id for old in replaced]
        if self._store.path:
            self._ledger.add(branch.id, receipt, replaces, finished=finished)
        self._saver.add(resident, receipt, replaces)

    def lose(self, name: Name, error: Exception) -> None:
        """Note a finished turn that could not even be kept in memory."""
        receipt = Receipt(name, 0, 0, None, repr(error))
        self._ledger.add(f"lost {name.digest}", receipt, (), finished=True)

    def save_all(self, then: Callable[[Receipts], None]) -> None:
        """Try every unsaved turn now. `then` gets the turns that a flush answers for."""
        owed = dict(self._ledger.owed)
        self._saver.drain(lambda: then(owed))

    def raise_if_refused(self, name: Name | None = None) -> None:
        """Raise StorageError if the disk refuses a turn of this agent, or else of any."""
        owed = self._ledger.owed
        refused = (owed[id] for id in self._saver.failed if id in owed)
        ledger.raise_for((r.name, r.trouble) for r in refused if name in (None, r.name))

    def find_losses(self, owed: Receipts) -> Losses:
        """Say which of these turns the store would not restore. Call it off the worker."""
        return ledger.find_losses(self._store, owed, self._residents.needs)

    def save_again(self, losses: Losses) -> None:
        """Queue the lost turns that are still in memory, if another save might help."""
        for id, cause in losses.items():
            receipt = self._ledger.owed.get(id)
            resident = self._residents.hot.get(id)
            if receipt and resident and cause != ledger.EVICTED and not receipt.trouble:
                self._saver.add(resident, receipt, ())

    def close_flush(self, owed: Receipts, losses: Losses) -> None:
        """Raise StorageError for the turns that are lost."""
        self._ledger.close_flush(owed, losses, self._saver.failed)

    def list_agents(
        self, namespace: str | None, id: str | None
    ) -> tuple[list[AgentInfo], dict[Name, int]]:
        """Describe agents, newest first. None matches everything. Call it off the worker.

        Also returns the agents that another engine has erased, for `forget_erased`.
        """
        stored: dict[Name, AgentInfo] = {}
        with contextlib.suppress(StorageError):
            for info in self._store.list_agents(namespace, id) if self._store.path else ():
                stored[Name(info.namespace, info.id)] = info
        erased = {}
        for agent in [*self._residents.agents.values()]:
            name = agent.name
            if namespace not in (None, name.namespace) or id not in (None, name.agent):
                continue
            with contextlib.suppress(StorageError):
                if agent.epoch is not None and (epoch := self._store.epoch(name)) > agent.epoch:
                    erased[name] = epoch
                    continue
            if merged := listing.describe(self._pages, agent, stored.get(name), self._model_name):
                stored[name] = merged
        return sorted(stored.values(), key=lambda info: -info.last_used), erased

    def forget_erased(self, epochs: dict[Name, int]) -> None:
        for name, epoch in epochs.items():
            self._residents.forget_if_erased(name, epoch)

    def merge(self, name: Name, found: Found, *, only_if_hot: bool = False) -> None:
        """Take in an agent's stored branches, with those of their pages that are in memory."""
        self._residents.forget_if_erased(name, found.epoch)
        in_memory = self._pages.index.keys()
        if not only_if_hot or any(in_memory & b.entries.keys() for b in found.branches):
            self._residents.merge(name, found)

    def evict(self, name: Name) -> None:
        self._residents.guesses.forget(name)
        for resident in self._residents.of(name):
            if not self._saver.is_dirty(resident):
                self._residents.evict(resident)

    def set_pinned(self, name: Name, pinned: bool) -> None:
        self._residents.set_pinned(name, pinned)

    def begin_erasing(self, name: Name) -> bool:
        """Forget an agent and its unsaved turns. Returns whether it had pages or a running turn."""
        branches = self._residents.of(name)
        agent = self._residents.agents.get(name)
        known = bool(agent and (agent.pages or agent.open_turns))
        self._saver.discard([resident.id for resident in branches])
        self._ledger.forget(name)
        self._order.forget(name)
        self._residents.begin_erasing(name)
        return known

    def end_erasing(self, name: Name) -> None:
        self._residents.end_erasing(name)

    def drop_branches(self, name: Name, matches: Callable[[Messages], bool]) -> None:
        """Forget some of an agent's branches, saved or not."""
        doomed = [r for r in self._residents.of(name) if matches(r.branch.messages)]
        ids = [resident.id for resident in doomed]
        self._residents.guesses.forget(name)
        self._saver.discard(ids)
        self._ledger.forget(name, ids)
        self._order.loaded()  # it holds the last turn, with its text
        for resident in doomed:
            self._residents.drop(resident)
