"""Damaged folders, failing disks and other processes: never a wrong answer, never a lost reply."""

import errno
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from kvmem import Engine, StorageError
from kvmem_core.store import page_file
from kvmem_core.store.schema import FORMAT_VERSION
from kvmem_core.store.store import Store
from kvmem_core.tiers import eviction
from tests.helpers import ROOT, ROUNDING, check, folder_bytes, follow_up, inside, page_files
from tests.tiny import ask, conversation, text

FIRST = conversation(text(300), "hello")
SECOND = conversation(text(300), "hello", "fine", "more")


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    with Engine(tiny(), cache_dir=folder, kv_bits=16) as engine:
        ask(engine, FIRST, agent="a")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "cache"))


@pytest.fixture
def turn(tiny, stock, folder):
    """Restart, take a turn, and check its logits."""

    def run():
        with Engine(tiny(), cache_dir=folder, kv_bits=16) as engine:
            reply = ask(engine, SECOND, agent="a")
            check(engine)
        assert stock(tiny()).error(SECOND, reply) < ROUNDING
        return reply

    return run


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a changed byte": lambda path: flip(path, path.stat().st_size // 2),
    "a changed header": lambda path: flip(path, 100),
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path: os.truncate(path, 0),
    "missing": Path.unlink,
    "another file's bytes": lambda path: shutil.copy(page_files(path.parent)[1], path),
}

INTACT = {"a changed byte": 128, "cut short": 256}  # the tokens before the damage


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_page_file_is_a_miss_with_a_warning_and_heals(folder, turn, caplog, damage):
    DAMAGE[damage](page_files(folder)[0])
    reply = turn()
    assert reply.usage.cached_tokens == INTACT.get(damage, 0)
    assert "damaged" in reply.cache.reason
    assert caplog.text.count("is damaged") == 1
    assert turn().cache.match == "exact"
    assert caplog.text.count("is damaged") == 1


