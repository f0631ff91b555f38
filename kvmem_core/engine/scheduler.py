"""Planning each step, and committing its result. Only the scheduler changes a request's status.

A step takes every decode, and then prefill chunks up to a token budget. So a long prompt never
stalls the others, and a newcomer never waits for them to finish.

A turn is committed before its caller gets the reply, so whatever the caller does next sees it.
"""

import collections
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

from kvmem_core.cache.messages import Messages
from kvmem_core.cache.pages import Seal
from kvmem_core.cache.pool import Demand
from kvmem_core.cache.spec import PAGE
from kvmem_core.engine.plan import Feed
from kvmem_core.engine.request import Plan, Priority, Request, Status
from kvmem_core.engine.speculation import Speculator
from kvmem_core.engine.transcript import Offload
from kvmem_core.errors import KVMemError
from kvmem_core.tiers.tiers import Tiers
from kvmem_core.types import Chunk

if TYPE_CHECKING:
    from kvmem_core.model.sampling import Sample

log = logging.getLogger("kvmem")

# A framework's next call often comes within milliseconds, and should not wait for an idle step.
IDLE_AFTER_SECONDS = 0.02
# The shortest prompt is prefilled first, except in one step of this many, when the oldest is.
_FAIR_STEP = 4


class Scheduler:
    def __init__(
        self,
        tiers: Tiers,
        offload: Offload,
        chunk: int,
        max_batch: int,
        speculator: Speculator | None = None,
    ) -> None:
        self.speculator = speculator
        self._tiers = tiers
        self._offload = offload
        self._chunk = chunk
        self.chunk_beside_decodes = chunk  # a backend may want a shorter one
        self.long_context = math.inf  # as `Backend.long_context`
        self._idle_chunk = max(PAGE, chunk // 8 // PAGE * PAGE)  # small, to give way at once
        self._max_batch = max_batch
        self._steps = itertools.count()
        self._busy_at = 0.0
        self._blocked = False  # the next request does not fit, and nothing has changed since
        self._rendering: set[Request] = set()
        self.waiting: list[Request] = []
        self.running: list[Request] = []  # oldest first, including those that are loading
        self.ending: list[Request] = []
        # Called for each request that ran to its end, after its commit and before its release.
        self.on_finish: Callable[[Request, Messages], None] = lambda request, messages: None

    @property
    def requests(self) -> list[Request]:
        return [*self.running, *self.waiting, *self.ending]

    @property
    def idle_in(self) -> float:
        """Seconds until the pause since the last call is long enough for an idle prefill."""
        return max(0, self._busy_at + IDLE_AFTER_SECONDS - time.monotonic())

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def render_stems(self) -> None:
        """Call it once a pass is on its way. Any sooner, rendering would delay the pass."""
        for request in self._ready():
            self._render_stem(request)

    def promote(self, request: Request) -> None:
        """Run an idle prefill like a call, since a flush waits for it."""
        request.priority = Priority.FLUSH

    def retry_admission(self) -> None:
        """Try again to admit a request that did not fit. Call it when memory may have come free."""
        self._blocked = False

    def plan(self) -> Plan:
        """Admit what fits, and choose the tokens that each running request is to feed."""
        for request in [*self.running, *self.waiting]:
            if request.cancelled:
                self.abort(request, KVMemError("the request was cancelled"))
            elif request.time_left == 0:
                self.abort(request, request.timed_out())
        self._admit_all()
        for request in self._ready():
            if not request.turn.sequence.remaining:  # a prime that was cached whole
                self._end(request)
        plan = self._fit()
        drafted = self.speculator.extend(plan) if self.speculator else plan
        # A draft may fill its page, and is not worth waiting for the room to seal that.
        if drafted is not plan and self._make_room(drafted) == "ready":
            return drafted
        return plan

    def commit(self, plan: Plan, samples: "Sequence[Iterable[Sample]]") -> None:
        """Accept the sampled tokens, seal the pages that they filled, and emit their chunks."""
        chunks: dict[Request, list[Chunk]] = {}
        seals: dict[Request, list[Seal]] = {}
        for (request, feed), drawn in zip(plan.items(), samples, strict=True):
            try:
                kept, chunks[request] = _accept(feed, drawn)
                if feed.drafted and self.speculator:
                    request.drafted += feed.drafted
                    request.accepted += kept - 1
                    kept = self.speculator.keepable(feed, kept)
                seals[request] = feed.sequence.advance(kept)
            except Exception as error:  # noqa: BLE001  the engine must outlive any one request
                self.fail(request, error)
        self._seal(seals)
        for request, feed in plan.items():
            if request.status is not Status.RUNNING:
                continue
            for chunk in chunks[request]:
                request.emit(chunk)
            if feed.samples and request.first_token is None:
                request.first_token = time.perf_counter() - request.started
            generation = request.generation
            if generation.over if generation else not feed.sequence.remaining:
                self._end(request)

    def abort(self, request: Request, error: KVMemError) -> None:
        """End a request early, and keep what it has computed."""
        if request.status is not Status.ENDING:
            request.error = error
            self._end(request)

    def fail(self, request: Request, error: Exception) -> None:
        """End a request with an error, and keep nothing of it."""
        if not isinstance(error, KVMemError):
            cause = error
            error = KVMemError(f"the request failed: {cause!r}")
            error.__cause__ = cause
        self._release(request)
        request.emit(error)

    def _ready(self) -> list[Request]:
        return [request for request in self.running if request.status is Status.RUNNING]

    def _admit_all(self) -> None:
        wanted = any(request.priority is not Priority.IDLE for request in self.waiting)
        for request in self.running.copy():
            if request.priority is Priority.IDLE and wanted:
                self._preempt(request)
            elif request.status is Status.LOADING:
                self._admit(request)
        for request in self.waiting.copy():
            if self._blocked or len(self.running) >= self._max_batch:
                break
            if self._may_start(request):
                self._admit(request)

    def _may_start(self, request: Request) -> bool:
        if request.priority is Priority.IDLE:
            return len(self.requests) == 1 and not self.idle_in
        # After a cancel, the agent's next turn resumes from what is about to be committed.
        return all(other.name != request.name for other in self.ending)

    def _admit(self, request: Request) -> None:
        try:
            admission = self._tiers.admit(request.turn)
        except KVMemError as error:
            self.fail(request, error)
            return
        if admission == "no room":
            self._blocked = True
        status = {"ready": Status.RUNNING, "loading": Status.LOADING}.get(admission, Status.WAITING)
        self._move(request, status)

    def _preempt(self, request: Request) -> None:
        """Keep its progress as a branch, which can move to disk, and let it resume from there."""
        self._store(request)
        self._tiers.release(request.turn, for_good=False)
        self._move(request, Status.WAITING)
        self._blocked = False

    def _move(self, request: Request, status: Status) -> None:
        source = self._list_for(request.status)
        target = self._list_for(status)
        request.status = status
        if source is target:
            return
        source.remove(request)
        if status is Status.WAITING:
            target.insert(0, request)  # it has had its wait
        else:
            target.append(request)

    def _list_for(self, status: Status) -> list[Request]:
        match status:
            case Status.WAITING:
                return self.waiting
            case Status.LOADING | Status.RUNNING:
                return self.running
            case Status.ENDING:
                return self.ending
            case Status.FINISHED:
                return []

    def _fit(self) -> Plan:
        """Pick a step for which the pools have room. The youngest request gives way if need be."""
        while plan := self._pick():
            room = self._make_room(plan)
            if room == "ready":
                return plan
            if room == "wait" or self.ending:  # memory is about to come free
                return {request: feed for request, feed in plan.items() if not feed.demand}
            youngest = self.running[-1]
            if len(self.running) > 1:
                self._preempt(youngest)
                self._blocked = True
            else:
                self.fail(youngest, self._tiers.no_room(youngest.turn))
        return {}

    def _make_room(self, plan: Plan) -> str:
        total: Demand = collections.Counter()
        for feed in plan.values():
            total.update(feed.demand)
        return self._tiers.make_room(total) if total else "ready"

    def _pick(self) -> Plan:
        """Choose every decode, and the prefill chunks that fit the token budget."""
        plan: Plan = {}
        prefilling = []
        for request in self._ready():
            if request.turn.sequence.remaining == 1:
                plan[request] = _feed(request, 1)
            else:
                prefilling.append(request)
        if prefilling and next(self._steps) % _FAIR_STEP:
            prefilling.sort(key=lambda request: request.turn.sequence.remaining)
        chunk = self.chunk_beside_decodes if plan else self._chunk
        long_context = self.long_context if plan else math.inf
        budget: float = chunk
        for request in prefilling:
            size = self._idle_chunk if request.priority is Priority.IDLE else chunk
            cost = max(1, request.turn.sequence.length / long_context)  # of a token
            count = _chunk_length(request, size, cost)
            if count * cost <= budget or budget == chunk:  # an image that cannot be cut exceeds it
                plan[request] = _feed(request, count)
                budget -= count * cost
        return plan

    def _seal(self, seals: dict[Request, list[Seal]]) -> None:
        try:
            self._tiers.pages.seal(list(itertools.chain.from_iterable(seals.values())))
        except Exception as error:  # noqa: BLE001  the engine must outlive any one request
            for request, own in seals.items():
                if own:
                    self.fail(request, error)

    def _render_stem(self, request: Request) -> None:
        """Have the request's stem rendered on another thread, unless it has one."""
        if not request.transcript or request.stem is not None or request in self._rendering:
            return

        def rendered(stem: "Future[int]") -> None:
            self._rendering.remove(request)
            if error := stem.exception():  # a template's own code may raise anything
                log.debug("the stem cannot be rendered", exc_info=error)
            request.stem = len(request.prompt.tokens) if error else stem.result()
            if request.status is Status.ENDING:
                self._complete(request)

        self._rendering.add(request)
        self._offload(request.transcript.render_stem, rendered)

    def _end(self, request: Request) -> None:
        """Stop computing a request, and complete it as soon as its stem is known."""
        if request.turn.lease and request.transcript and request.stem is None:
            self._render_stem(request)
            self._move(request, Status.ENDING)
        else:
            self._complete(request)

    def _store(self, request: Request, messages: Messages | None = None) -> None:
        # A preempted request may have no stem yet. It replaces that branch itself when it ends.
        stem = len(request.prompt.tokens) if request.stem is None else request.stem
        self._tiers.commit(request.turn, stem, messages)

    def _complete(self, request: Request) -> None:
        """Commit a request, release its memory, and tell its caller."""
        turn = request.turn
        if request.error:
            self._store(request)
            self.fail(request, request.error)
            return
        try:
            last = request.last_chunk()
            messages = request.transcript.messages() if request.transcript else turn.messages
        except Exception as error:  # noqa: BLE001  the engine must outlive any one request
            self.fail(request, error)
            return
        if request.priority is Priority.CALL and turn.cache:
            log.info("agent %r: %s", request.name.agent, turn.cache.reason)
        self._store(request, messages)
        self.on_finish(request, messages)
        self._release(request)
        request.emit(last)

    def _release(self, request: Request) -> None:
        if request.priority is not Priority.IDLE:
            self._busy_at = time.monotonic()
        self._tiers.release(request.turn)
        self._move(request, Status.FINISHED)
        self._blocked = False


def _chunk_length(request: Request, size: int, cost: float) -> int:
    """Where a token costs more, feed fewer, so that a long history stalls nobody for longer."""
    sequence = request.turn.sequence
    count = sequence.next_chunk(size)
    if cost > 1:
        new = max(len(request.prompt.tokens) - request.turn.cached_tokens, count)
        count = min(count, math.ceil(min(size, new) / cost))
    return request.prompt.run_length(sequence.length, count)


def _feed(request: Request, count: int) -> Feed:
    sequence = request.turn.sequence
    generation = request.generation
    start = sequence.length
    tokens = request.prompt.inputs(start, sequence.chain.tokens[start : start + count])
    shift = request.prompt.shift(start)
    if not generation or count < sequence.remaining:
        return Feed(sequence, tokens, shift=shift)
    # The next decode can be queued early if this is a decode too, the reply has room for another
    # token, and that token falls in the same page.
    decodes = count == 1 and 0 < generation.count < generation.max_tokens - 1
    same_page = (start + 1) % PAGE > 0
    return Feed(sequence, tokens, 1, generation, ahead=decodes and same_page, shift=shift)


def _accept(feed: Feed, samples: "Iterable[Sample]") -> tuple[int, list[Chunk]]:
    """Take samples until one differs from the draft. Returns the fed tokens to keep, and chunks."""
    kept = len(feed.tokens) - feed.samples
    chunks = []
    for sample in samples:
        assert feed.generation
        if chunk := feed.generation.accept(sample):
            chunks.append(chunk)
        feed.sequence.chain.append(sample.token)
        kept += 1
        if feed.generation.over or kept == len(feed.tokens) or feed.tokens[kept] != sample.token:
            break
    return kept, chunks
