"""Bringing pages from disk into the pools, while the worker goes on decoding."""

import collections
import functools
import logging
import os
from concurrent.futures import Future
from typing import NamedTuple

from kvmem_core.cache.keys import Entries, is_page
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.pool import Demand, Page
from kvmem_core.cache.storage import Rows
from kvmem_core.store.store import Store
from kvmem_core.threads import Background, Post
from kvmem_core.tiers import explain
from kvmem_core.tiers.residents import Residents

log = logging.getLogger("kvmem")

_PIECE_BYTES = 16 << 20


class _Piece(NamedTuple):
    """Pages of one pool and one size on disk, which are read into one buffer."""

    pages: dict[bytes, Page]
    end: int  # of the first


class _Loaded(NamedTuple):
    rows: Rows
    missing: set[bytes]
    cause: str  # empty if they were simply not stored


class Loader:
    def __init__(self, pages: Pages, store: Store, residents: Residents, post: Post) -> None:
        self._pages = pages
        self._store = store
        self._residents = residents
        threads = min(8, os.cpu_count() or 1)
        self._readers = Background("kvmem-read", threads, post)
        self._room = 2 * threads  # bounds the host memory of pieces that wait for the worker
        self._queue: collections.deque[_Piece] = collections.deque()

    def close(self) -> None:
        self._readers.close()

    def demand(self, entries: Entries) -> Demand:
        return collections.Counter(self._pages.pool_of(key, end) for key, end in entries.items())

    def load(self, entries: Entries) -> dict[bytes, Page]:
        """Start reading pages, and return a reference to each. It is `ready` once it is there."""
        alike = collections.defaultdict(list)
        pages = {}
        for key, end in entries.items():
            pool = self._pages.pool_of(key, end)
            page = pages[key] = self._pages.publish(pool.take(), key)
            page.ready = False
            page.saved = True
            self._pages.loading.add(self._pages.hold(page))
            alike[pool, 0 if is_page(key, end) else end].append(key)
        for (pool, _), keys in alike.items():
            step = max(1, _PIECE_BYTES // pool.page_bytes)
            for start in range(0, len(keys), step):
                some = {key: pages[key] for key in keys[start : start + step]}
                self._queue.append(_Piece(some, entries[keys[start]]))
        self._start_reads()
        return pages

    def _start_reads(self) -> None:
        while self._queue and self._room:
            self._room -= 1
            piece = self._queue.popleft()
            read = functools.partial(self._read, piece)
            self._readers.submit(read, functools.partial(self._land, piece))

    def _read(self, piece: _Piece) -> _Loaded:
        """This alone runs on a reader's thread."""
        first = next(iter(piece.pages))
        rows = self._pages.allocate(len(piece.pages), self._pages.row_bytes(first, piece.end))
        missing, damaged = self._store.pages.read(dict(zip(piece.pages, rows, strict=True)))
        rows = self._pages.from_disk(first, piece.end, rows)
        return _Loaded(rows, missing, explain.DAMAGED if damaged else "")

    def _land(self, piece: _Piece, outcome: "Future[_Loaded]") -> None:
        self._room += 1
        self._start_reads()
        try:
            rows, missing, cause = outcome.result()
            good = [page for key, page in piece.pages.items() if key not in missing]
            if missing:
                rows = rows[[key not in missing for key in piece.pages]]
            if good:
                good[0].pool.storage.write([page.slot for page in good], rows)
        except Exception as error:  # noqa: BLE001  no descriptor or no memory: a miss for this turn
            log.warning("pages could not be loaded just now, and are computed again: %r", error)
            missing = set(piece.pages)
            cause = explain.UNREADABLE
        for key, page in piece.pages.items():
            if key in missing:
                page.failure = cause
                self._pages.unlist(page)
            else:
                page.ready = True
        if missing:
            self._residents.drop_failed()
        self._pages.loading.difference_update(piece.pages.values())
        self._pages.release(piece.pages.values())
