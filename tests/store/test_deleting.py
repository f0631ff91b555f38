"""Deleted means deleted, at a cost that follows the agent."""

import contextlib
import gc
import shutil
import threading
import time
from pathlib import Path

import pytest

from kvmem import Engine
from kvmem_core.store.store import Store
from tests.helpers import check, page_files
from tests.store.fake import branch_of, contents, is_whole, save
from tests.tiny import ask, conversation, text

SECRET = conversation(text(300, "secret"), "hi")


def test_the_catalog_never_holds_text(tiny, tmp_path):
    with Engine(tiny(), cache_dir=tmp_path, namespace="zebra-space") as engine:
        ask(engine, conversation("zebra-system", "zebra-question"), agent="zebra-agent")
        engine.agents.fork("zebra-agent", "zebra-copy")
        engine.agents.pin("zebra-copy")
        assert b"zebra" in contents(tmp_path / "agents")
        shutil.move(tmp_path / "agents", tmp_path.with_suffix(".away"))
        assert b"zebra" not in contents(tmp_path)


def test_a_tombstone_expires_after_a_day(tmp_path, monkeypatch):
    with contextlib.closing(Store(tmp_path, 1 << 30)) as store:
        name, now = branch_of("gone", []).name, time.time_ns()
        store.delete(name)
        for hours, remembered in [(23, True), (25, False)]:
            monkeypatch.setattr(time, "time_ns", lambda hours=hours: now + hours * 3600 * 10**9)
            save(store, branch_of("other", ["hello"]))
            assert bool(store.epoch(name)) == remembered


def test_a_deleted_agents_text_is_in_no_object_of_the_process(tiny, tmp_path):
    # No other test may spell this text out: its module would be one of the holders.
    def holders():
        gc.collect()
        strings = (x for holder in gc.get_objects() for x in gc.get_referents(holder))
        loose = [x for x in strings if type(x) in (str, dict)]
        loose += [value for x in loose if isinstance(x, dict) for value in (*x, *x.values())]
        return sum(isinstance(x, str) and "zebra" in x and "8356" in x for x in loose)

    with Engine(tiny(), cache_dir=tmp_path) as engine:
        ask(engine, conversation(text(200), "-".join(["zebra", str(8356)])), agent="a")
        engine.flush()
        assert holders()
        engine.agents.delete("a")
        check(engine)
        assert not holders()


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts bytes in Linux's /proc")
def test_a_deletion_reads_and_writes_little_of_a_large_folder(tmp_path):
    def moved():
        counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return int(counts["rchar"]) + int(counts["wchar"])

    with contextlib.closing(Store(tmp_path, 1 << 30)) as store, store.exclusive():
        for name in map(str, range(60)):  # each leaves a file with dead rows
            save(store, branch_of(name, ["x" * 200_000], 1000))
            save(store, branch_of(name, ["x" * 200_000], 700))
        save(store, small := branch_of("small", ["hello"]))
        files, before = set(page_files(tmp_path)), moved()
        store.delete(small.name)
        assert moved() - before < store.budget.usage() / 10
        assert len(files - set(page_files(tmp_path))) == 1
        old = branch_of("7", [], 1000).entries.keys() - branch_of("7", [], 700).entries.keys()
        save(store, heir := branch_of("heir", ["hello"], 640, seed="7"))
        store.delete(branch_of("7", []).name)
        assert is_whole(store, heir)
    assert not any(key in contents(tmp_path / "pages") for key in old)  # its earlier turn's pages


def test_nothing_that_overlaps_a_deletion_brings_the_agent_back(tiny, tmp_path, monkeypatch):
    began, go_on, delete = threading.Event(), threading.Event(), Store.delete
    monkeypatch.setattr(Store, "delete", lambda *a: began.set() or (go_on.wait() and delete(*a)))
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        for _ in range(2):  # teaches the order
            ask(engine, conversation("first", "hi"), agent="first")
            ask(engine, SECRET, agent="second")
        engine.flush()
        (deleting := threading.Thread(target=engine.agents.delete, args=["second"])).start()
        began.wait()
        ask(engine, conversation("first", "hi"), agent="first")  # which prefetches "second"
        ask(engine, SECRET, agent="second")
        go_on.set()
        deleting.join()
        engine.flush()
        assert [info.id for info in engine.agents.list()] == ["first"]
        assert SECRET[0]["content"].encode() not in contents(tmp_path)
        assert "first turn" in ask(engine, SECRET, agent="second").cache.reason
        engine.flush()
        assert engine.agents.get("second").disk_bytes
        check(engine)


def test_a_deletion_reaches_another_engines_memory(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("kvmem_core.tiers.saver.SAVE_DELAY_SECONDS", 3600)
    with Engine(tiny(), cache_dir=tmp_path) as one, Engine(tiny(), cache_dir=tmp_path) as two:
        ask(one, conversation("saved", "hi"), agent="a")
        one.flush()
        ask(one, SECRET, agent="a")
        two.agents.delete("a")
        one.flush()
        assert one.agents.list() == page_files(tmp_path) == []
        assert ask(one, SECRET, agent="a").usage.cached_tokens == 0
