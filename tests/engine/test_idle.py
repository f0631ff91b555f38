"""The end of a turn: its rendering off the worker, and the idle prefill of its history."""

import sys
import threading

import pytest

from kvmem import Engine
from kvmem_core.chat.template.jinja import Template
from kvmem_core.engine import scheduler
from kvmem_core.engine.transcript import Transcript
from tests.helpers import check, follow_up, inside, record_batches
from tests.tiny import THINKING, ask, conversation, text

MESSAGES = conversation(text(200), "one")


def test_it_waits_for_a_pause_unless_flushed(tiny, monkeypatch):
    monkeypatch.setattr(scheduler, "IDLE_AFTER_SECONDS", 3600)
    with Engine(tiny(chat_template=THINKING), disk_budget=0) as engine:
        ask(engine, MESSAGES, agent="a", max_tokens=80)
        batches = record_batches(engine)
        for _ in range(5):  # each wakes the worker for a step
            assert (
                inside(engine, lambda core: sum(not g.provisional for g in core.idle.guesses)) == 1
            )
        assert not batches
        engine.flush()
        assert batches


def test_it_starts_with_nothing_to_wake_the_worker(tiny):
    with Engine(tiny(chat_template=THINKING), disk_budget=0) as engine:
        tiers, finished = inside(engine, lambda core: core.tiers), threading.Event()
        commit = tiers.commit

        def watched(turn, *rest, **options):
            if turn.background:
                finished.set()
            return commit(turn, *rest, **options)

        tiers.commit = watched
        ask(engine, MESSAGES, agent="a", max_tokens=80)
        assert finished.wait(60)


def test_it_is_no_use_of_the_agent(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "IDLE_AFTER_SECONDS", 3600)
    with Engine(tiny(chat_template=THINKING), cache_dir=tmp_path) as engine:
        ask(engine, MESSAGES, agent="earlier", max_tokens=80)
        engine.prime(conversation(text(100, 1), "two"), agent="later")
        assert inside(engine, lambda core: sum(not g.provisional for g in core.idle.guesses)) == 1
        engine.flush()
        assert [info.id for info in engine.agents.list()] == ["later", "earlier"]
        next_to_go = inside(engine, lambda core: core.tiers._evictor.victim(dirty=True))
        assert next_to_go.branch.name.agent == "earlier"


def test_a_deletion_cancels_that_agents_alone(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "IDLE_AFTER_SECONDS", 3600)
    with Engine(tiny(chat_template=THINKING), cache_dir=tmp_path) as engine:
        ask(engine, MESSAGES, agent="deleted", max_tokens=80)
        ask(engine, conversation(text(200, 1), "two"), agent="kept", max_tokens=80)
        engine.agents.delete("deleted")
        prefilled = set()

        def note(plan, started):
            prefilled.update(request.name.agent for request in plan)

        inside(engine, lambda core: core.observers.append(note))
        engine.flush()
        assert prefilled == {"kept"}


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_the_worker_never_runs_the_template(tiny, tmp_path, monkeypatch, family):
    intervals, render, usual = {}, Template.render, sys.getswitchinterval()

    def watched(*arguments, **options):
        intervals.setdefault(threading.current_thread().name, sys.getswitchinterval())
        return render(*arguments, **options)

    with Engine(tiny(family, chat_template=THINKING), cache_dir=tmp_path) as engine:
        monkeypatch.setattr(Template, "render", watched)
        reply = ask(engine, MESSAGES, agent="a", max_tokens=80)
        batches = record_batches(engine)
        engine.flush()
        assert batches
        later = follow_up(MESSAGES, reply, "two")
        next(engine.stream(later, agent="a", logit_bias={97: 100}))  # and cancel it
        engine.prime(later, agent="b")
    assert intervals.keys() == {"MainThread", "kvmem-render"}
    assert max(intervals.values()) < usual == sys.getswitchinterval()


def test_a_history_that_the_next_turn_overtakes_is_not_rendered(tiny, monkeypatch):
    monkeypatch.setattr(scheduler, "IDLE_AFTER_SECONDS", 3600)
    rendered = []
    monkeypatch.setattr(Transcript, "render_history", lambda self: rendered.append(self.messages()))
    with Engine(tiny(chat_template=THINKING), disk_budget=0) as engine:
        ask(engine, follow_up(MESSAGES, ask(engine, MESSAGES, agent="a"), "two"), agent="a")
    assert [messages[-2]["content"] for messages in rendered] == ["two"]


@pytest.fixture
def slow_stems(monkeypatch):
    """Agent "slow" cannot end a turn until the event is set."""
    go_on, render = threading.Event(), Transcript.render_stem

    def held(self):
        if self._prompt.options.agent == "slow":
            assert go_on.wait(60)
        return render(self)

    monkeypatch.setattr(Transcript, "render_stem", held)
    yield go_on
    go_on.set()


def until_ending(engine):
    while not inside(engine, lambda core: core.scheduler.ending):
        pass


@pytest.mark.parametrize("then", ["fork", "flush", "close"])
def test_a_slow_render_stops_nobody_and_the_turn_is_kept_whole(tiny, tmp_path, slow_stems, then):
    model = tiny(chat_template=THINKING)
    with Engine(model, cache_dir=tmp_path) as engine:
        slow = engine.submit(MESSAGES, agent="slow", max_tokens=5, temperature=0)
        until_ending(engine)
        assert ask(engine, conversation("", "hi"), agent="other").usage.completion_tokens
        assert not slow.done
        check(engine)
        threading.Timer(0.05, slow_stems.set).start()
        engine.agents.fork("slow", "copy") if then == "fork" else getattr(engine, then)()
        assert slow.done
    with Engine(model, cache_dir=tmp_path) as engine:
        agent = "copy" if then == "fork" else "slow"
        reply = ask(engine, follow_up(MESSAGES, slow.result(), "two"), agent=agent)
        assert reply.cache.match == "extend" and engine.agents.get(agent).branches == 1


def test_the_turn_after_a_cancel_waits_for_its_commit(tiny, tmp_path, slow_stems):
    with Engine(tiny(chat_template=THINKING), cache_dir=tmp_path) as engine:
        next(engine.stream(MESSAGES, agent="slow", logit_bias={97: 100}))
        until_ending(engine)
        again = engine.submit(MESSAGES, agent="slow", max_tokens=1)
        for _ in range(3):  # each wakes the worker for a step
            assert inside(engine, lambda core: len(core.scheduler.waiting)) == 1
        slow_stems.set()
        assert again.result().cache.match == "exact"
        assert engine.agents.get("slow").branches == 1
