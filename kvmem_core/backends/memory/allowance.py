"""One memory allowance for the process, divided among its open engines."""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from typing import Protocol

from kvmem_core.backends.memory.usable import UsableMemory
from kvmem_core.cache.sequence import peak_bytes
from kvmem_core.cache.spec import PAGE, CacheSpec
from kvmem_core.config import format_size

log = logging.getLogger("kvmem")

USEFUL_CONTEXT = 16384  # tokens that a default budget always holds
_MIN_BUDGET = 256 << 20
_MIN_CHUNK = 512  # under a default budget. A smaller chunk prefills far more slowly on a GPU.
_REREAD_SECONDS = 1.0


class Resident(Protocol):
    """Weights, which count once however many engines use them."""

    nbytes: int


_lock = threading.Lock()  # for writers. A reader takes whichever tuple is there.
_shares: tuple["weakref.ref[Share]", ...] = ()


def _open_shares() -> list["Share"]:
    shares = (ref() for ref in _shares)
    return [share for share in shares if share]


class Share:
    """One engine's part of the allowance. `fixed` is the user's `memory_budget`, if there is one.

    `memory` is measured before the engine loads its weights. Only the first of the open engines
    sees the device without kvmem on it, so its figure serves them all.
    """

    def __init__(self, memory: UsableMemory, weights: Resident, fixed: int | None) -> None:
        global _shares
        self._weights = id(weights), weights.nbytes
        self._fixed = fixed
        self._floor = _MIN_BUDGET
        self._free = 0.0
        self._next_reading = 0.0
        # The engine sets these two. Other engines' threads call them.
        self.held: Callable[[], int] = lambda: 0
        self.on_change: Callable[[], object] = lambda: None
        with _lock:
            others = _open_shares()
            self._memory: UsableMemory = others[0]._memory if others else memory
            _shares = tuple(map(weakref.ref, [*others, self]))
        for other in others:
            other.on_change()

    def fit(self, spec: CacheSpec, context_length: int, wanted_chunk: int) -> int:
        """Raise a default budget to hold one useful context, and return the prefill chunk.

        A chunk's pages are not quantized until it ends, so a small budget makes it shorter.
        """
        page_bytes = sum(group.exact_bytes for group in spec.groups) or 1
        wanted_pages = -(-wanted_chunk // PAGE)
        if self._fixed is not None:
            return PAGE * max(1, min(wanted_pages, self._fixed // 16 // page_bytes))
        affordable = max(_MIN_CHUNK // PAGE, self.entitled // 8 // page_bytes)
        chunk = PAGE * min(wanted_pages, affordable)
        tokens = min(USEFUL_CONTEXT, context_length)
        useful = peak_bytes(spec, tokens, chunk)
        self._floor = max(_MIN_BUDGET, useful)
        if useful > self._spare(self._memory.limit):
            log.warning(
                "This model does not fit well: the weights take %s, a context of %d tokens takes "
                "%s, and the device has about %s for both. Long prompts may be slow, or fail.",
                format_size(self._weights[1]),
                tokens,
                format_size(useful),
                format_size(self._memory.limit),
            )
        return chunk

    @property
    def entitled(self) -> int:
        """The most that this engine's requests can get, once other engines have made room."""
        if self._fixed is not None:
            return self._fixed
        return self._divide(self._spare(self._memory.limit), count_held=False)

    @property
    def budget(self) -> int:
        """Bytes that this engine's caches may fill now. It follows the system's free memory."""
        if self._fixed is not None:
            return self._fixed
        planned = self._spare(self._memory.planned)
        # A system that shows little free memory still finds some, by compressing or paging.
        return self._divide(max(int(min(planned, self._free_for_caches())), planned // 4))

    def budget_for(self, needed: Callable[[], int]) -> int:
        """Return the budget, raised to what the requests in flight need if the device allows."""
        budget = self.budget
        if self._fixed is not None:
            return budget
        most = self._divide(self._spare(self._memory.limit))
        return max(budget, min(needed(), most)) if most > budget else budget

    def close(self) -> None:
        """Give this part back to the other engines."""
        global _shares
        with _lock:
            others = self._others()
            _shares = tuple(map(weakref.ref, others))
        self.held = lambda: 0
        self.on_change = lambda: None
        for other in others:
            other.on_change()

    def _others(self) -> list["Share"]:
        return [share for share in _open_shares() if share is not self]

    def _spare(self, total: int) -> int:
        """Return what the weights and the fixed budgets leave of `total`."""
        others = self._others()
        weights = dict(share._weights for share in [self, *others])
        return total - sum(weights.values()) - sum(share._fixed or 0 for share in others)

    def _divide(self, spare: int, count_held: bool = True) -> int:
        """Return an equal part of `spare`, or less while other engines hold more than theirs."""
        others = [share for share in self._others() if share._fixed is None]
        held = sum(share.held() for share in others) if count_held else 0
        return max(min(spare // (1 + len(others)), spare - held), self._floor)

    def _free_for_caches(self) -> float:
        """Return what the default budgets hold already, plus what the system can spare."""
        now = time.monotonic()
        if now >= self._next_reading:
            self._next_reading = now + _REREAD_SECONDS
            held = sum(share.held() for share in _open_shares() if share._fixed is None)
            free = held + self._memory.available()
            # Each cut to a full cache evicts agents and copies the pools, so ignore small changes.
            if not 0.9 * self._free <= free <= 1.1 * self._free:
                self._free = free
        return self._free
