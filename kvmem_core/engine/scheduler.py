"""Who runs in the next step. It holds no tensors.

A step takes every decode, and then prefill chunks up to a token budget. So a long prompt never
stalls the others, and a newcomer never waits for them to finish.
"""

import collections
import itertools
import time
from collections.abc import Callable

from kvmem_core.cache.keys import common_length
from kvmem_core.cache.sequence import Demand, peak_bytes
from kvmem_core.cache.spec import PAGE
from kvmem_core.config import format_size
from kvmem_core.engine.request import Request
from kvmem_core.engine.tiers import Tiers, bytes_of
from kvmem_core.errors import CapacityError

Batch = list[tuple[Request, int]]  # with the number of tokens to compute

_MAX_IDLE_JOBS = 64
# A framework's next call often comes within milliseconds, and should not wait for an idle step.
IDLE_AFTER_SECONDS = 0.02
_FAIR_STEP = 4  # every so often the oldest prompt goes first, not the shortest


class Scheduler:
    def __init__(
        self, tiers: Tiers, chunk: int, max_batch: int, fail: Callable[[Request, Exception], None]
    ) -> None:
        self._tiers = tiers
        self._spec = tiers.pages.spec
        self._max_batch = max_batch
        self._fail = fail
        self._steps = itertools.count()
        self._busy_at = 0.0
        self.chunk = chunk
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []  # oldest first
        self.idle: list[Request] = []  # prefills that run only while nothing else does
        self.blocked = False  # the next request does not fit, and nothing has changed since

    @property
    def requests(self) -> list[Request]:
        return [*self.running, *self.waiting, *self.idle]

    @property
    def idle_in(self) -> float:
        """Seconds until an idle prefill may start."""
        return max(0, self._busy_at + IDLE_AFTER_SECONDS - time.monotonic())

    def add_idle(self, request: Request) -> None:
        self.idle.append(request)
        if len(self.idle) > _MAX_IDLE_JOBS:
            self.idle[0].cancelled = True

    def promote_idle(self) -> None:
        self.waiting += self.idle
        self.idle.clear()
        for request in self.requests:
            request.idle = False

    def remove(self, request: Request) -> None:
        if not request.idle:
            self._busy_at = time.monotonic()
        if request in self.running:
            self.running.remove(request)
            request.sequence.release()
        else:
            (self.idle if request in self.idle else self.waiting).remove(request)
        self.blocked = False

    def suspend(self, request: Request) -> None:
        """Keep its progress as a branch, which can move to disk, and let it resume from there."""
        if request.computed_any:
            self._tiers.commit(request)
        self.remove(request)
        if request.idle:
            self.idle.insert(0, request)
        else:
            self.waiting.appendleft(request)

    def schedule(self) -> Batch:
        self._check_loads()
        if self.waiting:
            for request in [request for request in self.running if request.idle]:
                self.suspend(request)
        elif self._may_start_idle() and self._admit(self.idle[0]):
            self.running.append(self.idle.pop(0))
        self._admit_waiting()
        while batch := self._pick():
            demand: Demand = collections.Counter()
            for request, count in batch:
                demand.update(request.sequence.demand(count))
            room = self._tiers.make_room(+demand)
            if room == "ready":
                return batch
            if room == "wait":
                return [item for item in batch if not +item[0].sequence.demand(item[1])]
            if len(self.running) > 1:
                self.suspend(self.running[-1])
                self.blocked = True
            else:
                self._fail(self.running[0], self._no_room(self.running[0]))
        return []

    def _may_start_idle(self) -> bool:
        return bool(self.idle) and not (self.running or self.blocked or self.idle_in)

    def _check_loads(self) -> None:
        for request in [request for request in self.running if request.loading]:
            statuses = {page.status for page in request.sequence.held()}
            if "failed" in statuses:
                request.failed_loads += 1
                request.cache = None if len(request.chain) == len(request.tokens) else request.cache
                self.suspend(request)
            elif "loading" not in statuses:
                request.loading = False

    def _admit_waiting(self) -> None:
        for request in list(self.waiting):
            if self.blocked or len(self.running) >= self._max_batch:
                return
            if request.fetching:
                continue
            if request.follows:
                leader, end = request.follows
                if leader in self.running and leader.sequence.length < end:
                    continue
                request.follows = None
            if self._admit(request):
                self.waiting.remove(request)
                self.running.append(request)

    def _admit(self, request: Request) -> bool:
        tiers = self._tiers
        hit, places = tiers.find(request)
        if tiers.fetcher and tiers.fetcher.delays(request, hit):
            return False
        if self._follow(request, hit.position):
            return False
        length = len(request.chain)
        size = peak_bytes(self._spec, length, self.chunk, len(request.marks))
        if request.marks and not tiers.fits(size, hit.entries, []):
            request.marks = ()  # a reply matters more than its checkpoints
            size = peak_bytes(self._spec, length, self.chunk)
        # Alone, it may as well try: the estimate is an upper bound.
        if self.running and not tiers.fits(size, hit.entries, self.running):
            self.blocked = True
            return False
        pages = tiers.acquire(hit.entries, places)
        if pages == "full" and not self.running:
            self._fail(request, self._no_room(request))
        elif isinstance(pages, str):
            self.blocked = True
        else:
            request.peak_bytes = size
            tiers.start(request, hit, pages)
            return True
        return False

    def _follow(self, request: Request, cached: int) -> bool:
        """Wait for a running prompt that is about to compute the same prefix."""
        for other in self.running:
            if other.sequence.remaining > 1 and other.chain.id_at(0) == request.chain.id_at(0):
                end = common_length(other.chain.tokens, request.chain.tokens[:-1]) // PAGE * PAGE
                if not self._spec.rewinds:
                    end = max((mark for mark in other.marks if mark < end + PAGE), default=0)
                if end > other.sequence.length and end >= cached + 2 * PAGE:
                    request.follows = (other, end)
                    return True
        return False

    def _pick(self) -> Batch:
        ready = [r for r in self.running if not r.loading and r.sequence.remaining]
        batch = [(request, 1) for request in ready if request.sequence.remaining == 1]
        prompts = [request for request in ready if request.sequence.remaining > 1]
        if prompts and next(self._steps) % _FAIR_STEP:
            prompts.sort(key=lambda request: request.sequence.remaining)
        budget = self.chunk
        for request in prompts:
            # An idle prefill takes small steps, so that it can yield at once.
            size = max(PAGE, self.chunk // 8 // PAGE * PAGE) if request.idle else self.chunk
            if (count := request.sequence.next_chunk(size)) <= budget:
                batch.append((request, count))
                budget -= count
        return batch

    def _no_room(self, request: Request) -> CapacityError:
        size = peak_bytes(self._spec, len(request.chain), self.chunk)
        pinned = bytes_of(set(self._tiers.pinned_pages()))
        return CapacityError(
            f"{len(request.chain)} tokens need {format_size(size)} of cache memory, but "
            f"memory_budget is {format_size(self._tiers.pages.budget)} and pinned agents hold "
            f"{format_size(pinned)} of it"
        )
