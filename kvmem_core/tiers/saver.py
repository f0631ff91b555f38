"""Writing finished turns to the store in the background.

A branch is *dirty* while it waits here or is being written. A waiting save is only a reference to
pages in the pool, and one piece is in flight at a time. So a slow disk delays saves, and never
makes them pile up in memory.
"""

import collections
import functools
import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from kvmem_core.cache.keys import is_page
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.pool import Page
from kvmem_core.errors import StorageError
from kvmem_core.gil import sharing_the_gil
from kvmem_core.store.models import ModelRecord
from kvmem_core.store.store import Batch, Save, Store
from kvmem_core.threads import Background, Post
from kvmem_core.tiers.agent import ResidentBranch
from kvmem_core.tiers.ledger import Receipt
from kvmem_core.tiers.residents import Residents

log = logging.getLogger("kvmem")

# Turns of one branch that end within this time are written as one.
SAVE_DELAY_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 15.0  # between tries while the disk refuses
_PIECE_BYTES = 64 << 20


@dataclass
class _Job:
    resident: ResidentBranch
    receipt: Receipt
    replaces: set[str]  # stored branches to delete with this save
    due: float
    ticket: int  # of the oldest turn that it covers
    shortage: str = ""  # why some of its pages did not fit
    repeated: bool = False
    assumed: list[bytes] = field(default_factory=list)  # pages that an earlier save has stored


class _Written(NamedTuple):
    shortage: str
    vanished: set[bytes]  # assumed pages that the store no longer has


