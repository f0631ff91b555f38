"""What a flush answers for: the turns that have finished since the last one.

A save that reported success proves little, since a later one may have evicted it. So a flush asks
the store whether each of those turns would be restored.
"""

import collections
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import Entries
from kvmem_core.cache.naming import Name
from kvmem_core.errors import StorageError, summary
from kvmem_core.store.store import Store

EVICTED = "evicted again, to keep within disk_budget"
_MISSING = "not on the disk"
_MAX_RECEIPTS = 1 << 16  # for a program that never flushes


@dataclass(eq=False)
class Receipt:
    """A turn that was handed to the saver."""

    name: Name
    last_used: float
    digest: int  # of its messages
    epoch: int | None  # its agent's, when it began
    trouble: str = ""  # why its last save failed; only the saver sets it


Receipts = dict[str, Receipt]  # by branch id
Losses = dict[str, str]  # by branch id, why its turn would not be restored


class Ledger:
    def __init__(self) -> None:
        self.owed: collections.OrderedDict[str, Receipt] = collections.OrderedDict()
        self._reported: Receipts = {}  # lost for good. Each flush says so until another turn ends.

    def add(self, id: str, receipt: Receipt, replaces: Collection[str], *, finished: bool) -> None:
        """A flush answers for a branch that is a finished turn, or that replaces one."""
        if finished:
            self._settle(self._reported)
            self._reported = {}
        replaced = [self.owed.pop(old, None) for old in (id, *replaces)]
        if finished or any(replaced):
            self.owed[id] = receipt
            if len(self.owed) > _MAX_RECEIPTS:
                self.owed.popitem(last=False)

    def forget(self, name: Name, ids: Collection[str] | None = None) -> None:
        """Stop answering for an agent's turns, or for some of them, since they were erased."""
        for id, receipt in list(self.owed.items()):
            if receipt.name == name and (ids is None or id in ids):
                del self.owed[id]
                self._reported.pop(id, None)

    def close_flush(self, checked: Receipts, losses: Losses, retrying: Collection[str]) -> None:
        """Settle the turns that were found whole. Raises StorageError if any was not."""
        # One that is no longer owed was deleted, or replaced by a later turn.
        losses = {id: cause for id, cause in losses.items() if id in self.owed}
        self._settle({id: receipt for id, receipt in checked.items() if id not in losses})
        self._reported |= {id: checked[id] for id in losses if id not in retrying}
        raise_for((checked[id].name, self.owed[id].trouble or why) for id, why in losses.items())

    def _settle(self, receipts: Receipts) -> None:
        for id, receipt in receipts.items():
            if self.owed.get(id) is receipt:
                del self.owed[id]


def find_losses(store: Store, owed: Receipts, needs: Callable[[Branch], Entries]) -> Losses:
    """Say which of these turns would not be restored. It reads the disk, so not on the worker."""

    def loss(id: str, receipt: Receipt) -> str:
        found = store.look_up(receipt.name, digests=[receipt.digest])
        if receipt.epoch is not None and found.epoch > receipt.epoch:
            return ""  # it was erased
        if not (stored := store.branch(id)):
            return EVICTED if found.evicted else _MISSING
        if stored.branch.last_used < receipt.last_used:
            return _MISSING
        if found.agent_salt not in ("", stored.branch.salt):
            return "computed while its own cache could not be read"
        return "" if store.pages.are_whole(list(needs(stored.branch))) else _MISSING

    try:
        suspects = [id for id, receipt in owed.items() if loss(id, receipt)]
        if not suspects:
            return {}
        with store.exclusive():  # another writer may have been moving their pages
            causes = {id: loss(id, owed[id]) for id in suspects}
        return {id: cause for id, cause in causes.items() if cause}
    except Exception as error:  # noqa: BLE001  whatever it was, nothing is known to be saved
        return dict.fromkeys(owed, summary(error))


def raise_for(losses: Iterable[tuple[Name, str]]) -> None:
    """Raise a StorageError that names each agent and its cause, if there is any."""
    by_cause: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for name, cause in losses:
        where = f" in {name.namespace!r}" if name.namespace != "default" else ""
        by_cause[cause][f"{name.agent!r}{where}"] = None
    if by_cause:
        parts = (f"{', '.join(names)} ({cause})" for cause, names in by_cause.items())
        raise StorageError(f"turns of these agents are not saved: {'; '.join(parts)}")
