"""Planning each step, and committing its result. Only this changes a request's status.

A step takes every decode, and then prefill chunks up to a token budget. So a long prompt never
stalls the others, and a newcomer never waits for them to finish.
"""

import collections
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from kvmem_core.cache.branch import Name
from kvmem_core.cache.keys import common_length
from kvmem_core.cache.pages import Seal
from kvmem_core.cache.pool import Demand
from kvmem_core.cache.spec import PAGE
from kvmem_core.engine.plan import Feed
from kvmem_core.engine.request import Event, Kind, Request, Status
from kvmem_core.engine.speculation import Speculator
from kvmem_core.errors import KVMemError
from kvmem_core.tiers.tiers import Tiers
from kvmem_core.tiers.turn import Turn

if TYPE_CHECKING:
    from kvmem_core.chat.format import ChatFormat
    from kvmem_core.model.sampling import Sample

log = logging.getLogger("kvmem")

Plan = dict[Request, Feed]

_MAX_IDLE_JOBS = 64
# A framework's next call often comes within milliseconds, and should not wait for an idle step.
IDLE_AFTER_SECONDS = 0.02
_FAIR_STEP = 4  # every so often the oldest prompt goes first, not the shortest


class Scheduler:
    def __init__(
        self,
        tiers: Tiers,
        chat: "ChatFormat",
        chunk: int,
        max_batch: int,
        speculator: Speculator | None = None,
    ) -> None:
        self.speculator = speculator
        self._tiers = tiers
        self._chat = chat
        self._chunk = chunk
        self._max_batch = max_batch
        self._steps = itertools.count()
        self._busy_at = 0.0
        self._flushes: list[tuple[set[Request], Callable[[], None]]] = []
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []  # oldest first, those that are loading among them
        self.idle: list[Request] = []
        self.blocked = False  # the next request does not fit, and nothing has changed since

    @property
    def requests(self) -> list[Request]:
        return [*self.running, *self.waiting, *self.idle]

    @property
    def idle_in(self) -> float:
        """Seconds until an idle prefill may start."""
        return max(0, self._busy_at + IDLE_AFTER_SECONDS - time.monotonic())

    def add(self, request: Request) -> None:
        for other in self.requests:
            prompt = other.turn.prompt
            if other.kind is not Kind.CALL and prompt.name == request.turn.prompt.name:
                # This turn does that work itself.
                other.cancelled |= common_length(prompt.tokens, request.tokens) >= prompt.stem()
        self.waiting.append(request)

    def cancel_idle_prefills(self, name: Name) -> None:
        """Drop the engine's own work for an agent. With no pages left, it would start from zero."""
        for request in self.requests:
            if request.kind is not Kind.CALL and request.turn.prompt.name == name:
                request.cancelled = True

    def after_idle_prefills(self, then: Callable[[], None]) -> None:
        """Run the idle prefills now, and then call `then`. The disk gets what memory would hold."""
        self.waiting += self.idle
        self.idle.clear()
        pending = {request for request in self.requests if request.kind is not Kind.CALL}
        for request in pending:
            request.kind = Kind.FLUSH
        self._flushes.append((pending, then))
        self._start_flushes()

    def plan(self) -> Plan:
        """Admit what fits, and choose the tokens that each running request is to feed."""
        for request in self.requests:
            if request.cancelled:
                self.abort(request, KVMemError("the request was cancelled"))
            elif request.time_left == 0:
                self.abort(request, request.timed_out())
        self._admit_all()
        for request in [r for r in self.running if r.status is Status.RUNNING]:
            if not request.turn.sequence.remaining:  # all of a prime was cached
                self._finish(request)
        plan = self._fit()
        if self.speculator and (wider := self.speculator.extend(plan)) is not plan:
            # A draft may fill its page. It is not worth a wait for the room to seal it.
            return wider if self._make_room(wider) == "ready" else plan
        return plan

    def commit(self, plan: Plan, samples: "Sequence[Iterable[Sample]]") -> None:
        """Accept the tokens that proved right, seal the pages that they filled, and emit."""
        chunks: dict[Request, list[Event]] = {}
        seals: dict[Request, list[Seal]] = {}
        for (request, feed), drawn in zip(plan.items(), samples, strict=True):
            try:
                accepted, chunks[request] = _accept(feed, drawn)
                if feed.samples > 1 and self.speculator:
                    accepted = self.speculator.settle(request, feed, accepted)
                seals[request] = feed.sequence.advance(accepted)
            except Exception as error:  # noqa: BLE001  the engine must outlive any one request
                self.fail(request, error)
        try:
            self._tiers.pages.seal([seal for own in seals.values() for seal in own])
        except Exception as error:  # noqa: BLE001  as above
            for request in [request for request, own in seals.items() if own]:
                self.fail(request, error)
        for request in (request for request in plan if request.status is Status.RUNNING):
            if plan[request].samples and request.first_token is None:
                request.first_token = time.perf_counter() - request.started
            for chunk in chunks[request]:
                request.emit(chunk)
            generation = request.generation
            if generation.over if generation else not request.turn.sequence.remaining:
                self._finish(request)

    def abort(self, request: Request, error: Exception) -> None:
        """End a request early, and keep what it has computed."""
        self._tiers.commit(request.turn)
        self.fail(request, error)

    def fail(self, request: Request, error: Exception) -> None:
        """End a request with an error, and keep nothing of it."""
        if not isinstance(error, KVMemError):
            cause, error = error, KVMemError(f"the request failed: {error!r}")
            error.__cause__ = cause
        self._retire(request)
        request.emit(error)

    def _admit_all(self) -> None:
        for request in list(self.running):
            if request.kind is Kind.IDLE and self.waiting:
                self._preempt(request)
            elif request.status is Status.LOADING:
                self._admit(request)
        if self.idle and not (self.waiting or self.running or self.blocked or self.idle_in):
            self._admit(self.idle[0])
        for request in list(self.waiting):
            if self.blocked or len(self.running) >= self._max_batch:
                break
            self._admit(request)

    def _admit(self, request: Request) -> None:
        try:
            admission = self._tiers.admit(request.turn)
        except KVMemError as error:
            self.fail(request, error)
            return
        self.blocked |= admission == "no room"
        status = {"ready": Status.RUNNING, "loading": Status.LOADING}.get(admission, Status.WAITING)
        self._move(request, status)

    def _preempt(self, request: Request) -> None:
        """Keep its progress as a branch, which can move to disk, and let it resume from there."""
        self._tiers.commit(request.turn)
        self._tiers.release(request.turn, for_good=False)
        self._move(request, Status.WAITING)
        self.blocked = False

    def _move(self, request: Request, status: Status) -> None:
        queue = self.idle if request.kind is Kind.IDLE else self.waiting
        source = queue if request.status is Status.WAITING else self.running
        target = queue if status is Status.WAITING else self.running
        request.status = status
        if status is Status.FINISHED or source is not target:
            source.remove(request)
            if status is not Status.FINISHED:
                target.insert(0 if target is queue else len(target), request)

    def _fit(self) -> Plan:
        """Pick a step for which the pools have room. The youngest request yields if need be."""
        while plan := self._pick():
            if (room := self._make_room(plan)) != "full":
                return plan if room == "ready" else {r: f for r, f in plan.items() if not f.demand}
            if len(self.running) > 1:
                self._preempt(self.running[-1])
                self.blocked = True
            else:
                self.fail(self.running[0], self._tiers.no_room(self.running[0].turn))
        return {}

    def _make_room(self, plan: Plan) -> str:
        total: Demand = sum(filter(None, (f.demand for f in plan.values())), collections.Counter())
        return self._tiers.make_room(total) if total else "ready"

    def _pick(self) -> Plan:
        ready = [request for request in self.running if request.status is Status.RUNNING]
        plan = {r: _feed(r, 1) for r in ready if r.turn.sequence.remaining == 1}
        prompts = [request for request in ready if request not in plan]
        if prompts and next(self._steps) % _FAIR_STEP:
            prompts.sort(key=lambda request: request.turn.sequence.remaining)
        budget = self._chunk
        for request in prompts:
            # An idle prefill takes small steps, so that it can yield at once.
            small = request.kind is Kind.IDLE
            size = max(PAGE, self._chunk // 8 // PAGE * PAGE) if small else self._chunk
            if (count := request.turn.sequence.next_chunk(size)) <= budget:
                plan[request] = _feed(request, count)
                budget -= count
        return plan

    def _finish(self, request: Request) -> None:
        turn, generation, history = request.turn, request.generation, None
        try:
            last = request.last_chunk()
        except Exception as error:  # noqa: BLE001  as above
            self.fail(request, error)
            return
        if request.kind is Kind.CALL and turn.cache:
            log.info("agent %r: %s", turn.prompt.name.agent, turn.cache.reason)
        self._move(request, Status.FINISHED)
        request.emit(last)
        try:
            history = generation and self._chat.history(generation.prompt, generation.parser)
        except Exception:  # a template's own code may raise anything
            log.debug("the reply cannot be rendered as history", exc_info=True)
        self._tiers.commit(turn, history.messages if history else turn.prompt.messages)
        wanted = history and history.replaces_prompt and not turn.agent.erased
        if history and wanted and turn.sequence.worth_prefilling(history.tokens):
            prompt = dataclasses.replace(
                turn.prompt, tokens=history.tokens, messages=history.messages
            )
            self.idle.append(Request(Turn(prompt, background=True), kind=Kind.IDLE))
            self.idle[0].cancelled |= len(self.idle) > _MAX_IDLE_JOBS
        self._retire(request)

    def _retire(self, request: Request) -> None:
        if request.kind is not Kind.IDLE:
            self._busy_at = time.monotonic()
        if request.status is not Status.FINISHED:
            self._move(request, Status.FINISHED)
        self._tiers.release(request.turn)
        self.blocked = False
        self._start_flushes()

    def _start_flushes(self) -> None:
        for flush in list(self._flushes):
            if all(request.status is Status.FINISHED for request in flush[0]):
                self._flushes.remove(flush)
                flush[1]()


def _feed(request: Request, count: int) -> Feed:
    sequence = request.turn.sequence
    tokens = sequence.chain.tokens[sequence.length :][:count]
    if not (generation := request.generation) or count < sequence.remaining:
        return Feed(sequence, tokens)
    # Only a decode looks ahead: not for a first token, nor past the last, nor into a new page.
    ahead = count == 1 and 0 < generation.count < generation.max_tokens - 1
    return Feed(sequence, tokens, 1, generation, ahead and (sequence.length + 1) % PAGE > 0)


def _accept(feed: Feed, samples: "Iterable[Sample]") -> tuple[int, list[Event]]:
    """Take samples while each equals the guess after it. Returns the tokens kept, and chunks."""
    kept, chunks = len(feed.tokens) - feed.samples, []
    for sample in samples:
        assert feed.generation
        chunks.append(feed.generation.accept(sample))
        feed.sequence.chain.append(sample.token)
        kept += 1
        if feed.generation.over or kept == len(feed.tokens) or feed.tokens[kept] != sample.token:
            break
    return kept, list(filter(None, chunks))
