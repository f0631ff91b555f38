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
from dataclasses import dataclass
from typing import Any

from kvmem_core.cache.keys import is_page
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.pool import Page
from kvmem_core.config import format_size
from kvmem_core.engine.residents import Agent, Held, Residents
from kvmem_core.errors import StorageError
from kvmem_core.store.models import ModelRecord
from kvmem_core.store.store import Batch, Save, Store
from kvmem_core.store.threads import Background, Post

log = logging.getLogger("kvmem")

# Turns of one branch that end within this time are written as one.
SAVE_DELAY_SECONDS = 1.0
_PIECE_BYTES = 64 << 20


@dataclass
class _Job:
    agent: Agent
    held: Held
    due: float
    ticket: int  # of the oldest turn that it covers


class Saver:
    def __init__(
        self, pages: Pages, store: Store, residents: Residents, model: ModelRecord, post: Post
    ) -> None:
        self._pages = pages
        self._store = store
        self._residents = residents
        self._model = model
        self._writer = Background("kvmem-write", 1, post)
        self._waiting: dict[str, _Job] = {}  # by branch id, oldest first
        self._failed: dict[str, _Job] = {}
        self._current: _Job | None = None
        self._flushes: list[tuple[int, Future[None]]] = []
        self._tickets = 0
        self._submitted = 0.0
        self._error: StorageError | None = None
        self._warned_of_budget = False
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

    def add(self, agent: Agent, held: Held) -> None:
        self._tickets += 1
        job = _Job(agent, held, time.monotonic() + SAVE_DELAY_SECONDS, self._tickets)
        for id in {held.branch.id, *held.replaces}:
            self._failed.pop(id, None)
            if older := self._waiting.pop(id, None):
                job.due, job.ticket = min(job.due, older.due), min(job.ticket, older.ticket)
        self._waiting[held.branch.id] = job

    def hurry(self) -> None:
        for job in self._waiting.values():
            job.due = 0

    def flush(self, done: "Future[None]") -> None:
        self._waiting |= self._failed  # the disk may have room again
        self._failed = {}
        self.hurry()
        self._flushes.append((self._tickets, done))

    def tick(self) -> float | None:
        """Start what is due. Returns the seconds until there is more to do, if there is any."""
        wait = None
        while self._waiting and not self._current:
            job = min(self._waiting.values(), key=lambda job: (job.due, job.ticket))
            if (left := job.due - time.monotonic()) > 0:
                wait = left
                break
            del self._waiting[job.held.branch.id]
            if self._residents.knows(job.agent):
                self._begin(job)
        if self._flushes:
            self._settle_flushes()
        return wait

    def _settle_flushes(self) -> None:
        jobs = [*self._waiting.values(), *([self._current] if self._current else [])]
        oldest = min((job.ticket for job in jobs), default=self._tickets + 1)
        for ticket, done in self._flushes:
            if ticket < oldest and self._failed and self._error:
                done.set_exception(StorageError(str(self._error)))
            elif ticket < oldest:
                done.set_result(None)
        self._flushes = [flush for flush in self._flushes if flush[0] >= oldest]

    def _begin(self, job: _Job) -> None:
        self._current = job
        if self._store.folder:
            ready = {key: p for key, p in job.held.pages.items() if p.status == "ready"}
            # A saved page may since have been evicted, deleted or found damaged.
            stored = {}
            with contextlib.suppress(StorageError):
                stored = self._store.locate([key for key, page in ready.items() if page.saved])
            new = sorted(ready.keys() - stored.keys(), key=job.held.branch.entries.__getitem__)
            self.writing = {key: self._pages.hold(ready[key]) for key in new}
        self._write_piece(job)

    def _write_piece(self, job: _Job) -> None:
        branch = job.held.branch
        files = collections.defaultdict(list)
        size = 0
        # Small enough that a branch which outgrows the budget still keeps its start.
        limit = min(_PIECE_BYTES, self._store.budget // 4)
        for key, page in self.writing.items():
            if size and size + page.pool.page_bytes > limit:
                break
            size += page.pool.page_bytes
            end = branch.entries[key]
            files[page.pool, 0 if is_page(key, end) else end].append(key)
        batches: list[Batch] = []
        for (pool, _), keys in files.items():
            rows = pool.storage.read([self.writing[key].slot for key in keys])
            batches.append((keys, self._pages.to_disk(keys[0], branch.entries[keys[0]], rows)))
        keys = [key for some in files.values() for key in some]
        last = len(keys) == len(self.writing)
        save = Save(branch, self._model, batches, last, job.agent.reason, set(job.held.replaces))
        self._submitted = time.monotonic()
        self._writer.submit(
            functools.partial(self._store.save, save),
            functools.partial(self._piece_done, job, keys, last),
        )

    def _piece_done(
        self, job: _Job, keys: list[bytes], last: bool, outcome: "Future[bool]"
    ) -> None:
        try:
            fitted = outcome.result()
        except StorageError as error:
            if not self._error:
                log.warning("%s. Replies go on from memory, but are not being saved.", error)
            self._error = error
            if job.held.unsaved:
                self._failed[job.held.branch.id] = job
            self._end(job, saved=False)
            return
        if not fitted and not self._warned_of_budget:
            self._warned_of_budget = True
            budget = format_size(self._store.budget)
            log.warning(
                "disk_budget (%s) is too small to save all of %r", budget, job.agent.name[1]
            )
        pages = [self.writing.pop(key) for key in (keys if fitted else list(self.writing))]
        for page in pages:
            page.saved = page.saved or fitted
        self._pages.release(pages)
        if last or not self._residents.knows(job.agent):
            self._error = self._error if self._failed else None
            self._end(job, saved=fitted and bool(self._store.folder))
        else:
            self._write_piece(job)

    def _end(self, job: _Job, *, saved: bool) -> None:
        self._pages.release(self.writing.values())
        self.writing, self._current = {}, None
        job.held.unsaved = False
        if saved:  # older checkpoints can wait on disk
            self._residents.evict(job.held, keep=self._residents.resume_entries(job.held.branch))
        # Only a branch that still has its pages is worth another try.
        self._failed = {id: other for id, other in self._failed.items() if other.held.pages}
