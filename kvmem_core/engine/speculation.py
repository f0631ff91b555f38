"""Adding drafts to a plan, as many as are worth what a wider step costs on this machine."""

import collections
import dataclasses
import itertools
import statistics
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvmem_core.cache.spec import PAGE
from kvmem_core.engine.drafter import AcceptanceRates, Drafter
from kvmem_core.engine.plan import Feed
from kvmem_core.engine.request import Plan, Request

# A step's width is its drafted tokens in all. There are few widths, since each is compiled anew.
WIDTHS = (0, 1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63)
_SHORT_PASS = 64  # tokens. A longer pass takes the kernels of a prefill.
_MIN_GAIN = 1.03
# What a drafted token is taken to cost, in plain steps, until its width has been timed. It is low,
# so that every width gets tried.
_UNTRIED_COST = 0.03
_TIMINGS = 5  # kept for each width
_STALE_AFTER_STEPS = 2000
_LONGEST_REST = 16  # steps without a search for drafts, in a batch that keeps finding none

Shape = tuple[int, int]  # a batch's sequences and their context, each rounded to a power of two


class _Estimate(NamedTuple):
    seconds: float
    expires: int  # at this count of timed steps


class _Timer(NamedTuple):
    shape: Shape
    width: int
    started: float


class StepCosts:
    """The recent times of decode steps, by their batch's shape and their width."""

    def __init__(self) -> None:
        self._times: dict[tuple[Shape, int], collections.deque[float]] = {}
        self._estimates: dict[Shape, dict[int, _Estimate]] = {}
        self._steps = 0

    def note(self, shape: Shape, width: int, seconds: float) -> None:
        self._steps += 1
        times = self._times.setdefault((shape, width), collections.deque(maxlen=_TIMINGS))
        times.append(seconds)
        if len(times) > 1:  # a first run may compile
            # A width that looks slow is not tried again until its estimate expires. So an
            # estimate from fewer timings expires sooner.
            lifetime = _STALE_AFTER_STEPS // 4 ** (_TIMINGS - len(times))
            estimate = _Estimate(statistics.median_low(times), self._steps + lifetime)
            self._estimates.setdefault(shape, {})[width] = estimate

    def relative(self, shape: Shape) -> list[float] | None:
        """Return each width's cost in plain steps, or None until a plain step has been timed."""
        estimates = self._estimates.get(shape, {})
        known = {width: e.seconds for width, e in estimates.items() if self._steps < e.expires}
        if 0 not in known:
            return None
        costs = [1.0]
        for narrower, width in itertools.pairwise(WIDTHS):
            if width in known:
                costs.append(max(1, known[width] / known[0]))
            else:
                costs.append(costs[-1] + _UNTRIED_COST * (width - narrower))
        return costs


def best_width(chances: Sequence[float], sequences: int, costs: Sequence[float]) -> int:
    """Return how many of the likeliest drafted tokens give the most tokens for the time."""
    expected = list(itertools.accumulate(sorted(chances, reverse=True), initial=sequences))
    rates = {
        w: expected[w] / cost for w, cost in zip(WIDTHS, costs, strict=True) if w < len(expected)
    }
    width = max(rates, key=rates.__getitem__)
    return width if rates[width] > _MIN_GAIN * sequences else 0


