"""Writing finished turns to the store in the background.

A waiting save is only a reference to pages in the pool, and one piece is in flight at a time.
So a slow disk delays saves, and never makes them pile up in memory.
"""

import collections
import contextlib
import functools
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from kvmem_core.cache.keys import is_page
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.pool import Page
from kvmem_core.config import format_size
from kvmem_core.errors import StorageError
from kvmem_core.store.folder import Batch
from kvmem_core.store.models import ModelRecord
from kvmem_core.store.store import Save, Store
from kvmem_core.store.threads import Background, Post
from kvmem_core.tiers.agent import Held
from kvmem_core.tiers.residents import Residents

log = logging.getLogger("kvmem")

# Turns of one branch that end within this time are written as one.
SAVE_DELAY_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 15.0  # between tries while the disk refuses
_PIECE_BYTES = 64 << 20


@dataclass
class _Job:
    held: Held
    due: float
    ticket: int  # of the oldest turn that it covers
    on_trouble: Callable[[str], None]  # hears why the turn was not saved whole
    fitted: bool = True
    repeated: bool = False
    assumed: list[bytes] = field(default_factory=list)  # pages that were stored when it began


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
        self._drains: list[tuple[int, Callable[[], None]]] = []
        self._tickets = 0
        self._submitted = 0.0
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
        return time.monotonic() - self._submitted if self._current else 0

    def close(self) -> None:
        self._writer.close()

    def after_writes(self, task: Callable[[], Any], then: "Callable[[Future[Any]], None]") -> None:
        self._writer.submit(task, then)

    def add(self, held: Held, on_trouble: Callable[[str], None]) -> None:
        self._tickets += 1
        job = _Job(held, time.monotonic() + SAVE_DELAY_SECONDS, self._tickets, on_trouble)
        for id in {held.branch.id, *held.replaces}:
            self.failed.pop(id, None)
            if older := self._waiting.pop(id, None):
                job.due, job.ticket = min(job.due, older.due), min(job.ticket, older.ticket)
        self._waiting[held.branch.id] = job
        self._next_due = min(self._next_due, job.due)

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
                self._begin(self._waiting.pop(job.held.branch.id))
        if self._drains:
            jobs = [*self._waiting.values(), *filter(None, [self._current])]
            oldest = min((job.ticket for job in jobs), default=self._tickets + 1)
            ended = [then for ticket, then in self._drains if ticket < oldest]
            self._drains = [drain for drain in self._drains if drain[0] >= oldest]
            for then in ended:
                then()
        if self._current or not (self._waiting or self.failed):
            return None
        return max(0, (self._next_due if self._waiting else self._retry_at) - now)

    def _retry(self, ids: list[str]) -> None:
        for id in ids:
            job = self._waiting[id] = self.failed.pop(id)
            job.repeated, job.fitted, self._next_due = False, True, 0

    def _begin(self, job: _Job) -> None:
        held, self._current = job.held, job
        if held.agent.erased or (self._store.folder and not held.pages):
            self._end(job)  # evicted unsaved, and the stored turn is worth more than none
            return
        job.on_trouble("")
        if self._store.folder:
            ready = {key: page for key, page in held.pages.items() if page.ready}
            # A saved page may since have been evicted, deleted or found damaged.
            job.assumed = []
            with contextlib.suppress(StorageError):
                job.assumed = list(self._store.locate([k for k, p in ready.items() if p.saved]))
            new = sorted(ready.keys() - job.assumed, key=held.branch.entries.__getitem__)
            self.writing = {key: self._pages.hold(ready[key]) for key in new}
        self._write_piece(job)

    def _write_piece(self, job: _Job) -> None:
        held, agent = job.held, job.held.agent
        try:
            batches = self._next_piece(held)
        except Exception as error:  # noqa: BLE001  the copy may find no memory
            self._fail(job, error)
            return
        keys = [key for some, _ in batches for key in some]
        last = len(keys) == len(self.writing)
        save = Save(
            held.branch, self._model, batches, last, agent.reason, set(held.replaces), agent.erasure
        )

        def write() -> tuple[bool, bool]:
            fitted = self._store.save(save)
            return fitted, not last or len(self._store.locate(job.assumed)) == len(job.assumed)

        self._submitted = time.monotonic()
        self._writer.submit(write, functools.partial(self._piece_done, job, keys, last))

    def _next_piece(self, held: Held) -> list[Batch]:
        entries, files, size = held.branch.entries, collections.defaultdict(list), 0
        # Small enough that a branch which outgrows the budget still keeps its start.
        limit = min(_PIECE_BYTES, self._store.budget // 4)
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
        self, job: _Job, keys: list[bytes], last: bool, outcome: "Future[tuple[bool, bool]]"
    ) -> None:
        try:
            fitted, intact = outcome.result()
        except Exception as error:  # noqa: BLE001  whatever it was, the turn is not saved
            self._fail(job, error)
            return
        pages = [self.writing.pop(key) for key in (keys if fitted else list(self.writing))]
        for page in pages:
            page.saved = page.saved or fitted
        self._pages.release(pages)
        if not fitted:
            job.fitted = False
        if not last and not job.held.agent.erased:
            self._write_piece(job)
        elif not (intact and job.fitted) and not job.repeated:
            # A page that it shares went meanwhile, or its older version has only now made room.
            job.repeated = job.fitted = True
            self._begin(job)
        else:
            self._end(job)
            if not job.fitted:
                job.on_trouble(self._too_large(job))
            elif self._store.folder:  # older checkpoints can wait on disk
                self._residents.evict(job.held, keep=job.held.needs)
            self._failing_since = self._failing_since if self.failed else None
            self._retry(list(self.failed))

    def _too_large(self, job: _Job) -> str:
        cause = f"disk_budget ({format_size(self._store.budget)}) is too small"
        if not self._warned_of_budget:
            self._warned_of_budget = True
            log.warning("%s to save all of %r", cause, job.held.agent.name.agent)
        return cause

    def _fail(self, job: _Job, error: Exception) -> None:
        if not isinstance(error, StorageError):
            error = StorageError(f"cannot save to {self._store.folder}: {error!r}")
        self.warn(error)
        job.on_trouble(str(error))
        if job.held.agent.held.get(job.held.branch.id) is job.held:  # else a later turn has it
            self.failed[job.held.branch.id] = job
        self._end(job)
        now = time.monotonic()
        self._retry_at = now + min(
            _LONGEST_PAUSE_SECONDS, 1 + (now - (self._failing_since or now)) / 4
        )
        self.failed = {id: other for id, other in self.failed.items() if other.held.pages}

    def _end(self, job: _Job) -> None:
        self._pages.release(self.writing.values())
        self.writing, self._current = {}, None
        job.held.unsaved = False
