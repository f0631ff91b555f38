"""Making room in the pools, by evicting the branches of idle agents."""

import logging
from collections.abc import Collection, Iterator
from typing import Literal

from kvmem_core.cache.keys import Entries
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.pool import Demand, Page
from kvmem_core.tiers.agent import ResidentBranch, bytes_of
from kvmem_core.tiers.residents import Residents
from kvmem_core.tiers.saver import Saver
from kvmem_core.tiers.turn import Lease

log = logging.getLogger("kvmem")

# Once one write has taken this long, requests that need memory may drop dirty branches.
SAVE_PATIENCE_SECONDS = 5.0

Room = Literal["ready", "wait", "full"]  # "wait" means that disk work will free more


class Evictor:
    """Pins yield in two steps, so that they never stop the engine.

    While pinned agents hold over half of the budget, a pin keeps only its agent's latest branch.
    And even that goes when a request can get memory in no other way.
    """

    def __init__(self, pages: Pages, residents: Residents, saver: Saver, has_disk: bool) -> None:
        self._pages = pages
        self._residents = residents
        self._saver = saver
        self._has_disk = has_disk

    def fits(self, size: int, entries: Entries, leases: Collection[Lease]) -> bool:
        """Whether `size` bytes, `entries` among them, fit beside the leases and the pins."""
        pages = self._pages
        if pages.used + size + sum(lease.peak_bytes for lease in leases) <= pages.budget:
            return True
        own = [pages.index[key] for key in entries if key in pages.index]
        fixed = {*own, *self._pinned_pages()}
        growth = size - bytes_of(own)
        for lease in leases:
            held = list(lease.sequence.held())
            fixed.update(held)
            growth += max(0, lease.peak_bytes - bytes_of(held))
        return bytes_of(fixed) + growth <= pages.budget

    def make_room(self, demand: Demand, prefetched: ResidentBranch | None = None) -> Room:
        """Evict until the pools can meet `demand`. A prefetch costs no dirty or pinned branch."""
        pages = self._pages
        saver = self._saver
        stalled = saver.stalled_for > SAVE_PATIENCE_SECONDS
        drop_dirty = stalled and not prefetched
        # A prefetch waits for a save rather than take another pool's last spare slots. The next
        # prefill would take them back, and each exchange copies the whole cache twice.
        patient = prefetched and not stalled and saver.busy
        spare = {prefetched.id, *saver.failed} if prefetched else ()
        while not pages.provide(demand, tolerated_waste=pages.budget // 8):
            if self._residents.guesses:
                self._residents.guesses.evict_oldest()
            elif victim := self.victim(spare, dirty=drop_dirty):
                self._evict(victim)
            elif not patient and pages.provide(demand):
                break
            elif pages.loading or (saver.busy and not drop_dirty):
                saver.hurry()
                return "wait"
            elif self._residents.hot and not prefetched:  # only pinned ones are left
                self._evict(next(iter(self._residents.hot.values())))
            else:
                return "full"
        return "ready"

    def make_room_for_guess(self, demand: Demand) -> Room:
        """A guess takes only free memory, and that of branches whose conversation has moved on."""
        while not self._pages.provide(demand):
            superseded = [
                resident
                for resident in self._residents.hot.values()
                if resident.superseded and not resident.agent.pinned
            ]
            if not superseded:
                return "full"
            if self._saver.is_dirty(superseded[0]):
                self._saver.hurry()
                return "wait"
            self._residents.evict(superseded[0])
        return "ready"

    def keep_within_budget(self) -> None:
        """Give memory back once the budget has shrunk, as when another engine opens."""
        pages = self._pages
        if pages.allocated > pages.budget:
            while pages.used > pages.budget and self._residents.guesses:
                self._residents.guesses.evict_oldest()
            while pages.used > pages.budget and (victim := self.victim()):
                self._evict(victim)
            if pages.used <= pages.budget:
                pages.trim()

    def victim(self, spare: Collection[str] = (), *, dirty: bool = False) -> ResidentBranch | None:
        """Return the least recently used branch that may go."""
        crowded = self._pins_are_crowding()
        oldest = None
        for resident in self._residents.hot.values():
            if resident.id in spare or _is_pinned(resident, crowded):
                continue
            if self._saver.is_dirty(resident) and not dirty:
                continue
            # With no disk an eviction is for good, so those that were never resumed go first.
            if self._has_disk or not resident.branch.resumed:
                return resident
            oldest = oldest or resident
        return oldest

    def _evict(self, victim: ResidentBranch) -> None:
        if self._saver.is_dirty(victim):
            log.warning("the disk is too slow: dropping an unsaved turn to free memory")
        self._residents.evict(victim)

    def _pins_are_crowding(self) -> bool:
        pinned = sum(agent.memory_bytes for agent in self._residents.pinned())
        return pinned > self._pages.budget // 2

    def _pinned_pages(self) -> Iterator[Page]:
        crowded = self._pins_are_crowding()
        for agent in self._residents.pinned():
            if not crowded:
                yield from agent.pages
            elif agent.latest:
                yield from agent.latest.pages.values()


def _is_pinned(resident: ResidentBranch, crowded: bool) -> bool:
    return resident.agent.pinned and (not crowded or resident is resident.agent.latest)
