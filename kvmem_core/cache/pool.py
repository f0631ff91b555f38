"""Pages in memory: who holds them, where they sit, and how much room they take."""

import collections
import contextlib
import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kvmem_core.cache.storage import Storage

_GROWTH_BYTES = 256 << 20


# What a device raises when it has no memory. MLX's error is a RuntimeError.
ALLOCATION_ERRORS = (MemoryError, OSError, RuntimeError)


@dataclass(eq=False, slots=True)
class Page:
    """A slot of a pool, private and writable until it has a key. A recurrent state is one too."""

    pool: "Pool"
    slot: int
    refs: int = 1
    key: bytes | None = None
    ready: bool = True  # False while it loads, and if that fails
    failure: str | None = None  # why it did not load; empty if the store simply lacks it
    saved: bool = False  # these bytes were written to the store, or read from it


class Pool:
    """Hands out the slots of one storage, lowest first, so that its top empties."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.page_bytes = storage.row_bytes
        self.capacity = 0
        self.pages: dict[int, Page] = {}
        self._free: list[int] = []

    @property
    def spare(self) -> int:
        return len(self._free)

    def take(self) -> Page:
        page = Page(self, heapq.heappop(self._free))
        self.pages[page.slot] = page
        return page

    def give_back(self, page: Page) -> None:
        del self.pages[page.slot]
        heapq.heappush(self._free, page.slot)

    def resize(self, capacity: int) -> None:
        """Grow or shrink. Pages above the new capacity move down. A failure loses nothing."""
        if capacity == self.capacity:
            return
        if capacity > self.capacity:
            self.storage.resize(capacity)
        else:
            movers = [page for slot, page in self.pages.items() if slot >= capacity]
            if movers:
                targets = heapq.nsmallest(len(movers), self._free)
                self.storage.copy([page.slot for page in movers], targets)
                for page, slot in zip(movers, targets, strict=True):
                    page.slot = slot
                self.pages = {page.slot: page for page in self.pages.values()}
            with contextlib.suppress(*ALLOCATION_ERRORS):  # the slots that are kept stay whole
                self.storage.resize(capacity)
        self.capacity = capacity
        self._free = [slot for slot in range(capacity) if slot not in self.pages]


Demand = collections.Counter[Pool]  # free slots that are wanted


class PoolSet:
    """All the pools under one budget, and the index of the pages that have keys.

    Where a resize is slow, each pool in use may keep `spare_share` of the budget in spare slots.
    """

    def __init__(self, pools: Sequence[Pool], budget: int, spare_share: float = 0) -> None:
        self.pools = pools
        self.budget = budget
        self._spare_share = spare_share
        self.index: dict[bytes, Page] = {}
        self.loading: set[Page] = set()  # each has a reference of its own meanwhile
        self.moves = 0  # changes whenever pages may have changed slots

    @property
    def used(self) -> int:
        return sum(len(pool.pages) * pool.page_bytes for pool in self.pools)

    @property
    def allocated(self) -> int:
        return sum(pool.capacity * pool.page_bytes for pool in self.pools)

    def provide(self, demand: Demand, *, tolerated_waste: int = 0) -> bool:
        """Make sure of free slots for `demand`, if that can be done without evicting.

        Resizing copies a pool, so other pools give up their spare slots only when those come
        to more than `tolerated_waste` bytes. The device may refuse what the budget allows.
        """
        short = {pool: count - pool.spare for pool, count in demand.items() if count > pool.spare}
        if not short:
            return True
        needed = sum(count * pool.page_bytes for pool, count in short.items())
        waste = sum(max(0, pool.spare - demand[pool]) * pool.page_bytes for pool in self.pools)
        if self.allocated + needed <= self.budget and self._grow(short, self.budget - needed):
            return True
        if waste <= tolerated_waste or self.allocated - waste + needed > self.budget:
            return False
        self.trim(demand)
        return self.provide(demand, tolerated_waste=waste)

    def trim(self, keep: Mapping[Pool, int] | None = None) -> None:
        """Return spare slots to the device."""
        self.moves += 1
        for pool in self.pools:
            with contextlib.suppress(*ALLOCATION_ERRORS):  # moving pages takes memory too
                pool.resize(min(pool.capacity, len(pool.pages) + (keep or {}).get(pool, 0)))

    def relax(self) -> None:
        """Trim an idle engine. A few spare slots stay, so that its next turn needs no resize."""
        slack = max(self.used // 50, int(self.budget * self._spare_share))
        self.trim({pool: slack // pool.page_bytes for pool in self.pools if pool.capacity})

    def _grow(self, short: Mapping[Pool, int], limit: int) -> bool:
        headroom = (limit - self.allocated) // (2 * len(short))
        for pool, count in short.items():
            # A large pool grows by a smaller share, since a quarter of it would be gigabytes.
            step = min(pool.capacity // 4, pool.capacity // 16 + _GROWTH_BYTES // pool.page_bytes)
            step = max(step, int(self.budget * self._spare_share) // pool.page_bytes)
            least = pool.capacity + count
            for capacity in (least + min(step + 1, headroom // pool.page_bytes), least):
                with contextlib.suppress(*ALLOCATION_ERRORS):
                    pool.resize(capacity)
                    break
            else:
                return False
        return True

    def publish(self, page: Page, key: bytes) -> Page:
        """Give the caller's page its key. If an equal page has that key, returns that instead."""
        twin = self.index.get(key)
        if twin and twin.ready:
            self.release([page])
            return self.hold(twin)
        page.key = key
        self.index[key] = page
        return page

    def hold(self, page: Page) -> Page:
        page.refs += 1
        return page

    def release(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.refs -= 1
            if page.refs == 0:
                self.unlist(page)
                page.pool.give_back(page)

    def unlist(self, page: Page) -> None:
        if page.key and self.index.get(page.key) is page:
            del self.index[page.key]

    def check(self, holds: Iterable[Page]) -> None:
        """Assert that `holds`, one item a reference, accounts for every page. For tests."""
        counts: dict[Page, int] = {}
        for page in holds:
            counts[page] = counts.get(page, 0) + 1
        live = {page: page.refs for pool in self.pools for page in pool.pages.values()}
        assert counts == live, "a page leaked, or was freed while in use"
        assert all(page in live and page.key == key for key, page in self.index.items())
        assert all(len(pool.pages) + pool.spare == pool.capacity for pool in self.pools)
        assert self.allocated <= self.budget
