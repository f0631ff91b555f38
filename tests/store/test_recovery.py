"""Only proven damage deletes anything, and only what is damaged."""

import contextlib
import errno
import os
import random
import shutil
import sqlite3
import subprocess
from pathlib import Path

import numpy as np
import pytest

from kvmem import Engine, StorageError
from kvmem_core.store import page_file
from kvmem_core.store.store import Store
from kvmem_core.store.text_files import DiskFiles
from tests.helpers import page_files
from tests.store.fake import branch_of, is_whole, respond, row_of, save
from tests.tiny import ask, conversation, text

BRANCHES = [branch_of(f"agent-{n}", [text(6000 if n % 4 else 90, n)]) for n in range(24)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    with opened(folder) as store:
        for branch in BRANCHES:
            save(store, branch)
            store.pin(branch.name, True)
        respond(store, "agent-1", "first")
        respond(store, "agent-1", "second", "first")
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


def branch_file(folder, branch):
    return folder / "agents" / branch.name.digest / f"{branch.id}.branch"


def test_a_changed_text_costs_its_own_branch(folder, caplog):
    path = branch_file(folder, BRANCHES[4])
    change(path, path.read_bytes().index(text(90, 4).encode()) + 5)
    assert survivors(folder) == [branch.id for branch in BRANCHES if branch.id != "agent-4"]
    assert caplog.text.count("is damaged") == 1
    assert len(page_files(folder)) == len(BRANCHES)


def test_a_changed_turn_leaves_the_turns_before_it(folder, caplog):
    first = BRANCHES[4]
    with opened(folder) as store:
        save(store, branch_of("agent-4", [text(90, 4), "a later turn"], 300))
        path = branch_file(folder, first)
        change(path, path.read_bytes().index(b"a later turn"))
        assert store.look_up(first.name, "tag").damaged
        (left,) = store.branches(first.name)
        assert (left.messages, len(left.tokens)) == (first.messages, 200)
        assert store.verify()[1] == []
    assert caplog.text.count("is damaged") == 1


def spoil(catalog, how):
    size = catalog.stat().st_size
    if how == "missing":
        catalog.unlink()
    else:
        start = {"noise": 0, "noise behind the header": 4096}[how]
        subprocess.run(  # closing it in this process would drop SQLite's locks
            ["dd", f"of={catalog}", "bs=4096", f"seek={start // 4096}", "conv=notrunc"],
            input=random.Random(0).randbytes(size - start),
            capture_output=True,
            check=True,
        )


@pytest.mark.parametrize("while_open", [False, True])
@pytest.mark.parametrize("how", ["missing", "noise", "noise behind the header"])
def test_everything_comes_back_without_the_catalog(folder, how, while_open):
    with opened(folder) as store:
        before = store.list_agents(None)
        if not while_open:
            store.close()
        spoil(folder / "catalog.sqlite", how)
        with contextlib.nullcontext(store) if while_open else opened(folder) as later:
            assert later.list_agents(None) == before and len(before) == len(BRANCHES)
            assert all(info.pinned for info in before)
            assert all(is_whole(later, branch) for branch in BRANCHES)
            history = later.responses.get("default", "second", history=True).history
            assert history == [{"text": "input of first"}, {"text": "input of second"}]


def test_an_imported_agent_keeps_its_salt_without_the_catalog(tiny, tmp_path):
    messages = conversation(text(400), "hi")
    with Engine(tiny(), cache_dir=tmp_path / "cache") as engine:
        ask(engine, messages, agent="a")
        engine.agents.export("a", tmp_path / "export")
        engine.agents.delete("a")
        engine.agents.import_(tmp_path / "export")
    spoil(tmp_path / "cache" / "catalog.sqlite", "noise")
    with Engine(tiny(), cache_dir=tmp_path / "cache") as engine:
        assert ask(engine, messages, agent="a").cache.match == "exact"


def test_a_stale_catalog_loses_nothing_that_the_files_have(original, folder):
    with opened(folder) as store:
        save(store, late := branch_of("late", ["hello"]))
    shutil.copy(original / "catalog.sqlite", folder)
    with opened(folder) as store:
        store.collect_garbage()
        assert is_whole(store, late)


def test_a_file_that_cannot_be_read_just_now_keeps_its_pages(folder, monkeypatch):
    def refuse(files, path, **options):
        if BRANCHES[4].name.digest in path:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(files, path, **options)

    read = DiskFiles.read
    spoil(folder / "catalog.sqlite", "missing")
    with monkeypatch.context() as patch:
        patch.setattr(DiskFiles, "read", refuse)
        assert "agent-4" not in survivors(folder)
    assert len(survivors(folder)) == len(BRANCHES)


def test_no_changed_bit_of_the_catalog_costs_an_agent(original, folder):
    data, rng = (original / "catalog.sqlite").read_bytes(), random.Random(0)
    for place in rng.sample([n for n in range(100, len(data)) if data[n]], 30):
        shutil.rmtree(folder)
        shutil.copytree(original, folder)
        change(folder / "catalog.sqlite", place, bytes([data[place] ^ 1 << rng.randrange(8)]))
        with opened(folder) as store:
            store.verify()
        assert len(survivors(folder)) == len(BRANCHES), place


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
        sql.execute("DELETE FROM pins")
        sql.execute(f"UPDATE files SET {column} WHERE number = 3")
    for pin in folder.glob("agents/*/pinned"):
        pin.unlink()
    with opened(folder, budget=10 << 20) as store:
        save(store, branch_of("other", ["hello"]))
    assert len(survivors(folder)) == len(BRANCHES)


def test_a_damaged_page_costs_no_other_in_its_file(tmp_path):
    with opened(tmp_path) as store:
        save(store, branch := BRANCHES[0])
        (path,) = page_files(tmp_path)
        last = page_file.read_header(path).keys[-1]
        change(path, path.stat().st_size - 1)
        assert store.verify()[1] == [path.name]
        rows = {key: np.empty(64, np.uint8) for key in branch.entries}
        assert store.pages.read(rows) == ({last}, False)
        assert all((row == row_of(key)).all() for key, row in rows.items() if key != last)


@pytest.mark.parametrize("code", [errno.EMFILE, errno.EIO, errno.EACCES])
def test_a_passing_error_is_a_miss_for_one_turn(tiny, tmp_path, monkeypatch, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    messages = conversation(text(400), "hi")
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        ask(engine, messages, agent="a")
        engine.agents.evict("a")
        with monkeypatch.context() as patch:
            patch.setattr(page_file, "read_header_bytes", refuse)
            with pytest.raises(StorageError, match="could not be read"):
                engine.agents.prefetch("a")
            edited = ask(engine, conversation(text(100), "hi"), agent="b")
            assert edited.cache.reason.endswith("could not be read just now.")
            engine.flush()
        reply = ask(engine, messages, agent="a")
    assert (reply.cache.source, reply.cache.match) == ("disk", "exact")
