"""What a flush answers for: the turns that have finished since the last one.

A save that reported success proves little, since a later one may have evicted it. So a flush asks
the catalog and the folder whether each of those turns would be restored.
"""

import collections
import functools
from concurrent.futures import Future
from dataclasses import dataclass
from sqlite3 import Connection

from kvmem_core.cache.branch import Name
from kvmem_core.errors import StorageError
from kvmem_core.store import catalog, index
from kvmem_core.store.store import Store
from kvmem_core.tiers.agent import Held
from kvmem_core.tiers.residents import Residents
from kvmem_core.tiers.saver import Saver

_MAX_RECEIPTS = 1 << 16  # for a program that never flushes
_EVICTED = "evicted again, to keep within disk_budget"
_MISSING = "not on the disk"


@dataclass
class _Receipt:
    name: Name
    last_used: float
    digest: int
    erasure: str | None
    trouble: str = ""  # of its last save


Receipts = dict[str, _Receipt]  # by branch id


class Ledger:
    def __init__(self, store: Store, residents: Residents, saver: Saver) -> None:
        self._store = store
        self._residents = residents
        self._saver = saver
        self._owed: collections.OrderedDict[str, _Receipt] = collections.OrderedDict()
        self._reported: Receipts = {}  # lost for good. Each flush says so until another turn ends.

    def save(self, held: Held, *, finished: bool) -> None:
        """Queue a branch's save. A flush answers for it if it is, or replaces, a finished turn."""
        if finished:
            for id, receipt in self._reported.items():
                if self._owed.get(id) is receipt:
                    del self._owed[id]
            self._reported = {}
        replaced = [self._owed.pop(id, None) for id in (held.branch.id, *held.replaces)]
        receipt = self._receipt(held)
        if self._store.folder and (finished or any(replaced)):
            self._owed[held.branch.id] = receipt
            if len(self._owed) > _MAX_RECEIPTS:
                self._owed.popitem(last=False)
        self._saver.add(held, functools.partial(setattr, receipt, "trouble"))

    def lose(self, name: Name, error: Exception) -> None:
        """Note a finished turn that could not even be kept in memory."""
        self._owed[f"lost/{name.digest}"] = _Receipt(name, 0, 0, None, repr(error))

    def forget(self, name: Name) -> None:
        for id in [id for id, receipt in self._owed.items() if receipt.name == name]:
            del self._owed[id]

    def flush(self, done: "Future[None]") -> None:
        """Save everything, and fail `done` unless each turn that is owed would be restored."""
        self._check_after_saves(dict(self._owed), done, mend=True)

    def settle(self, done: "Future[None]", name: Name | None) -> None:
        """Save everything, and fail `done` if the disk refuses a turn of this agent, or of any."""

        def report() -> None:
            refused = [self._owed[id] for id in self._saver.failed if id in self._owed]
            _finish(done, [(r.name, r.trouble) for r in refused if name in (None, r.name)])

        self._saver.drain(report)

    def _receipt(self, held: Held) -> _Receipt:
        branch = held.branch
        return _Receipt(branch.name, branch.last_used, branch.digests[-1], held.agent.erasure)

    def _check_after_saves(self, owed: Receipts, done: "Future[None]", *, mend: bool) -> None:
        check = functools.partial(self._losses, owed)
        judge = functools.partial(self._judge, owed, done, mend)
        self._saver.drain(lambda: self._saver.after_writes(check, judge))

    def _losses(self, owed: Receipts) -> dict[str, str]:
        """Say why each turn that would not be restored is lost. Runs on the writer's thread."""
        if not owed:
            return {}
        with self._store.database.scanning() as sql:
            return {id: cause for id, r in owed.items() if (cause := self._loss(sql, id, r))}

    def _loss(self, sql: Connection, id: str, receipt: _Receipt) -> str:
        if catalog.erased_since(sql, receipt.name, receipt.erasure):
            return ""
        if (stored := catalog.last_use(sql, id)) is None:
            return _EVICTED if index.was_evicted(sql, [receipt.digest]) else _MISSING
        record, branch = catalog.read_agent(sql, receipt.name), self._store.read_branch(sql, id)
        if stored < receipt.last_used or not record or not branch:
            return _MISSING
        if record.salt and record.salt != branch.salt:
            return "computed while its own cache could not be read"
        return "" if self._store.holds(sql, list(self._residents.needs(branch))) else _MISSING

    def _judge(
        self, owed: Receipts, done: "Future[None]", mend: bool, outcome: "Future[dict[str, str]]"
    ) -> None:
        error = outcome.exception()
        losses = dict.fromkeys(owed, str(error)) if error else outcome.result()
        # One that is no longer owed was deleted, or replaced by a later turn.
        losses = {id: cause for id, cause in losses.items() if id in self._owed}
        untried = [
            id for id, why in losses.items() if why != _EVICTED and not self._owed[id].trouble
        ]
        again = [held for id in untried if (held := self._residents.hot(id))]
        if mend and again:
            for held in again:
                held.unsaved = True
                self._saver.add(
                    held, functools.partial(setattr, self._owed[held.branch.id], "trouble")
                )
            self._check_after_saves(owed, done, mend=False)
            return
        _finish(
            done, [(owed[id].name, self._owed[id].trouble or why) for id, why in losses.items()]
        )
        for id, receipt in owed.items():
            if id not in losses and self._owed.get(id) is receipt:
                del self._owed[id]
            elif id in losses and not error and id not in self._saver.failed:
                self._reported[id] = receipt


def _finish(done: "Future[None]", losses: list[tuple[Name, str]]) -> None:
    by_cause: dict[str, dict[Name, None]] = {}
    for name, cause in losses:
        by_cause.setdefault(cause, {})[name] = None
    parts = [
        ", ".join(_spell(name) for name in names) + f" ({cause})"
        for cause, names in by_cause.items()
    ]
    if parts:
        done.set_exception(StorageError(f"turns of these agents are not saved: {'; '.join(parts)}"))
    else:
        done.set_result(None)


def _spell(name: Name) -> str:
    return repr(name.agent) + (f" in {name.namespace!r}" if name.namespace != "default" else "")
