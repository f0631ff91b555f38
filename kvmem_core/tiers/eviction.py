"""Making room in the pools, by evicting the branches of idle agents."""

import logging
from collections.abc import Collection
from typing import Literal

from kvmem_core.cache.keys import Entries
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.pool import Demand
from kvmem_core.tiers.agent import Held, bytes_of
from kvmem_core.tiers.residents import Residents
from kvmem_core.tiers.saver import Saver
from kvmem_core.tiers.turn import Turn

log = logging.getLogger("kvmem")

# Once one write has taken this long, requests that need memory may drop unsaved turns.
SAVE_PATIENCE_SECONDS = 5.0

Room = Literal["ready", "wait", "full"]  # "wait" means that disk work will free more


class Evictor:
    def __init__(self, pages: Pages, residents: Residents, saver: Saver) -> None:
        self._pages = pages
        self._residents = residents
        self._saver = saver

    def fits(self, size: int, entries: Entries, admitted: Collection[Turn]) -> bool:
        """Whether `size` bytes, `entries` among them, fit beside all that cannot be evicted."""
        pages = self._pages
        if pages.used + size + sum(turn.peak_bytes for turn in admitted) <= pages.budget:
            return True
        own = [pages.index[key] for key in entries if key in pages.index]
        fixed = {*own, *self._residents.pinned_pages()}
        growth = size - bytes_of(own)
        for turn in admitted:
            held = list(turn.sequence.held())
            fixed.update(held)
            growth += max(0, turn.peak_bytes - bytes_of(held))
        return bytes_of(fixed) + growth <= pages.budget

    def make_room(self, demand: Demand, prefetched: Held | None = None) -> Room:
        """Evict until the pools can meet `demand`. A prefetch never costs an unsaved turn."""
        pages, saver = self._pages, self._saver
        stalled = saver.stalled_for > SAVE_PATIENCE_SECONDS
        drop_unsaved = stalled and not prefetched
        # A prefetch waits for a save rather than take another pool's last spare slots. The next
        # prefill would take them back, and each exchange copies the whole cache twice.
        patient = prefetched and not stalled and saver.busy
        kept = {prefetched.branch.id, *saver.failed} if prefetched else ()
        while not pages.provide(demand, tolerated_waste=pages.budget // 8):
            if victim := self._residents.victim(kept, unsaved=drop_unsaved):
                if victim.unsaved:
                    log.warning("the disk is too slow: dropping an unsaved turn to free memory")
                self._residents.evict(victim)
            elif not patient and pages.provide(demand):
                break
            elif pages.loading or (saver.busy and not drop_unsaved):
                saver.hurry()
                return "wait"
            else:
                return "full"
        return "ready"

    def keep_within_budget(self) -> None:
        """Give memory back once the budget has shrunk, as when another engine opens."""
        pages = self._pages
        if pages.allocated > pages.budget:
            while pages.used > pages.budget and (held := self._residents.victim((), unsaved=False)):
                self._residents.evict(held)
            if pages.used <= pages.budget:
                pages.trim()
