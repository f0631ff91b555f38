"""A crash at every write, sync, rename, commit and deletion of a save."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from kvmem import Engine
from kvmem_core.cache.naming import Name
from kvmem_core.store import placement
from kvmem_core.store.database import Database
from kvmem_core.store.store import Store
from tests.helpers import BOUNDS, ROOT, ROUNDING, follow_up
from tests.tiny import ask, conversation, text

WAL_HEADER, WAL_FRAME = 32, 24 + 4096
LETTER = {64: 100}  # so that a reply is text, and encodes to the tokens that were sampled


def read(path):
    # Closing the catalog in this process would drop SQLite's locks on it.
    return subprocess.check_output(["cat", path]) if path.suffix == ".sqlite" else path.read_bytes()


class Crashes:
    """Copies the folder as a crash would leave it, before and after each call that changes it."""

    def __init__(self, folder, patch):
        self.folder, self.images, self._seen = folder, [], set()
        self._held = {}  # an open file's inode is not given to a new file, so each names one file
        self._names = self._listing()  # those that survive a power loss, with their inodes
        self._synced = {inode: read(folder / name) for name, inode in self._names.items()}
        for name in ("write", "pwrite", "fsync", "ftruncate", "replace", "unlink"):
            patch.setattr(os, name, self._around(name, getattr(os, name)))
        patch.setattr("kvmem_core.store.disk.sync", os.fsync)
        transaction = Database.transaction

        @contextlib.contextmanager
        def committing(database, write=False):
            with transaction(database, write=write) as sql:
                yield sql
                if not write:
                    return
                before = self._files()
            # SQLite writes for itself, so its commit is cut at each frame afterwards.
            log = self._files()["catalog.sqlite-wal"]
            start = len(before["catalog.sqlite-wal"])
            if log[:WAL_HEADER] != before["catalog.sqlite-wal"][:WAL_HEADER]:
                start = WAL_HEADER
            for end in range(start + WAL_FRAME // 2, len(log), WAL_FRAME):
                self._keep(before | {"catalog.sqlite-wal": log[:end]})
            self._snapshot()

        patch.setattr(Database, "transaction", committing)

    def _around(self, name, function):
        def call(*args, **kwargs):
            self._snapshot()
            result = function(*args, **kwargs)
            if name == "fsync":
                self._note_sync(os.fstat(args[0]).st_ino)
            self._snapshot()
            return result

        return call

    def _files(self):
        paths = [p for p in self.folder.rglob("*") if p.is_file() and "-shm" not in p.name]
        return {str(path.relative_to(self.folder)): read(path) for path in paths}

    def _snapshot(self):
        killed = self._files()
        self._keep(killed)
        powerless = {name: data for name, data in killed.items() if "/" not in name}
        powerless |= {name: self._synced.get(inode, b"") for name, inode in self._names.items()}
        self._keep(powerless)
        for name in [name for name in killed if name.endswith(".branch")]:  # a torn append
            if len(powerless.get(name, killed[name])) < len(killed[name]):
                self._keep(powerless | {name: killed[name][:-20]})

    def _listing(self):
        """The files in the subfolders. SQLite syncs its own."""
        paths = [path for path in self.folder.glob("*/**/*") if path.is_file()]
        for path in paths:
            if path.stat().st_ino not in self._held:
                self._held[path.stat().st_ino] = os.open(path, os.O_RDONLY)
        return {str(path.relative_to(self.folder)): path.stat().st_ino for path in paths}

    def close(self):
        for descriptor in self._held.values():
            os.close(descriptor)

    def _note_sync(self, inode):
        """Syncing a file keeps its bytes, and syncing a folder its names."""

        def is_inside(name):
            return (self.folder / name).parent.stat().st_ino == inode

        present = self._listing()
        for name in (name for name in present if present[name] == inode):
            self._synced[inode] = read(self.folder / name)
        self._names = {name: node for name, node in self._names.items() if not is_inside(name)}
        self._names |= {name: node for name, node in present.items() if is_inside(name)}

    def _keep(self, image):
        if (key := hash(tuple(sorted(image.items())))) not in self._seen:
            self._seen.add(key)
            self.images.append(image)


@pytest.mark.parametrize(
    "architecture, bits",
    [("llama", 4), ("lfm2", 16)]
    + [pytest.param(*case, marks=pytest.mark.slow) for case in [("llama", 16), ("lfm2", 4)]],
)
def test_a_crash_anywhere_in_a_save(
    tiny, reference, tmp_path, monkeypatch, caplog, architecture, bits
):
    model, folder, crashed = tiny(architecture), tmp_path / "cache", tmp_path / "crashed"
    monkeypatch.setattr(placement, "MERGE_FAN_IN", 2)  # so that this save compacts too
    first = conversation(text(100 if bits == 16 else 164), "hello")  # two pages of one size
    with Engine(model, cache_dir=folder, kv_bits=bits, prefill_chunk=64) as engine:
        second = follow_up(first, ask(engine, first, agent="a", logit_bias=LETTER), text(110, 1))
        engine.flush()
        flushed = engine.agents.get("a").tokens
        with monkeypatch.context() as patch, contextlib.closing(Crashes(folder, patch)) as crashes:
            third = follow_up(second, ask(engine, second, agent="a"), "more")
            engine.flush()

    reused, states = [], set()
    for image in crashes.images:
        shutil.rmtree(crashed, ignore_errors=True)
        (crashed / "pages").mkdir(parents=True)
        for name, data in image.items():
            (crashed / name).parent.mkdir(parents=True, exist_ok=True)
            (crashed / name).write_bytes(data)
        with contextlib.closing(Store(crashed, 1 << 30)) as store:
            good, bad = store.verify()
            assert (len(os.listdir(crashed / "pages")), bad) == (good, [])  # leftovers are swept
            (branch,) = store.branches(Name("default", "a"))
            assert store.pages.sizes(list(branch.entries)).keys() == branch.entries.keys()
        # Images that recover to the same files and the same branch give the same answer.
        if (state := (branch.last_used, *sorted(os.listdir(crashed / "pages")))) not in states:
            states.add(state)
            with Engine(model, cache_dir=crashed, kv_bits=bits, prefill_chunk=64) as engine:
                reply = ask(engine, third, agent="a")
            assert reference(model, bits).error(third, reply) < (
                ROUNDING if bits == 16 else BOUNDS[4]
            )
            reused.append(reply.usage.cached_tokens)
    assert len(crashes.images) > 30 and len(states) == 3  # before, after, and compacted
    assert min(reused) == flushed and max(reused) > flushed + 110
    assert not caplog.text


_VICTIM = """
import signal, sys
from kvmem import Engine
from tests.tiny import ask, conversation, text

signal.signal(signal.SIGINT, signal.default_int_handler)
engine = Engine(sys.argv[1], cache_dir=sys.argv[2])
ask(engine, conversation(text(300), "hello"), agent="a")
for number, chunk in enumerate(engine.stream(conversation("", "hi"), temperature=0)):
    if not number:
        print(flush=True)
signal.pause()
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_turn_is_saved_with_no_flush_and_no_close(tiny, tmp_path, how):
    command = [sys.executable, "-c", _VICTIM, tiny(), tmp_path]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        if how == signal.SIGKILL:  # only the background save can have done it
            with contextlib.closing(Store(tmp_path, 1 << 30)) as store:
                for attempt in itertools.count():
                    if store.list_agents(None, "a"):
                        break
                    assert attempt < 600
                    time.sleep(0.1)
        child.send_signal(how)
        assert child.wait(60) == -how
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        assert ask(engine, conversation(text(300), "hello"), agent="a").cache.match == "exact"