class Saver:
    def __init__(
        self, pages: Pages, store: Store, residents: Residents, model: ModelRecord, post: Post
    ) -> None:
        self._pages = pages
        self._store = store
        self._residents = residents
        self._model = model
        self._writer = Background("kvmem-write", 1, post)
        self._waiting: dict[str, _Job] = {}  # by branch id
        self._next_due = 0.0  # no waiting job is due before this
        self._current: _Job | None = None
        self._drains: list[tuple[int, Callable[[], None]]] = []  # each with the ticket it awaits
        self._tickets = 0
        self._submitted_at = 0.0
        self._failing_since: float | None = None
        self._retry_at = 0.0
        self._warned_of_budget = False
        self.failed: dict[str, _Job] = {}  # to be tried again, while their pages are in memory
        self.writing: dict[bytes, Page] = {}  # the current save's references

    @property
    def busy(self) -> bool:
        return bool(self._current or self._waiting)

    @property
    def stalled_for(self) -> float:
        """Seconds since the piece in flight was handed to the disk."""
        return time.monotonic() - self._submitted_at if self._current else 0

    def is_dirty(self, resident: ResidentBranch) -> bool:
        if not self._store.path:  # its pages have nowhere to go
            return False
        being_written = self._current is not None and self._current.resident is resident
        return being_written or resident.id in self._waiting

    def close(self) -> None:
        self._writer.close()

    def add(self, resident: ResidentBranch, receipt: Receipt, replaces: Collection[str]) -> None:
        """Queue a save, which takes over from those of the branches that it replaces."""
        self._tickets += 1
        due = time.monotonic() + SAVE_DELAY_SECONDS
        job = _Job(resident, receipt, set(replaces), due, self._tickets)
        for id in {resident.id, *replaces}:
            if older := self._waiting.pop(id, None) or self.failed.pop(id, None):
                job.due = min(job.due, older.due)
                job.ticket = min(job.ticket, older.ticket)
                job.replaces |= older.replaces
        job.replaces.discard(resident.id)
        self._waiting[resident.id] = job
        self._next_due = min(self._next_due, job.due)

    def discard(self, ids: Collection[str]) -> None:
        """Let go of the saves of branches that have been erased, and so of their text."""
        for id in ids:
            self._waiting.pop(id, None)
            self.failed.pop(id, None)

    def hurry(self) -> None:
        for job in self._waiting.values():
            job.due = self._next_due = 0

    def drain(self, then: Callable[[], None]) -> None:
        """Try every unsaved turn now, those that failed too, and then call `then`."""
        self._retry(list(self.failed))
        self.hurry()
        self._drains.append((self._tickets, then))

    def warn(self, error: Exception) -> None:
        """Log that the disk is failing, once until it works again."""
        if self._failing_since is None:
            self._failing_since = time.monotonic()
            log.warning("%s. Replies go on from memory, but are not being saved.", error)

    def tick(self) -> float | None:
        """Start what is due. Returns the seconds until there is more to do, if there is any."""
        now = time.monotonic()
        if self.failed and not self.busy and now >= self._retry_at:
            self._retry([next(iter(self.failed))])  # if it succeeds, the others follow
        while self._waiting and not self._current and now >= self._next_due:
            job = min(self._waiting.values(), key=lambda job: (job.due, job.ticket))
            self._next_due = job.due
            if now >= job.due:
                self._begin(self._waiting.pop(job.resident.id))
        if self._drains:
            self._end_drains()
        if self._current or not (self._waiting or self.failed):
            return None
        return max(0, (self._next_due if self._waiting else self._retry_at) - now)

    def _end_drains(self) -> None:
        jobs = [*self._waiting.values(), *filter(None, [self._current])]
        oldest = min((job.ticket for job in jobs), default=self._tickets + 1)
        ended = [then for ticket, then in self._drains if ticket < oldest]
        self._drains = [(ticket, then) for ticket, then in self._drains if ticket >= oldest]
        for then in ended:
            then()

    def _retry(self, ids: list[str]) -> None:
        for id in ids:
            job = self._waiting[id] = self.failed.pop(id)
            job.repeated = False
            self._next_due = 0

    def _begin(self, job: _Job) -> None:
        resident = job.resident
        self._current = job
        if resident.agent.erased or (self._store.path and not resident.pages):
            self._end()  # it was evicted unsaved, and the stored turn is worth more than none
            return
        job.receipt.trouble = job.shortage = ""
        if self._store.path:
            ready = {key: page for key, page in resident.pages.items() if page.ready}
            job.assumed = [key for key, page in ready.items() if page.saved]
            new = sorted(ready.keys() - job.assumed, key=resident.branch.entries.__getitem__)
            self.writing = {key: self._pages.hold(ready[key]) for key in new}
        self._write_piece(job)

    def _write_piece(self, job: _Job) -> None:
        try:
            batches = self._next_piece(job.resident)
        except Exception as error:  # noqa: BLE001  the copy may find no memory
            self._fail(job, error)
            return
        keys = [key for some, _ in batches for key in some]
        agent = job.resident.agent
        save = Save(
            branch=job.resident.branch,
            model=self._model,
            batches=batches,
            last=len(keys) == len(self.writing),
            reason=agent.reason,
            agent_salt=agent.own_salt,
            replaces=job.replaces,
            epoch=job.receipt.epoch,
        )

        @sharing_the_gil()
        def write() -> _Written:
            shortage = "" if self._store.save(save) else self._store.budget.shortage()
            assumed = job.assumed if save.last else []
            return _Written(shortage, set(assumed).difference(self._store.pages.sizes(assumed)))

        self._submitted_at = time.monotonic()
        self._writer.submit(write, functools.partial(self._piece_done, job, keys, save.last))

    def _next_piece(self, resident: ResidentBranch) -> list[Batch]:
        entries = resident.branch.entries
        # Small enough that a branch which outgrows the budget still keeps its start.
        limit = min(_PIECE_BYTES, self._store.budget.size // 4)
        files = collections.defaultdict(list)
        size = 0
        for key, page in self.writing.items():
            if size and size + page.pool.page_bytes > limit:
                break
            size += page.pool.page_bytes
            files[page.pool, 0 if is_page(key, entries[key]) else entries[key]].append(key)
        batches: list[Batch] = []
        for (pool, _), keys in files.items():
            rows = pool.storage.read([self.writing[key].slot for key in keys])
            batches.append((keys, self._pages.to_disk(keys[0], entries[keys[0]], rows)))
        return batches

    def _piece_done(
        self, job: _Job, keys: list[bytes], last: bool, outcome: "Future[_Written]"
    ) -> None:
        try:
            shortage, vanished = outcome.result()
        except Exception as error:  # noqa: BLE001  whatever it was, the turn is not saved
            self._fail(job, error)
            return
        if shortage:  # its later pages would be of no use
            job.shortage = shortage
            keys = list(self.writing)
        pages = [self.writing.pop(key) for key in keys]
        for page in pages:
            page.saved = not shortage
        self._pages.release(pages)
        for key in vanished & job.resident.pages.keys():
            job.resident.pages[key].saved = False
        if not last and not job.resident.agent.erased:
            self._write_piece(job)
        elif (vanished or job.shortage) and not job.repeated:
            # A page that it shares has gone, or its older version has only now made room.
            job.repeated = True
            self._begin(job)
        else:
            self._succeed(job)

    def _succeed(self, job: _Job) -> None:
        self._end()
        job.receipt.trouble = job.shortage
        if job.shortage and not self._warned_of_budget:
            self._warned_of_budget = True
            log.warning("not all of %r is saved: %s", job.resident.agent.name.agent, job.shortage)
        if self._store.path and not job.shortage:  # its older checkpoints can wait on disk
            self._residents.evict(job.resident, keep=job.resident.needs)
        if not self.failed:
            self._failing_since = None
        self._retry(list(self.failed))

    def _fail(self, job: _Job, error: Exception) -> None:
        if not isinstance(error, StorageError):
            error = StorageError(f"cannot save to {self._store.path}: {error!r}")
        self.warn(error)
        self._end()
        job.receipt.trouble = str(error)
        if job.resident.agent.has(job.resident) and job.resident.id not in self._waiting:
            self.failed[job.resident.id] = job
        self.failed = {id: other for id, other in self.failed.items() if other.resident.pages}
        now = time.monotonic()
        outage = now - (self._failing_since or now)
        self._retry_at = now + min(_LONGEST_PAUSE_SECONDS, 1 + outage / 4)

    def _end(self) -> None:
        self._pages.release(self.writing.values())
        self.writing = {}
        self._current = None
