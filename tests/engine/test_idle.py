"""The idle prefill of a reply, as the next turn will render it."""

import threading

from kvmem import Engine
from kvmem_core.engine import scheduler
from tests.helpers import inside, record_batches
from tests.tiny import THINKING, ask, conversation, text

MESSAGES = conversation(text(200), "one")


def test_it_waits_for_a_pause_unless_flushed(tiny, monkeypatch):
    monkeypatch.setattr(scheduler, "IDLE_AFTER_SECONDS", 3600)
    with Engine(tiny(chat_template=THINKING), disk_budget=0) as engine:
        ask(engine, MESSAGES, agent="a", max_tokens=80)
        batches = record_batches(engine)
        for _ in range(5):  # each wakes the worker for a step
            assert inside(engine, lambda core: len(core.scheduler.idle)) == 1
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
        assert inside(engine, lambda core: len(core.scheduler.idle)) == 1
        engine.flush()
        assert [info.id for info in engine.agents.list()] == ["later", "earlier"]
        next_to_go = inside(engine, lambda core: core.tiers.residents.victim((), unsaved=True))
        assert next_to_go.branch.name.agent == "earlier"


def test_a_deletion_cancels_that_agents_alone(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "IDLE_AFTER_SECONDS", 3600)
    with Engine(tiny(chat_template=THINKING), cache_dir=tmp_path) as engine:
        ask(engine, MESSAGES, agent="deleted", max_tokens=80)
        ask(engine, conversation(text(200, 1), "two"), agent="kept", max_tokens=80)
        engine.agents.delete("deleted")
        prefilled = set()

        def note(plan, started):
            prefilled.update(request.turn.prompt.name.agent for request in plan)

        inside(engine, lambda core: core.observers.append(note))
        engine.flush()
        assert prefilled == {"kept"}