@pytest.mark.parametrize("damage", ["a changed header", "emptied", "missing", "half", "garbage"])
def test_a_damaged_catalog_is_rebuilt_with_a_warning(folder, turn, caplog, damage):
    more = {
        "half": lambda path: os.truncate(path, path.stat().st_size // 2),
        "garbage": lambda path: path.write_bytes(b"junk" * 5000),
    }
    (DAMAGE | more)[damage](folder / "catalog.sqlite")
    reply = turn()
    assert reply.usage.cached_tokens >= 320 and "messages[2]" in reply.cache.reason
    assert caplog.text.count("was rebuilt") == 1
    assert turn().cache.match == "exact"


def test_fuzzed_catalogs_never_change_an_answer(original, folder, turn):
    data, rng = (original / "catalog.sqlite").read_bytes(), random.Random(0)
    used = [place for place in range(100, len(data)) if data[place]]
    for _ in range(25):
        shutil.rmtree(folder)
        shutil.copytree(original, folder)
        for place in rng.sample(used, 12):
            flip(folder / "catalog.sqlite", place)
        turn()
    turn()
    assert turn().cache.match == "exact"


def test_a_catalog_that_points_at_the_wrong_files_is_not_believed(folder, turn):
    with sqlite3.connect(folder / "catalog.sqlite") as sql:
        sql.execute("UPDATE pages SET file = 3 - file")
    sql.close()
    turn()
    assert turn().cache.match == "exact"


def test_the_folder_may_be_deleted_under_a_running_engine(tiny, folder, turn):
    with Engine(tiny(), cache_dir=folder, kv_bits=16) as engine:
        ask(engine, FIRST, agent="a")
        engine.flush()
        shutil.rmtree(folder)
        assert ask(engine, SECOND, agent="a").cache.source == "memory"
    assert turn().cache.match == "exact"


def test_verify_finds_and_drops_damage(folder):
    store = Store(folder, 1 << 30)
    assert store.verify() == (2, [])
    flip(bad := page_files(folder)[0], -1)
    assert store.verify() == (1, [bad.name])
    assert not bad.exists()
    store.close()


def test_a_newer_format_is_refused_untouched(tiny, folder):
    sql = sqlite3.connect(folder / "catalog.sqlite")
    sql.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    sql.close()
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(StorageError, match="upgrade kvmem"):
        Engine(tiny(), cache_dir=folder)
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_refuses_writes_costs_one_warning(
    tiny, folder, turn, caplog, monkeypatch, code
):
    def refuse(descriptor, data):
        raise OSError(code, os.strerror(code))

    with Engine(tiny(), cache_dir=folder, kv_bits=16) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", refuse)
            for _ in range(3):
                assert ask(engine, SECOND, agent="a").usage.cached_tokens >= 320
                with pytest.raises(StorageError, match=os.strerror(code)):
                    engine.flush()
        assert caplog.text.count("not being saved") == 1
        assert not list(folder.rglob("*.tmp"))
        engine.flush()  # the disk is back
        check(engine)
    assert turn().cache.match == "exact"


def test_a_folder_that_cannot_be_made_costs_one_warning(tiny, tmp_path, caplog):
    (tmp_path / "file").touch()
    with Engine(tiny(), cache_dir=tmp_path / "file" / "cache") as engine:
        ask(engine, FIRST, agent="a")
        assert ask(engine, SECOND, agent="a").cache.source == "memory"
    assert caplog.text.count("not being saved") == 1
    with pytest.raises(StorageError, match="is a file"):
        Engine(tiny(), cache_dir=tmp_path / "file")


def test_a_stalled_disk_holds_up_no_reply_and_queues_one_piece(tiny, tmp_path, monkeypatch):
    go_on, write, calls = threading.Event(), page_file.write, []

    def stalled(*args):
        calls.append(args)
        go_on.wait()
        return write(*args)

    monkeypatch.setattr(page_file, "write", stalled)
    monkeypatch.setattr(eviction, "SAVE_PATIENCE_SECONDS", 0.2)
    with Engine(tiny(), cache_dir=tmp_path, memory_budget="2MiB") as engine:
        try:
            for seed in range(20):
                ask(engine, conversation(text(600, seed), "hi"), agent=str(seed))
                check(engine)
            assert len(calls) == 1
            assert inside(engine, lambda core: core.tiers._saver._writer._tasks.qsize()) == 0
        finally:
            go_on.set()


_WRITER = """
import sys
from kvmem import Engine
from kvmem_core.tiers import eviction
from tests.helpers import follow_up
from tests.tiny import Stock, ask, conversation, text

model, folder, name = sys.argv[1:]
stock = Stock(model)
with Engine(model, cache_dir=folder, kv_bits=16, disk_budget="4MiB", memory_budget=2e6) as engine:
    print(flush=True)
    input()
    for n in range(24):
        messages = conversation(text(200, n % 2), text(100, f"{name}{n % 6}"))
        assert stock.error(messages, ask(engine, messages, agent=f"{name}{n % 6}")) < 2e-2
        engine.flush()
"""


def test_several_processes_share_a_folder_and_its_budget(tiny, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    writers = [
        subprocess.Popen([sys.executable, "-c", _WRITER, model, tmp_path, name], cwd=ROOT, **pipes)
        for model, name in [(tiny(), "a"), (tiny(), "b"), (tiny("qwen3"), "c")]
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        os.write(writer.stdin.fileno(), b"\n")
    store = Store(tmp_path, 4 << 20)
    while any(writer.poll() is None for writer in writers):  # as the command line would
        assert store.verify()[1] == []
        store.collect_garbage()
        with store.exclusive():
            assert folder_bytes(tmp_path) <= 4 << 20
        threading.Event().wait(0.1)
    assert [(writer.communicate()[1], writer.returncode) for writer in writers] == [(b"", 0)] * 3
    assert store.list_agents(None)
    store.close()


def test_another_process_sees_each_flushed_turn(tiny, tmp_path):
    with Engine(tiny(), cache_dir=tmp_path) as one, Engine(tiny(), cache_dir=tmp_path) as two:
        messages = FIRST
        for number, engine in enumerate([one, two, one, two]):
            reply = ask(engine, messages, agent="a")
            assert reply.cache.match == ("extend" if number else "miss")
            messages = follow_up(messages, reply, text(100, number))
            engine.flush()
        assert one.agents.get("a").branches == 1
