"""Conversations are kept until a budget needs the room, and the reason says when one was not."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvmem import Engine, StorageError
from kvmem_core.store import branches
from kvmem_core.store.database import Database
from kvmem_core.store.journal import StoredBranch
from kvmem_core.store.store import Store
from tests.helpers import check, follow_up, inside
from tests.store.fake import branch_of, save
from tests.tiny import ask, conversation, text

SYSTEM = text(100)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_forty_unnamed_conversations_all_resume(tiny, tmp_path, architecture):
    # They all open with the same question, so only their later messages tell them apart.
    talks = [conversation(SYSTEM, "hello", "yes?", text(150, n)) for n in range(40)]
    for restarted in (False, True):
        with Engine(tiny(architecture), cache_dir=tmp_path) as engine:
            for _ in range(1 if restarted else 2):
                replies = [ask(engine, messages, max_tokens=1) for messages in talks]
                talks = [follow_up(*pair, "more") for pair in zip(talks, replies, strict=True)]
            assert {reply.cache.match for reply in replies} == {"extend"}
            assert all(r.usage.cached_tokens > 0.8 * r.usage.prompt_tokens for r in replies)
            engine.flush()
            assert [info.branches for info in engine.agents.list()] == [40]
            check(engine)


def test_a_turn_reads_no_more_of_the_catalog_as_branches_grow(tiny, tmp_path, monkeypatch):
    steps, transaction = [], Database.transaction

    @contextlib.contextmanager
    def counting(database, **options):
        with transaction(database, **options) as sql:
            sql.set_progress_handler(lambda: steps.append(None), 10)
            yield sql

    def instructions(count):
        with contextlib.closing(Store(tmp_path, 1 << 30)) as store:
            stored = [
                StoredBranch(branch_of("a", [SYSTEM, n], 9, id=n)) for n in map(str, range(count))
            ]
            store._folder.change(lambda sql: [branches.write(sql, store._files, b) for b in stored])
        with Engine(tiny(), cache_dir=tmp_path) as engine:
            messages = conversation(SYSTEM, str(count))
            messages = follow_up(messages, ask(engine, messages, agent="a"), "more")
            engine.flush()
            steps.clear()
            ask(engine, messages, agent="a")
            engine.flush()
            return len(steps)

    monkeypatch.setattr(Database, "transaction", counting)
    monkeypatch.setattr("kvmem_core.store.disk.sync", lambda descriptor: None)
    assert instructions(40) * 1.2 > instructions(2000) > 0


@pytest.mark.parametrize("disk", [True, False])
def test_branches_that_were_never_resumed_go_first(tiny, tmp_path, disk):
    budgets = {"disk_budget": "1MiB", "memory_budget": "900KiB"}
    with Engine(
        tiny(), cache_dir=tmp_path, **budgets | ({} if disk else {"disk_budget": 0})
    ) as engine:
        history = conversation(SYSTEM, text(200, "history"))
        for _ in range(2):
            history = follow_up(history, ask(engine, history), "more")
        sides = [conversation(SYSTEM, text(200, n)) for n in range(16)]
        sides = [follow_up(messages, ask(engine, messages), "more") for messages in sides]
        with contextlib.suppress(StorageError):
            engine.flush()
        assert ask(engine, history).cache.match == "extend"
        dropped = ask(engine, sides[0]).cache
        assert "evicted" in dropped.reason and "differs" not in dropped.reason
        assert dropped.lost_tokens > 200


def test_a_disk_full_of_idle_conversations_still_admits_new_ones(tmp_path):
    with contextlib.closing(Store(tmp_path, 1 << 20)) as store:
        for n in range(80):
            save(store, branch_of(f"old{n}", ["hi"], last_used=time.time() - 3600), 4000)
        for n in range(3):
            save(store, branch_of(f"new{n}", ["hi"], resumed=False), 4000)
        kept = [info.id for info in store.list_agents(None)]
    assert kept[:4] == ["new2", "new1", "new0", "old79"] and "old0" not in kept


def test_listing_agents_holds_up_no_turn(tiny, tmp_path):
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        ask(engine, conversation(SYSTEM, "hi"), agent="a")
        engine.agents.evict("a")
        with engine._worker.store._folder.database.transaction():  # as a long listing does
            assert ask(engine, conversation(SYSTEM, "hi"), agent="a").cache.source == "disk"


def test_a_long_step_holds_up_no_listing(tiny, tmp_path):
    with Engine(tiny(), cache_dir=tmp_path) as engine, ThreadPoolExecutor() as pool:
        ask(engine, conversation(SYSTEM, "hi"), agent="a")
        began, go_on = threading.Event(), threading.Event()
        step = pool.submit(inside, engine, lambda core: began.set() or go_on.wait(60))
        began.wait()
        assert [info.tier for info in engine.agents.list()] == ["hot"]
        go_on.set()
        assert step.result()


def test_the_worker_never_touches_the_store(tiny, tmp_path, monkeypatch):
    threads, transaction = set(), Database.transaction

    def noting(database, **options):
        threads.add(threading.current_thread().name)
        return transaction(database, **options)

    with Engine(tiny(), cache_dir=tmp_path) as engine:
        monkeypatch.setattr(Database, "transaction", noting)
        for name in "abab":
            ask(engine, conversation(text(200, name), "hi"), agent=name)
            engine.agents.evict(name)
        engine.agents.prefetch("a")
        engine.agents.fork("a", "c")
        engine.agents.pin("c")
        engine.agents.delete("a")
        engine.flush()
    assert "kvmem-lookup" in threads and "kvmem-worker" not in threads
