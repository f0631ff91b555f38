"""A cache folder: taking turns to write to it, reading pages out of it, and mending it.

Files are synced before the commit that names them, and deleted after the commit that forgets
them, so a crash can leave only files that nothing names. Readers take no lock: they verify what
they read, and only report damage. The next writer proves it, and drops no more than is damaged.
"""

import contextlib
import logging
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import Literal

import numpy as np

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.storage import Allocate, Rows, new_rows
from kvmem_core.errors import StorageError
from kvmem_core.store import catalog, disk, files, index, placement, recovery, schema
from kvmem_core.store.database import Database
from kvmem_core.store.placement import Location

log = logging.getLogger("kvmem")

CATALOG = "catalog.sqlite"
_MAX_LOG_BYTES = 512 << 10

Batch = tuple[Sequence[bytes], Rows]  # the keys and rows of one file


class Folder:
    """With no path, it keeps the catalog in memory and no pages at all."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.database = Database(folder and folder / CATALOG)
        self._lock = threading.RLock()
        self._depth = 0
        self._bad_files: set[str] = set()
        self._bad_branches: set[str] = set()
        self._unfounded: set[str] = set()  # suspicions that a check has cleared

    @property
    def pages(self) -> Path:
        assert self.folder
        return self.folder / "pages"

    def open(self) -> None:
        """Create or mend the folder now, if it needs that. Any later write tries again."""
        interrupted = self.folder and disk.was_interrupted(self.folder / "lock")
        if self._state() != "current" or interrupted:
            with self.exclusive():
                pass

    def close(self) -> None:
        # The last connection to close would make a checkpoint with no wipe. If the lock is taken,
        # another connection is open.
        if self.database.log_size():
            with contextlib.suppress(StorageError), self.exclusive(wait=False):
                self.database.checkpoint(wait=False)
        self.database.close()

    def locate(self, keys: Sequence[bytes]) -> dict[bytes, Location]:
        with self.database.reading() as sql:
            found = placement.locate(sql, keys)
        return {key: place for key, place in found.items() if place.file not in self._bad_files}

    def holds(self, sql: Connection, keys: Sequence[bytes]) -> bool:
        """Whether all these pages are stored, in files that are there and of the right length."""
        places = placement.locate(sql, keys)
        names = {place.file for place in places.values()}
        for name, size in placement.sizes(sql, names - self._bad_files).items():
            if not (self.pages / name).exists() or (self.pages / name).stat().st_size != size:
                self._bad_files.add(name)
        return len(places) == len(keys) and names.isdisjoint(self._bad_files)

    def read(
        self, name: str, wanted: Sequence[tuple[int, bytes]], allocate: Allocate = new_rows
    ) -> Rows | None:
        """Read and verify rows of a file. None if it is damaged, or was compacted away.

        Raises StorageError for trouble that may pass, such as a lack of descriptors.
        """
        try:
            return files.read_rows(self.pages, name, wanted, allocate)
        except files.MisplacedError as error:
            self.database.suspicion = f"{name}: {error}"
        except (FileNotFoundError, files.DamageError) as error:
            place = self.locate([wanted[0][1]]).get(wanted[0][1])
            if place and place.file == name:
                self._bad_files.add(name)
                cause = getattr(error, "strerror", error)
                log.warning("cache file %s is damaged (%s)", self.pages / name, cause)
        except OSError as error:
            raise StorageError(f"cannot read {self.pages / name}: {error.strerror}") from error
        return None

    def read_branch(self, sql: Connection, id: str) -> Branch | None:
        """Read and verify a branch. None if it is damaged, and then the next write drops it."""
        try:
            return catalog.read_branch(sql, id)
        except files.DamageError as error:
            if id not in self._bad_branches:
                self._bad_branches.add(id)
                log.warning("a conversation in %s is damaged (%s)", self.database.path, error)
            return None

    @contextlib.contextmanager
    def exclusive(self, *, wait: bool = True) -> Iterator[None]:
        """Be the folder's only writer, after mending whatever needs it."""
        with self._lock:
            self._depth += 1
            try:
                with self._take_over(wait) if self._depth == 1 else contextlib.nullcontext():
                    yield
            except (OSError, sqlite3.Error) as error:
                cause = getattr(error, "strerror", None) or error
                raise StorageError(f"cannot write to {self.folder}: {cause}") from error
            finally:
                self._depth -= 1

    @contextlib.contextmanager
    def changing(self) -> Iterator[Connection]:
        """Run a transaction, and then delete the files that it emptied."""
        with self.exclusive():
            with self.database.writing() as sql:
                yield sql
                dead = placement.take_dead_files(sql)
            for name in dead:
                (self.pages / name).unlink(missing_ok=True)
            if self.database.log_size() > _MAX_LOG_BYTES:
                self.database.checkpoint(wait=False)

    def check_catalog(self) -> None:
        """Check the whole catalog now, and rebuild it if it is damaged."""
        with self.exclusive():
            path = self.database.path
            if path and (cause := recovery.find_damage(path, self.pages)):
                self._rebuild(cause)

    def scrub(self) -> None:
        """Leave no trace of deleted rows. The caller holds the write lock."""
        if not self.database.checkpoint():
            path = self.database.path
            raise StorageError(f"another program is reading {path}; run gc when it is done")

    def sweep(self) -> None:
        """Delete the files of ours that the catalog does not name."""
        with self.database.scanning() as sql:
            known = placement.file_names(sql)
        present = {name for name in os.listdir(self.pages) if files.NAME.match(name)}
        strays = present - known
        if known - present and any(map(files.NAME.fullmatch, strays)):  # one may be the other
            self._rebuild("it names files that are not there")
            return
        for name in strays:
            (self.pages / name).unlink(missing_ok=True)

    def write_file(self, batch: Batch) -> tuple[str, int]:
        name, size = files.write_rows(self.pages, *batch)
        self._bad_files.discard(name)
        return name, size

    def add_file(self, batch: Batch, family: int | None) -> None:
        """Write pages that are stored already to a new file, and point their keys at it."""
        name, size = self.write_file(batch)
        disk.sync_folder(self.pages)
        with self.changing() as sql:
            placement.add_file(sql, name, size, batch[1].shape[1], batch[0], family)

    def drop_damaged(self) -> None:
        """Drop the damage that readers have found, after reading it once more."""
        for id in list(self._bad_branches):
            with self.changing() as sql:
                if catalog.last_use(sql, id) is not None and not self.read_branch(sql, id):
                    placement.drop_unreferenced(sql, catalog.delete_branches(sql, [id]))
            self._bad_branches.discard(id)
        for name in list(self._bad_files):
            with contextlib.suppress(OSError):  # it cannot be judged just now, and stays unused
                self._salvage(name)
                self._bad_files.discard(name)

    def _salvage(self, name: str) -> None:
        if not (self.pages / name).exists():
            self.sweep()
        with self.database.reading() as sql:
            wanted, family = placement.contents(sql, name)
        keys = {key for _, key in wanted}
        good, whole = files.read_good_rows(self.pages, name, keys)
        if whole:
            return
        if good:
            self.add_file((list(good), np.stack(list(good.values()))), family)
        with self.changing() as sql:
            placement.drop_pages(sql, list(keys - good.keys()))

    @contextlib.contextmanager
    def _take_over(self, wait: bool) -> Iterator[None]:
        if not self.folder:
            if not self.database.version():
                self.database.create()
            yield
            return
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self.pages.mkdir(0o700, exist_ok=True)
        with disk.write_lock(self.folder / "lock", wait=wait) as interrupted:
            self._mend_catalog()
            if interrupted:
                self.sweep()
                self.database.checkpoint(wait=False, everything=True)
            self.drop_damaged()
            yield

    def _state(self) -> Literal["current", "older", "void", "suspect"]:
        """Say whether the catalog has every table, lacks the later ones, or is none at all."""
        try:
            if not self.database.version():
                return "void"
            with self.database.reading() as sql:
                return "current" if sql.execute(schema.HAS_ADDITIONS).fetchone() else "older"
        except StorageError:
            if not self.database.suspicion:
                raise
            return "suspect"

    def _mend_catalog(self) -> None:
        path = self.database.path
        assert path
        state, suspicion = self._state(), self.database.suspicion
        if state == "void":
            self._rebuild("its header is wrong" if path.exists() else "it is missing")
        elif state != "current" or (suspicion and suspicion not in self._unfounded):
            if cause := recovery.find_damage(path, self.pages):
                self._rebuild(cause)
            elif state == "older":
                self._upgrade()
            elif suspicion and "malformed" not in suspicion:  # our own fault, which may recur
                self._unfounded.add(suspicion)
        self.database.suspicion = None

    def _rebuild(self, cause: str) -> None:
        assert self.database.path
        self.database.close()
        recovery.rebuild(self.database.path, self.pages, cause)
        self._bad_branches.clear()

    def _upgrade(self) -> None:
        with self.database.writing() as sql:
            for statement in schema.ADDITIONS:
                sql.execute(statement)
            for number, id in sql.execute("SELECT number, id FROM branches").fetchall():
                if branch := self.read_branch(sql, id):
                    index.add(sql, number, branch)
        self.database.checkpoint(wait=False, everything=True)
