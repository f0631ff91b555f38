"""Only proven damage deletes anything, and only what is damaged."""

import contextlib
import errno
import os
import random
import shutil
import sqlite3
from pathlib import Path

import pytest

from kvmem import Engine, StorageError
from kvmem_core.store import agents, files, records
from kvmem_core.store.store import Store
from tests.helpers import page_files
from tests.store.fake import branch_of, is_whole, row_of, save
from tests.tiny import ask, conversation, text

BRANCHES = [branch_of(f"agent-{n}", [text(6000 if n % 4 else 90, n)]) for n in range(24)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    with opened(folder) as store:
        for branch in BRANCHES:
            save(store, branch)
            agents.pin(store, branch.name, True)
        records.put(store, BRANCHES[1].name, "key", {"kept": True})
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "cache"))


def opened(folder, budget=1 << 30):
    return contextlib.closing(Store(folder, budget))


def change(path, place, data=None):
    old = bytearray(path.read_bytes())
    old[place : place + len(data or b"x")] = data or bytes([old[place] ^ 1])
    path.write_bytes(old)


def survivors(folder):
    """Use the folder as an engine would, which finds the damage, and then count."""
    with opened(folder) as store:
        for branch in BRANCHES:
            with contextlib.suppress(StorageError):
                is_whole(store, branch)
        assert save(store, branch_of("new", ["hello"]))
        return [branch.id for branch in BRANCHES if is_whole(store, branch)]


def test_a_changed_text_costs_its_own_branch(folder, caplog):
    catalog = folder / "catalog.sqlite"
    change(catalog, catalog.read_bytes().index(text(90, 4).encode()) + 5)
    assert survivors(folder) == [branch.id for branch in BRANCHES if branch.id != "agent-4"]
    assert caplog.text.count("is damaged") == 1
    assert len(page_files(folder)) == len(BRANCHES)


@pytest.mark.parametrize(
    "place, data",
    [(0, bytes(4096)), (18, b"\3"), (60, b"\1"), (4096, b"\xff" * 4096)],
    ids=range(4),
)
def test_a_catalog_that_cannot_be_opened_is_set_aside_and_recovered_whole(folder, place, data):
    change(folder / "catalog.sqlite", place, data)
    damaged = (folder / "catalog.sqlite").read_bytes()
    with opened(folder) as store:
        agents.verify(store)
        assert all(is_whole(store, branch) for branch in BRANCHES)
        assert all(info.pinned for info in agents.list_agents(store, None))
        assert records.get(store, "default", "key") == {"kept": True}
        assert [path.read_bytes() for path in store.set_aside()] == [damaged]
        agents.delete(store, BRANCHES[4].name)
    assert not any(text(90, 4).encode() in p.read_bytes() for p in folder.glob("catalog*"))


def test_commits_that_are_only_in_the_log_are_recovered(folder, tmp_path):
    late = branch_of("late", ["hello"])
    with opened(folder) as store:
        save(store, late)
        crashed = Path(shutil.copytree(folder, tmp_path / "crashed"))
    assert b"late" not in (crashed / "catalog.sqlite").read_bytes()
    change(crashed / "catalog.sqlite", 4096, b"\xff" * 4096)
    with opened(crashed) as store:
        assert agents.verify(store)[1] == ["catalog.sqlite"]
        assert is_whole(store, late)


def test_any_one_changed_bit_costs_at_most_two_agents(original, folder):
    data, rng = (original / "catalog.sqlite").read_bytes(), random.Random(0)
    # Texts fill most of the file, and have their own test.
    places = [n for n in range(100, len(data)) if data[n] and not data[n : n + 9].isalpha()]
    places = [n for n in places if n % 4096 not in (3, 4)]  # a page's count of rows may hide more
    for place in rng.sample(places, 30):
        shutil.rmtree(folder)
        shutil.copytree(original, folder)
        change(folder / "catalog.sqlite", place, bytes([data[place] ^ 1 << rng.randrange(8)]))
        with opened(folder) as store:
            agents.verify(store)
        # A row whose owner changes spoils the branch that it leaves, and the one that it joins.
        assert len(survivors(folder)) >= len(BRANCHES) - 2, place


@pytest.mark.parametrize("bit", [0, 3, 7])  # 3 turns a leaf into a valid inner page
def test_a_changed_kind_of_page_costs_nothing(folder, bit):
    catalog = folder / "catalog.sqlite"
    with contextlib.closing(sqlite3.connect(catalog)) as sql:
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'branches'"
        place = (sql.execute(query).fetchone()[0] - 1) * 4096
    change(catalog, place, bytes([catalog.read_bytes()[place] ^ 1 << bit]))
    assert len(survivors(folder)) == len(BRANCHES)


@pytest.mark.parametrize("column", ["size = size + 1e9", "live = 0", "name = 'x' || name"])
def test_a_wrong_record_of_a_file_costs_nothing(folder, column):
    with contextlib.closing(sqlite3.connect(folder / "catalog.sqlite")) as sql, sql:
        sql.execute("UPDATE agents SET pinned = 0")
        sql.execute(f"UPDATE files SET {column} WHERE number = 3")
    with opened(folder, budget=10 << 20) as store:
        save(store, branch_of("other", ["hello"]))
    assert len(survivors(folder)) == len(BRANCHES)


@pytest.mark.parametrize("misuse", ["SELECT nothing", "BEGIN", "INSERT INTO memos VALUES (?)"])
def test_a_misuse_of_the_connection_costs_nothing(folder, misuse):
    with opened(folder) as store:
        with pytest.raises(StorageError), store.changing() as sql:
            sql.execute(misuse)
        save(store, branch_of("other", ["hello"]))
        assert all(is_whole(store, branch) for branch in BRANCHES) and not store.set_aside()


def test_a_damaged_page_costs_no_other_in_its_file(folder):
    branch = BRANCHES[0]
    with opened(folder) as store:
        places = store.locate(list(branch.entries))
        bad = max(places, key=lambda key: places[key].row)
        change(store.pages / places[bad].file, -1)
        assert agents.verify(store)[1] == [places[bad].file]
        left = store.locate(list(branch.entries))
        assert left.keys() == places.keys() - {bad}
        assert all((store.read(p.file, [(p.row, k)]) == row_of(k)).all() for k, p in left.items())


@pytest.mark.parametrize("code", [errno.EMFILE, errno.EIO, errno.EACCES])
def test_a_passing_error_is_a_miss_for_one_turn(tiny, tmp_path, monkeypatch, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    messages = conversation(text(400), "hi")
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        ask(engine, messages, agent="a")
        engine.agents.evict("a")
        with monkeypatch.context() as patch:
            patch.setattr(files, "read_header", refuse)
            with pytest.raises(StorageError, match="could not be read"):
                engine.agents.prefetch("a")
            edited = ask(engine, conversation(text(100), "hi"), agent="b")
            assert edited.cache.reason.endswith("could not be read just now.")
            engine.flush()
        reply = ask(engine, messages, agent="a")
    assert (reply.cache.source, reply.cache.match) == ("disk", "exact")