class Speculator:
    """Adds drafts to an engine's steps, up to `most` tokens a step.

    `shares_pass` says whether the drafts of several sequences can run in one pass. `rewinds` says
    whether the model can go back to any drafted token. `looks_ahead` says whether the runner
    queues the next decode early.
    """

    def __init__(self, most: int, *, shares_pass: bool, rewinds: bool, looks_ahead: bool) -> None:
        self.costs = StepCosts()
        self._most = most
        self._shares_pass = shares_pass
        self._rewinds = rewinds
        self._looks_ahead = looks_ahead
        self._rates = AcceptanceRates()
        self._drafters: weakref.WeakKeyDictionary[Request, Drafter] = weakref.WeakKeyDictionary()
        self._timer: _Timer | None = None  # for the step that is running
        self._queued = False  # the device already has the next step, without drafts
        self._misses = 0  # searches in a row that found no draft worth checking
        self._rest = 0  # steps until the next search

    def extend(self, plan: Plan) -> Plan:
        """Return the plan with drafts. Call it for every plan, since it times the steps."""
        now = time.perf_counter()
        timer = self._timer
        was_queued = self._queued
        self._timer = None
        self._queued = False
        if not self._can_draft(plan):
            return plan
        context = sum(feed.sequence.length for feed in plan.values())
        shape = (len(plan) - 1).bit_length(), (context // 1024).bit_length()
        if timer and timer.shape == shape:
            self.costs.note(shape, timer.width, now - timer.started)
        drafts = self._drafts(plan, shape)
        if drafts and was_queued:
            # Use the step that is queued, and queue no other, so that the next one can draft.
            return {request: dataclasses.replace(f, ahead=False) for request, f in plan.items()}
        if drafts:
            plan = plan | {r: _with_draft(plan[r], draft) for r, draft in drafts.items()}
        self._queued = self._looks_ahead and all(feed.ahead for feed in plan.values())
        # A plain step that starts or ends a run of queued steps takes an untypical time.
        if drafts or was_queued == self._queued == self._looks_ahead:
            self._timer = _Timer(shape, sum(map(len, drafts.values())), now)
        return plan

    def keepable(self, feed: Feed, accepted: int) -> int:
        """Return how many of a feed's accepted tokens its sequence can keep."""
        # A recurrent state that cannot rewind keeps all or none. The next step feeds them again.
        return accepted if self._rewinds or accepted == len(feed.tokens) else 0

    def _can_draft(self, plan: Plan) -> bool:
        if not plan or (len(plan) > 1 and not self._shares_pass):
            return False
        return all(map(_is_decode, plan.values()))

    def _drafts(self, plan: Plan, shape: Shape) -> dict[Request, list[int]]:
        """Choose the batch's likeliest drafted tokens, as many as are worth their cost."""
        self._rest -= 1
        if self._rest > 0:
            return {}
        costs = self.costs.relative(shape)
        if not costs:
            return {}
        drafts = {}
        ranked = []
        for request, feed in plan.items():
            drafts[request], chances = self._propose(request, feed)
            ranked += [(chance, request) for chance in chances]
        ranked.sort(key=lambda pair: -pair[0])
        most = min(self._most, max(0, _SHORT_PASS - len(plan)))
        width = best_width([chance for chance, _ in ranked[:most]], len(plan), costs)
        # A search costs each sequence some microseconds, which add up in a large batch.
        self._misses = 0 if width else self._misses + 1
        self._rest = min(self._misses * len(plan) // 16, len(plan), _LONGEST_REST)
        counts = collections.Counter(request for _, request in ranked[:width])
        return {request: drafts[request][:count] for request, count in counts.items()}

    def _propose(self, request: Request, feed: Feed) -> tuple[list[int], list[float]]:
        generation = feed.generation
        tokens = feed.sequence.chain.tokens
        assert generation
        if request not in self._drafters:
            self._drafters[request] = Drafter(tokens, request.turn.agent.texts(), self._rates)
        forced = generation.constraint.forced() if generation.constraint else ()
        draft, chances = self._drafters[request].propose(tokens, forced)
        # A draft stops at the end of its page. A token beyond would read that page before it is
        # quantized, and so get other logits than in plain decoding.
        room = PAGE - feed.sequence.length % PAGE - len(feed.tokens)
        room = max(0, min(room, generation.max_tokens - generation.count - 1))
        return draft[:room], chances[:room]


def _is_decode(feed: Feed) -> bool:
    return bool(feed.generation and feed.generation.count) and len(feed.tokens) == 1


def _with_draft(feed: Feed, draft: list[int]) -> Feed:
    tokens = np.array(feed.tokens.tolist() + draft, np.int32)
    return Feed(feed.sequence, tokens, 1 + len(draft), feed.generation, shift=feed.shift)
