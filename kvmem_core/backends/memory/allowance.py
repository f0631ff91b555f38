"""One memory allowance for the process, divided among its open engines."""

import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from kvmem_core.backends.device import UsableMemory

_MIN_BUDGET = 256 << 20


class Resident(Protocol):
    """Weights, which count once however many engines use them."""

    nbytes: int


_lock = threading.Lock()  # for writers. A reader takes whichever tuple is there.
_shares: tuple["weakref.ref[Share]", ...] = ()


def _open_shares() -> list["Share"]:
    return [share for ref in _shares if (share := ref())]


class Share:
    """One engine's part of the allowance.

    `memory` is measured before the engine loads its weights. Only the first of the open engines
    sees the device without kvmem on it, so its figure serves them all.
    """

    def __init__(self, memory: UsableMemory, weights: Resident, fixed: int | None) -> None:
        global _shares
        self._weights, self._fixed = (id(weights), weights.nbytes), fixed
        # The engine sets these two. Other engines' threads call them.
        self.held: Callable[[], int] = lambda: 0
        self.on_change: Callable[[], object] = lambda: None
        with _lock:
            others = _open_shares()
            self._memory: UsableMemory = others[0]._memory if others else memory
            _shares = tuple(map(weakref.ref, [*others, self]))
        for other in others:
            other.on_change()

    @property
    def entitled(self) -> int:
        """The budget once the other engines have made room: an equal part of what is spare."""
        return self._divide(lambda share: 0)

    @property
    def budget(self) -> int:
        """Bytes for this engine's caches now. It is lower while others hold above their part."""
        return self._divide(lambda share: share.held())

    def _divide(self, holds: Callable[["Share"], int]) -> int:
        if self._fixed is not None:
            return self._fixed
        others = [share for share in _open_shares() if share is not self]
        taken = sum(dict(share._weights for share in [self, *others]).values())
        taken += sum(share._fixed or 0 for share in others)
        planned, free = self._memory.planned - taken, self._memory.free - taken
        # A system that shows little free memory still finds some, by compressing or paging.
        spare = max(min(planned, free), planned // 4)
        held = [holds(share) for share in others if share._fixed is None]
        return max(min(spare // (1 + len(held)), spare - sum(held)), _MIN_BUDGET)

    def close(self) -> None:
        """Give this part back to the other engines."""
        global _shares
        with _lock:
            others = [share for share in _open_shares() if share is not self]
            _shares = tuple(map(weakref.ref, others))
        self.held, self.on_change = lambda: 0, lambda: None
        for other in others:
            other.on_change()
