"""Deleting agents and collecting garbage, beside other machines' work."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from kvmem import InvalidRequestError, StorageError
from kvmem_core.cli import main
from kvmem_core.remote import garbage
from tests.helpers import page_files
from tests.remote.helpers import STORY, Tap, entries, objects, turn
from tests.tiny import ask, conversation, text


@pytest.fixture
def command(shared, tmp_path):
    def run(*words, folder="none"):
        options = ["--remote-cache", shared.as_uri(), "--cache-dir", str(tmp_path / folder)]
        result = CliRunner().invoke(main, ["agents", *words, *options, "--json"])
        return json.loads(result.stdout) if result.exit_code == 0 else result.output

    return run


def names(folder):
    return [path.name for path in objects(folder)]


def age(paths, seconds):
    for path in paths:
        os.utime(path, (time.time() - seconds,) * 2)


class Gate:
    """Holds up an engine's first call of one kind."""

    def __init__(self, engine, method, ending):
        self.reached, self.go_on = threading.Event(), threading.Event()

        def before(called, path):
            if called == method and path.endswith(ending) and not self.reached.is_set():
                self.reached.set()
                assert self.go_on.wait(60)

        Tap(engine, before)


def test_deleting_erases_every_model_and_spares_other_agents(machine, shared):
    a, b = machine(), machine(kv_bits=8)
    turn(a)
    turn(b)
    a.agents.delete("a")
    assert names(shared) == ["deleted"]
    _, messages = turn(a, agent="twin")
    turn(a)  # the id is free for a new life
    c = machine()
    c.agents.delete("a")  # which this machine has never seen
    assert len(entries(shared)) == 1
    assert ask(c, messages, agent="twin").cache.source == "remote"
    with pytest.raises(InvalidRequestError, match="no agent"):
        c.agents.delete("a")


@pytest.mark.parametrize("ending", [".safetensors", "entry"])
@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_an_upload_on_its_way_does_not_bring_it_back(machine, shared, where, ending):
    a = machine()
    _, messages = turn(a)
    gate = Gate(a, "put", ending)
    with ThreadPoolExecutor() as threads:
        uploading = threads.submit(turn, a, messages)
        assert gate.reached.wait(60)
        if where == "here":
            threading.Timer(0.1, gate.go_on.set).start()
            a.agents.delete("a")
            assert names(shared) == ["deleted"]
        else:
            machine().agents.delete("a")
            gate.go_on.set()
        uploading.result()
    assert names(shared) == ["deleted"] and not a.stats().pending_uploads


def test_a_download_on_its_way_does_not_bring_it_back(machine, tmp_path):
    _, messages = turn(machine())
    b = machine("b")
    gate = Gate(b, "get", ".safetensors")
    with ThreadPoolExecutor() as threads:
        asking = threads.submit(ask, b, messages, agent="a")
        assert gate.reached.wait(60)
        b.agents.delete("a")
        gate.go_on.set()
        assert asking.result().logprobs
    b.flush()
    assert not b.agents.list() and not page_files(tmp_path / "b")


def test_a_deletion_that_does_not_reach_the_store_says_so(machine, shared, tmp_path):
    engine = machine()
    turn(engine)
    shared.rename(tmp_path / "away")
    with pytest.raises(StorageError, match="not erased from the shared tier"):
        engine.agents.delete("a")
    assert not engine.agents.list()
    (tmp_path / "away").rename(shared)
    engine.agents.delete("a")
    assert names(shared) == ["deleted"]


def test_the_commands_fork_and_erase_there_too(machine, shared, command):
    _, messages = turn(machine("a"))
    command("fork", "a", "copy", folder="a")
    assert "no agent 'typo'" in command("rm", "a", "typo")
    assert len(entries(shared)) == 2
    assert command("rm", "a") == {"deleted": ["a"]}
    assert len(entries(shared)) == 1
    assert ask(machine(), messages, agent="copy").cache.source == "remote"


def test_gc_takes_old_leftovers_and_spares_an_upload_on_its_way(machine, shared, command):
    a = machine()
    _, messages = turn(a)
    leftover = entries(shared)[0].with_name("0" * 32 + ".safetensors")
    foreign = leftover.with_name("notes.txt")
    for path in (leftover, foreign):
        path.write_bytes(b"x" * 10)
    age(objects(shared), 2 * garbage.GRACE_SECONDS)
    gate = Gate(a, "put", "entry")
    with ThreadPoolExecutor() as threads:
        uploading = threads.submit(turn, a, messages)
        assert gate.reached.wait(60)
        assert command("gc")["remote_freed_bytes"] == 10
        gate.go_on.set()
        _, messages = uploading.result()
    assert foreign.exists() and not leftover.exists()
    assert ask(machine(), messages, agent="a").usage == ask(a, messages, agent="a").usage


def test_gc_drops_unused_agents_and_finishes_a_deletion(machine, shared, command):
    engine = machine()
    _, messages = turn(engine, agent="erased")
    erased = {path: path.read_bytes() for path in objects(shared)}
    engine.agents.delete("erased")
    next(iter(erased)).parent.mkdir()
    for path, data in erased.items():  # as if its writer had died just after the upload
        path.write_bytes(data)
    reader = machine()
    reader._worker.store.upload_to = None  # its turn is not to replace them
    assert ask(reader, messages, agent="erased").cache.source == "none"
    assert command("gc")["remote_freed_bytes"] == sum(map(len, erased.values()))
    turn(engine, STORY, "unused")
    age(objects(shared), garbage.MARK_SECONDS + garbage.DAY)
    turn(engine, conversation(text(100, 1), "Go."), "recent")
    command("gc", "--remote-days", "7")
    assert len(entries(shared)) == 1
    assert {path.parent for path in objects(shared)} == {entries(shared)[0].parent}
