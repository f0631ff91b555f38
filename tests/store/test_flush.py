"""A flush that returns means that the turns restore. Otherwise it names the agents."""

import errno
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvmem import Engine, EngineClosedError, StorageError
from kvmem_core.store import disk, page_file
from kvmem_core.store.store import Store
from kvmem_core.tiers import eviction
from tests.helpers import check, inside, page_files
from tests.tiny import ask, conversation, text


def talk(seed, length=400):
    return conversation(text(length, seed), "hi")


def restores(model, folder, messages, agent, **options):
    with Engine(model, cache_dir=folder, **options) as engine:
        cache = ask(engine, messages, agent=agent, max_tokens=1).cache
    return (cache.source, cache.match) == ("disk", "exact")


def refuse(*args, **kwargs):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "lfm2"])
def test_a_save_keeps_the_prefix_that_it_shares_with_its_victim(tiny, tmp_path, architecture):
    model, first, second = (
        tiny(architecture),
        *(conversation(text(700), text(n, n)) for n in (1500, 900)),
    )
    with Engine(model, cache_dir=tmp_path) as engine:
        ask(engine, first, agent="first", max_tokens=1)
    budget = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) + 100_000
    with Engine(model, cache_dir=tmp_path, disk_budget=budget) as engine:
        assert ask(engine, second, agent="second", max_tokens=1).usage.cached_tokens > 600
        engine.flush()
        assert "first" not in [info.id for info in engine.agents.list() if info.disk_bytes]
    assert restores(model, tmp_path, second, "second")


def test_a_turn_that_a_later_one_evicts_is_reported_until_another_turn_ends(tiny, tmp_path):
    with Engine(tiny(), cache_dir=tmp_path, disk_budget="700KiB") as engine:
        for name in "abc":
            ask(engine, talk(name, 600), agent=name, max_tokens=1)
        for _ in range(2):
            with pytest.raises(StorageError, match=r"'a'.*evicted") as raised:
                engine.flush()
            assert "'c'" not in str(raised.value)
        ask(engine, talk("d"), agent="d", max_tokens=1)
        engine.flush()
    assert restores(tiny(), tmp_path, talk("d"), "d")


def test_a_folder_that_refuses_at_the_start_is_used_once_it_is_back(tiny, tmp_path):
    folder, away = tmp_path / "mount" / "cache", tmp_path / "away"
    with Engine(tiny(), cache_dir=folder) as engine:
        ask(engine, talk("old"), agent="old")
    folder.parent.rename(away)
    folder.parent.touch()
    with Engine(tiny(), cache_dir=folder) as engine:
        assert "could not be read" in ask(engine, talk("new"), agent="new").cache.reason
        with pytest.raises(StorageError, match="'new'"):
            engine.flush()
        folder.parent.unlink()
        away.rename(folder.parent)
        assert ask(engine, talk("old"), agent="old").cache.source == "disk"
        store, deadline = Store(folder, 1 << 30), time.monotonic() + 60
        while not store.list_agents(None, "new"):  # with no flush to ask for it
            assert time.monotonic() < deadline
            time.sleep(0.05)
        store.close()
        engine.flush()
    assert restores(tiny(), folder, talk("new"), "new")


def test_a_refused_turn_that_then_leaves_memory_is_still_reported(tiny, tmp_path, monkeypatch):
    with Engine(tiny(), cache_dir=tmp_path, memory_budget="800KiB") as engine:
        with monkeypatch.context() as patch:
            patch.setattr(page_file, "write", refuse)
            for name in "abcd":
                ask(engine, talk(name), agent=name)
        with pytest.raises(StorageError, match=r"'a'.*No space") as raised:
            engine.flush()
        assert "'d'" not in str(raised.value)
        check(engine)
    assert restores(tiny(), tmp_path, talk("d"), "d")


