"""Bringing pages from disk into the pools, while the worker goes on decoding."""

import collections
import functools
import logging
import os
from collections.abc import Mapping
from concurrent.futures import Future
from typing import NamedTuple

from kvmem_core.cache.keys import Entries, is_page
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.pool import Demand, Failure, Page
from kvmem_core.cache.storage import Rows
from kvmem_core.store.placement import Location
from kvmem_core.store.store import Store
from kvmem_core.store.threads import Background, Post
from kvmem_core.tiers import explain
from kvmem_core.tiers.residents import Residents

log = logging.getLogger("kvmem")

_PIECE_BYTES = 16 << 20


class _Wanted(NamedTuple):
    row: int
    key: bytes
    end: int
    page: Page


class Loader:
    def __init__(self, pages: Pages, store: Store, residents: Residents, post: Post) -> None:
        self._pages = pages
        self._store = store
        self._residents = residents
        threads = min(8, os.cpu_count() or 1)
        self._readers = Background("kvmem-read", threads, post)
        self._room = 2 * threads  # bounds the host memory of pieces that wait for the worker
        self._queue: collections.deque[tuple[str, list[_Wanted]]] = collections.deque()

    def close(self) -> None:
        self._readers.close()

    def locate(self, keys: list[bytes]) -> dict[bytes, Location]:
        """Find on disk those of the keys that are not in memory. Raises StorageError."""
        cold = [key for key in keys if key not in self._pages.index]
        return self._store.locate(cold) if cold else {}

    def demand(self, entries: Entries) -> Demand:
        return collections.Counter(self._pages.pool_of(key, end) for key, end in entries.items())

    def load(self, entries: Entries, places: Mapping[bytes, Location]) -> dict[bytes, Page]:
        """Start reading pages, and return a reference to each. It is `ready` once it is there."""
        files = collections.defaultdict(list)
        pages = {}
        for key, end in entries.items():
            page = pages[key] = self._pages.publish(self._pages.pool_of(key, end).take(), key)
            page.ready, page.saved = False, True
            self._pages.loading.add(self._pages.hold(page))
            place = places[key]
            piece = (place.file, page.pool, 0 if is_page(key, end) else end)
            files[piece].append(_Wanted(place.row, key, end, page))
        for (name, pool, _), wanted in files.items():
            step = max(1, _PIECE_BYTES // pool.page_bytes)
            self._queue += ((name, wanted[n : n + step]) for n in range(0, len(wanted), step))
        self._start()
        return pages

    def _start(self) -> None:
        while self._queue and self._room:
            self._room -= 1
            name, wanted = self._queue.popleft()
            read = functools.partial(self._read, name, wanted)
            self._readers.submit(read, functools.partial(self._land, name, wanted))

    def _read(self, name: str, wanted: list[_Wanted]) -> Rows | Failure:
        places = [(item.row, item.key) for item in wanted]
        rows = self._store.read(name, places, self._pages.allocate)
        _, key, end, _ = wanted[0]
        if rows is not None and rows.shape[1] == self._pages.row_bytes(key, end):
            return self._pages.from_disk(key, end, rows)
        moved = (place := self._store.locate([key]).get(key)) and place.file != name
        return Failure(name, "" if moved else explain.DAMAGED)

    def _land(self, name: str, wanted: list[_Wanted], outcome: "Future[Rows | Failure]") -> None:
        self._room += 1
        self._start()
        pages = [item.page for item in wanted]
        try:
            if not isinstance(result := outcome.result(), Failure):
                pages[0].pool.storage.write([page.slot for page in pages], result)
        except Exception as error:  # noqa: BLE001  no descriptor or no memory: a miss for this turn
            log.warning("pages could not be loaded just now, and are computed again: %r", error)
            result = Failure(name, explain.UNREADABLE)
        for page in pages:
            if isinstance(result, Failure):
                page.failure = result
                self._pages.unlist(page)
            else:
                page.ready = True
        if isinstance(result, Failure):
            self._residents.drop_failed()
        self._pages.loading.difference_update(pages)
        self._pages.release(pages)
