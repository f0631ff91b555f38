"""Deleted means deleted, at a cost that follows the agent."""

import contextlib
import random
import sqlite3
import threading
from pathlib import Path

import pytest

from kvmem import Engine, InvalidRequestError
from kvmem_core.engine.records import Records
from kvmem_core.store import agents, catalog, sqlite_file
from kvmem_core.store.store import Store
from tests.helpers import check, page_files
from tests.store.fake import branch_of, is_whole, save
from tests.tiny import ask, conversation, text

SECRET = conversation(text(300, "secret"), "hi")


def contents(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def traces(folder):
    """Churn a catalog, delete half of its agents, and count those whose text is still there."""
    rng, texts = random.Random(0), {}
    with contextlib.closing(Store(folder, 1 << 30)) as store:
        for _ in range(30):
            with store.changing() as sql:
                for name in (f"name{rng.randrange(600):04}x" for _ in range(100)):
                    texts.setdefault(name, []).extend(f"{name} " * rng.randint(1, 40) for _ in "ab")
                    branch = branch_of(name, texts[name], 40 * len(texts[name]))
                    catalog.touch_agent(sql, branch.name, 1, "")
                    catalog.write_branch(sql, branch)
        gone = rng.sample(sorted(texts), 300)
        with store.exclusive():
            for name in gone:
                agents.delete(store, branch_of(name, []).name)
        assert agents.verify(store) == (0, [])
        assert len(agents.list_agents(store, None)) == len(texts) - len(gone)
    data = contents(folder)
    return sum(name.encode() in data for name in gone)


@pytest.mark.slow
def test_no_copy_of_a_deleted_text_stays_in_the_catalog(tmp_path, monkeypatch):
    assert traces(tmp_path / "wiped") == 0
    monkeypatch.setattr(sqlite_file, "wipe", lambda *args: None)
    assert traces(tmp_path / "control") > 0  # SQLite's own `secure_delete` is not enough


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
        store.scrub()
        files, before = set(page_files(tmp_path)), moved()
        agents.delete(store, small.name)
        assert moved() - before < store.usage() / 10
        assert len(files - set(page_files(tmp_path))) == 1
        old = branch_of("7", [], 1000).entries.keys() - branch_of("7", [], 700).entries.keys()
        save(store, heir := branch_of("heir", ["hello"], 640, seed="7"))
        agents.delete(store, branch_of("7", []).name)
        assert is_whole(store, heir)
    assert not any(key in contents(tmp_path / "pages") for key in old)  # its earlier turn's pages


def test_nothing_that_overlaps_a_deletion_brings_the_agent_back(tiny, tmp_path, monkeypatch):
    began, go_on, delete = threading.Event(), threading.Event(), agents.delete
    monkeypatch.setattr(agents, "delete", lambda *a: began.set() or (go_on.wait() and delete(*a)))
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


def test_records_count_against_the_budget_and_go_with_their_agent(tiny, tmp_path):
    with Engine(tiny(), cache_dir=tmp_path, disk_budget="1MiB") as engine:
        records, where = Records(engine), {"namespace": "default"}
        for n in range(20):
            records.put(str(n), {"text": text(100_000, n)}, agent=f"a{n % 2}", **where)
            assert engine.stats().disk_bytes <= 1 << 20
        assert records.get("0", **where) is records.get("19", namespace="other") is None
        engine.agents.delete("a1")
        assert records.get("19", **where) is None
        assert records.get("18", **where) == {"text": text(100_000, 18)}
        assert records.delete("18", **where) and not records.delete("18", **where)
        assert not any(text(50, n).encode() in contents(tmp_path) for n in (18, 19))
        with pytest.raises(InvalidRequestError):
            engine.agents.delete("a1")


def test_a_wiped_catalog_is_still_whole(tmp_path):
    with contextlib.closing(Store(tmp_path, 1 << 30)) as store:
        branches = [branch_of(str(n), [text(37 * n, n)] * 5) for n in range(150)]
        with store.changing() as sql:
            for branch in branches:
                catalog.write_branch(sql, branch)
            catalog.delete_branches(sql, [branch.id for branch in branches[::3]])
        with store.exclusive():
            store.database.checkpoint(everything=True)
    with contextlib.closing(sqlite3.connect(tmp_path / "catalog.sqlite")) as sql:
        assert sql.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert all(catalog.read_branch(sql, b.id).messages == b.messages for b in branches[1::3])
