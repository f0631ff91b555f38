"""Bringing pages from disk into the pools, while the worker goes on decoding."""

import collections
import functools
import os
from collections.abc import Mapping
from concurrent.futures import Future
from typing import NamedTuple

from kvmem_core.cache.keys import Entries, is_page
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.pool import Page
from kvmem_core.cache.sequence import Demand
from kvmem_core.cache.storage import Rows
from kvmem_core.errors import StorageError
from kvmem_core.store.placement import Location
from kvmem_core.store.store import Store
from kvmem_core.store.threads import Background, Post

_PIECE_BYTES = 16 << 20


class _Wanted(NamedTuple):
    row: int
    key: bytes
    end: int
    page: Page


class Loader:
    def __init__(self, pages: Pages, store: Store, post: Post) -> None:
        self._pages = pages
        self._store = store
        threads = min(8, os.cpu_count() or 1)
        self._readers = Background("kvmem-read", threads, post)
        self._room = 2 * threads  # bounds the host memory of pieces that wait for the worker
        self._queue: collections.deque[tuple[str, list[_Wanted]]] = collections.deque()
        self.loading: set[Page] = set()

    def close(self) -> None:
        self._readers.close()

    def locate(self, keys: list[bytes]) -> dict[bytes, Location]:
        """Where the store has those of the keys that are not in memory."""
        cold = [key for key in keys if key not in self._pages.index]
        try:
            return self._store.locate(cold) if cold else {}
        except StorageError:
            return {}

    def demand(self, entries: Entries) -> Demand:
        return collections.Counter(self._pages.pool_of(key, end) for key, end in entries.items())

    def load(self, entries: Entries, places: Mapping[bytes, Location]) -> dict[bytes, Page]:
        """Returns a reference to each page at once. Its status tells when it has arrived."""
        files = collections.defaultdict(list)
        pages = {}
        for key, end in entries.items():
            page = pages[key] = self._pages.publish(self._pages.pool_of(key, end).take(), key)
            page.status, page.saved = "loading", True
            self.loading.add(self._pages.hold(page))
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
            self._readers.submit(
                functools.partial(self._read, name, wanted), functools.partial(self._land, wanted)
            )

    def _read(self, name: str, wanted: list[_Wanted]) -> Rows | None:
        rows = self._store.read(name, [(item.row, item.key) for item in wanted])
        if rows is None:
            return None
        _, key, end, _ = wanted[0]
        if rows.shape[1] != self._pages.row_bytes(key, end):
            self._store.condemn(name, "its pages have the wrong size for this model")
            return None
        return self._pages.from_disk(key, end, rows)

    def _land(self, wanted: list[_Wanted], outcome: "Future[Rows | None]") -> None:
        self._room += 1
        self._start()
        pages, rows = [item.page for item in wanted], outcome.result()
        if rows is not None:
            pages[0].pool.storage.write([page.slot for page in pages], rows)
        for page in pages:
            page.status = "failed" if rows is None else "ready"
            if rows is None:
                self._pages.unlist(page)
        self.loading.difference_update(pages)
        self._pages.release(pages)