def test_a_turn_that_a_stalled_disk_costs_is_reported(tiny, tmp_path, monkeypatch):
    go_on, write = threading.Event(), page_file.write
    monkeypatch.setattr(page_file, "write", lambda *args: go_on.wait() and write(*args))
    monkeypatch.setattr(eviction, "SAVE_PATIENCE_SECONDS", 0.05)
    with Engine(tiny(), cache_dir=tmp_path, memory_budget="1MiB") as engine:
        try:
            for name in "abcdef":
                ask(engine, talk(name), agent=name)
        finally:
            go_on.set()
        with pytest.raises(StorageError, match="'b'"):
            engine.flush()


@pytest.mark.parametrize("gone", ["folder", "file"])
def test_a_flush_writes_again_what_was_removed_behind_its_back(tiny, tmp_path, gone):
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        ask(engine, talk("a"), agent="a")
        engine.agents.pin("a")  # which saves it
        shutil.rmtree(tmp_path) if gone == "folder" else page_files(tmp_path)[0].unlink()
        engine.flush()
        copy = shutil.copytree(tmp_path, f"{tmp_path}-copy")
    assert restores(tiny(), copy, talk("a"), "a")


@pytest.mark.parametrize("error", [MemoryError(), KeyError("a bug")])
def test_any_error_in_a_save_is_reported_and_erases_nothing(tiny, tmp_path, monkeypatch, error):
    def fail(*args):
        raise error

    with Engine(tiny(), cache_dir=tmp_path) as engine:
        ask(engine, talk("a"), agent="a")
        engine.flush()
        with monkeypatch.context() as patch:
            patch.setattr("kvmem_core.store.catalog.put_branch", fail)  # inside the transaction
            ask(engine, talk("b"), agent="b")
            with pytest.raises(StorageError, match="'b'"):
                engine.flush()
            engine.agents.evict("a")  # another agent's trouble is not in its way
        engine.flush()
    assert all(restores(tiny(), tmp_path, talk(name), name) for name in "ab")


def test_a_worker_that_dies_still_saves_the_finished_turns(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("kvmem_core.tiers.saver.SAVE_DELAY_SECONDS", 3600)
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        ask(engine, talk("a"), agent="a")
        inside(engine, lambda core: setattr(core.scheduler, "commit", None))
        with pytest.raises(EngineClosedError, match="died"):
            ask(engine, talk("b"), agent="b")
    assert restores(tiny(), tmp_path, talk("a"), "a")


def test_a_forked_child_does_not_keep_the_write_lock(tmp_path):
    reading, writing = os.pipe()
    with disk.write_lock(tmp_path / "lock", bool):
        if not (child := os.fork()):
            os.read(reading, 1)
            os._exit(0)
    try:
        with disk.write_lock(tmp_path / "lock", bool) as interrupted:
            assert not interrupted
    finally:
        os.write(writing, b"x")
        os.waitpid(child, 0)


@pytest.mark.parametrize("action", ["delete", "import"])
def test_a_turn_that_races_with_a_delete_or_an_import_fails_no_flush(
    tiny, tmp_path, monkeypatch, action
):
    with Engine(tiny(), cache_dir=tmp_path / "cache") as engine:
        ask(engine, talk("old"), agent="old")
        engine.agents.export("old", tmp_path / "export")
        began, go_on = threading.Event(), threading.Event()
        name = "delete" if action == "delete" else "creating"
        original = getattr(Store, name)
        monkeypatch.setattr(Store, name, lambda *a: began.set() or (go_on.wait() and original(*a)))
        monkeypatch.setattr("kvmem_core.tiers.saver.SAVE_DELAY_SECONDS", 3600)
        with ThreadPoolExecutor() as pool:
            if action == "delete":
                other = pool.submit(engine.agents.delete, "old")
            else:
                other = pool.submit(engine.agents.import_, tmp_path / "export", id="new")
            began.wait()
            ask(engine, talk("racing"), agent="old" if action == "delete" else "new")
            go_on.set()
            other.result()
        engine.flush()
        if action == "import":
            assert ask(engine, talk("old"), agent="new").cache.match == "exact"
        check(engine)
