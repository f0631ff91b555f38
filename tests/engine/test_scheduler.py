"""Plans and commits, over real tiers and with no model."""

import contextlib
import dataclasses
import queue
from types import SimpleNamespace

import numpy as np
import pytest

from kvmem import CapacityError, Chunk
from kvmem_core.cache.naming import Name
from kvmem_core.config import Config
from kvmem_core.engine.request import Request, Status
from kvmem_core.engine.scheduler import Scheduler
from kvmem_core.prompt import Prompt
from kvmem_core.store.models import ModelRecord
from kvmem_core.store.store import Store
from kvmem_core.tiers.tiers import Tiers
from kvmem_core.tiers.turn import Turn
from tests.cache.fake import FULL, pages_of

CHUNK = 128


@dataclasses.dataclass
class Counting:
    """Stands in for a generation."""

    max_tokens: int
    count: int = 0

    @property
    def over(self):
        return self.count >= self.max_tokens

    def accept(self, sample):
        self.count += 1
        return Chunk(str(sample.token))

    def last_chunk(self, reply):
        return Chunk(reply=reply)


class Bench:
    def __init__(self, budget=1 << 30, max_batch=8):
        self.pages, self.inbox = pages_of(budget=budget), queue.SimpleQueue()
        model = ModelRecord("", "", [1.0])
        self.tiers = Tiers(self.pages, Store(None, 0), None, model, Config(), CHUNK, self.inbox.put)
        self.scheduler = Scheduler(self.tiers, None, CHUNK, max_batch)
        self.events = {}

    def add(self, agent, length, reply=100, start=None):
        tokens = np.arange(length, dtype=np.int32) + (
            ord(agent) * 10_000 if start is None else start
        )
        messages = [{"role": "user", "content": agent}]
        turn = Turn(Name("default", agent), Prompt(tokens), messages, {}, generates=True)
        emit = self.events.setdefault(agent, []).append
        request = Request(turn, Counting(reply), emit=emit)
        self.scheduler.add(request)
        self.tiers.admit(request.turn)
        self.tiers.tick()
        while not request.turn.found:  # its lookup takes a step of its own
            self.inbox.get(timeout=60)()
        return request

    def commit(self, plan, tokens=(7,)):
        for feed in plan.values():
            self.pages.provide(feed.sequence.demand(len(feed.tokens)))
            feed.sequence.prepare(len(feed.tokens))
        samples = [SimpleNamespace(token=token) for token in tokens]
        self.scheduler.commit(plan, [samples[: feed.samples] for feed in plan.values()])
        self.pages.check(self.tiers.references())

    def step(self):
        """Return the tokens fed and the positions sampled, by agent."""
        self.scheduler.retry_admission()
        self.commit(plan := self.scheduler.plan())
        self.tiers.tick()
        with contextlib.suppress(queue.Empty):
            self.inbox.get(timeout=0 if plan else 0.05)()
        return {r.name.agent: (len(f.tokens), f.samples) for r, f in plan.items()}


def test_decodes_come_first_and_prefills_share_the_token_budget():
    bench = Bench()
    bench.add("a", 10)
    assert bench.step() == {"a": (10, 1)}
    bench.add("b", 300)
    bench.add("c", 40)
    assert bench.step() == {"a": (1, 1), "c": (40, 1)}  # the shortest prompt goes first
    assert [bench.step()["b"] for _ in range(3)] == [(128, 0), (128, 0), (44, 1)]
    assert bench.step() == dict.fromkeys("abc", (1, 1))


def test_a_long_history_takes_shorter_chunks_only_beside_decodes():
    bench = Bench()
    bench.scheduler.long_context = 100
    bench.add("a", 384, reply=1, start=0)
    assert [bench.step()["a"][0] for _ in range(3)] == [128, 128, 128]
    bench.add("b", 10)
    bench.step()
    turn = bench.add("c", 404, start=0).turn
    assert [bench.step()["c"] for _ in range(4)] == [(6, 0), (6, 0), (6, 0), (2, 1)]
    assert turn.cached_tokens == 384


def test_a_status_moves_from_waiting_to_finished():
    bench = Bench(max_batch=1)
    first, second = bench.add("a", 10, reply=2), bench.add("b", 10)
    bench.step()
    assert (first.status, second.status) == (Status.RUNNING, Status.WAITING)
    bench.step()
    assert first.status is Status.FINISHED and bench.events["a"][-1].reply
    second.cancelled = True
    assert bench.step() == {} and second.status is Status.FINISHED and not bench.scheduler.requests


def test_a_shared_prefix_is_computed_once():
    bench = Bench()
    bench.add("a", 300, start=0)
    follower = bench.add("b", 310, start=0)
    assert [bench.step().get("b") for _ in range(3)] == [None, None, (54, 1)]
    assert follower.turn.cached_tokens == 256


def test_a_decode_looks_ahead_only_within_its_page_and_its_reply():
    bench, flags = Bench(), []
    bench.add("a", 61, reply=7)
    while plan := bench.scheduler.plan():
        flags += [feed.ahead for feed in plan.values()]
        bench.commit(plan)
    assert flags == [False, True, True, False, True, True, False]


@pytest.mark.parametrize("sampled, kept", [((1, 2, 3, 4), 4), ((1, 2, 9, 4), 3), ((9, 2, 3, 4), 1)])
def test_guesses_are_kept_while_they_were_sampled_and_the_rest_leave_no_trace(sampled, kept):
    bench = Bench()
    request = bench.add("a", 125)
    bench.step()
    feed = bench.scheduler.plan()[request]
    guessing = dataclasses.replace(feed, tokens=np.int32([7, 1, 2, 3]), samples=4)
    bench.commit({request: guessing}, sampled)
    assert [chunk.text for chunk in bench.events["a"]] == ["7", *map(str, sampled[:kept])]
    assert (feed.sequence.length, feed.sequence.remaining) == (125 + kept, 1)
    assert len(list(feed.sequence.held())) == -(-feed.sequence.length // 64)
    assert len(bench.pages.index) == feed.sequence.length // 64


def test_the_youngest_yields_when_replies_outgrow_memory():
    bench = Bench(budget=7 * FULL.exact_bytes)
    old, young = bench.add("a", 10, reply=500), bench.add("b", 10, reply=500)
    statuses = set()
    while bench.scheduler.requests:
        bench.step()
        statuses.add((old.status, young.status))
    assert (Status.RUNNING, Status.WAITING) in statuses
    assert (Status.WAITING, Status.RUNNING) not in statuses
    assert [len(events) for events in bench.events.values()] == [501, 501]


def test_a_request_that_cannot_fit_alone_fails_and_the_next_runs():
    bench = Bench(budget=4 * FULL.exact_bytes)
    bench.add("a", 3000)
    bench.add("b", 10, reply=1)
    while bench.scheduler.requests:
        bench.step()
    assert isinstance(bench.events["a"][-1], CapacityError) and bench.events["b"][-1].reply
