"""Adding drafts to a plan, as many as are worth what a wider step costs on this machine."""

import collections
import dataclasses
import itertools
import statistics
import time
import weakref
from collections.abc import Sequence

import numpy as np

from kvmem_core.cache.spec import PAGE
from kvmem_core.engine.drafter import Drafter, Record
from kvmem_core.engine.plan import Feed
from kvmem_core.engine.request import Request

# The drafted tokens that a step may have in all. They are few, since each is a shape to prepare.
WIDTHS = (0, 1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63)
_SHORT_PASS = 64  # tokens. A longer pass takes the kernels of a prefill.
_MIN_GAIN = 1.03
_UNTRIED = 0.03  # of a step for each token. It is hopeful, so that a width gets tried.
_TIMINGS = 5  # kept for each width
_STALE_AFTER_STEPS = 2000
_LONGEST_REST = 16  # steps without a look for drafts, in a batch that finds none

Shape = tuple[int, int]  # of a batch: its sequences and its context, in powers of two


class StepCosts:
    """The recent times of decode steps, by their batch and their drafted tokens."""

    def __init__(self) -> None:
        self._times: dict[tuple[Shape, int], collections.deque[float]] = {}
        self._typical: dict[Shape, dict[int, tuple[float, int]]] = {}  # and the step it is good to
        self._steps = 0

    def note(self, shape: Shape, width: int, seconds: float) -> None:
        self._steps += 1
        times = self._times.setdefault((shape, width), collections.deque(maxlen=_TIMINGS))
        times.append(seconds)
        if len(times) > 1:  # a first run may compile
            # A width that looks dear is no longer tried, so a few timings must not stand for long.
            lasts = _STALE_AFTER_STEPS >> 2 * (_TIMINGS - len(times))
            typical = statistics.median_low(times), self._steps + lasts
            self._typical.setdefault(shape, {})[width] = typical

    def relative(self, shape: Shape) -> list[float] | None:
        """Return each width's cost in plain steps, or None until a plain step has been timed."""
        typical = self._typical.get(shape, {}).items()
        known = {width: seconds for width, (seconds, until) in typical if self._steps < until}
        if 0 not in known:
            return None
        costs = [1.0]
        for before, width in itertools.pairwise(WIDTHS):
            untried = costs[-1] + _UNTRIED * (width - before)
            costs.append(max(1, known[width] / known[0]) if width in known else untried)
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
    """Drafts for an engine's batches, up to `most` tokens a step.

    `shares_pass` says whether drafts of several sequences run in one pass, `rewinds` whether the
    model can go back to any guess, and `looks_ahead` whether the runner queues the next decode.
    """

    def __init__(self, most: int, *, shares_pass: bool, rewinds: bool, looks_ahead: bool) -> None:
        self._most, self._rewinds = most, rewinds
        self._shares_pass, self._looks_ahead = shares_pass, looks_ahead
        self.costs = StepCosts()
        self._record = Record()
        self._drafters: weakref.WeakKeyDictionary[Request, Drafter] = weakref.WeakKeyDictionary()
        self._last: tuple[Shape, int, float] | None = None  # a step to time, and when it began
        self._queued = False  # the device already has this step, without drafts
        self._misses = self._rest = 0

    def extend(self, plan: dict[Request, Feed]) -> dict[Request, Feed]:
        """Return the plan with drafts. Call it for every plan, since it times the steps."""
        now, last, queued = time.perf_counter(), self._last, self._queued
        self._last, self._queued = None, False
        decodes = all(
            f.generation and f.generation.count and len(f.tokens) == 1 for f in plan.values()
        )
        if not plan or not decodes or (len(plan) > 1 and not self._shares_pass):
            return plan
        context = sum(feed.sequence.length for feed in plan.values())
        shape = (len(plan) - 1).bit_length(), (context >> 10).bit_length()
        if last and last[0] == shape:
            self.costs.note(shape, last[1], now - last[2])
        drafts = self._drafts(plan, shape)
        if drafts and queued:  # use that step, and queue no other, so that the next can draft
            return {request: dataclasses.replace(f, ahead=False) for request, f in plan.items()}
        plan = dict(plan) if drafts else plan
        for request, draft in drafts.items():
            feed = plan[request]
            tokens = np.array(feed.tokens.tolist() + draft, np.int32)
            plan[request] = Feed(feed.sequence, tokens, 1 + len(draft), feed.generation)
        self._queued = self._looks_ahead and all(feed.ahead for feed in plan.values())
        # A step that starts or ends a run of queued ones is not typical of either kind.
        if drafts or queued == self._queued == self._looks_ahead:
            self._last = shape, sum(map(len, drafts.values())), now
        return plan

    def settle(self, request: Request, feed: Feed, right: int) -> int:
        """Count a draft, of whose feed the first `right` tokens stand. Returns how many to keep."""
        request.drafted += feed.samples - 1
        request.accepted += right - 1
        # A state that cannot go back stays where it was, and the next step feeds them again.
        return right if self._rewinds or right == len(feed.tokens) else 0

    def _drafts(self, plan: dict[Request, Feed], shape: Shape) -> dict[Request, list[int]]:
        self._rest -= 1
        if self._rest > 0 or not (costs := self.costs.relative(shape)):
            return {}
        proposals = {request: self._propose(request, feed) for request, feed in plan.items()}
        ranked = [(c, request) for request, (_, chances) in proposals.items() for c in chances]
        ranked.sort(key=lambda pair: -pair[0])
        most = min(self._most, max(0, _SHORT_PASS - len(plan)))
        width = best_width([chance for chance, _ in ranked[:most]], len(plan), costs)
        # Looking costs each sequence some microseconds, which a large batch would notice.
        self._misses = 0 if width else self._misses + 1
        self._rest = min(self._misses * len(plan) // 16, len(plan), _LONGEST_REST)
        counts = collections.Counter(request for _, request in ranked[:width])
        return {request: proposals[request][0][:count] for request, count in counts.items()}

    def _propose(self, request: Request, feed: Feed) -> tuple[list[int], list[float]]:
        generation, tokens = feed.generation, feed.sequence.chain.tokens
        assert generation
        if request not in self._drafters:
            self._drafters[request] = Drafter(tokens, request.turn.agent.texts(), self._record)
        forced = generation.constraint.forced() if generation.constraint else ()
        draft, chances = self._drafters[request].propose(tokens, forced)
        # Past the end of its page, a token would read that page unpacked, unlike in a decode.
        room = PAGE - feed.sequence.length % PAGE - len(feed.tokens)
        room = max(0, min(room, generation.max_tokens - generation.count - 1))
        return draft[:room], chances[:room]
