"""A cache folder: saving branches into it and reading pages out of it, within its budget.

Writers take turns on one lock. Files are synced before the commit that names them, and deleted
after the commit that forgets them, so a crash can leave only files that nothing names. Readers
take no lock: they verify what they read.
"""

import contextlib
import hashlib
import logging
import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from sqlite3 import Connection

import numpy as np

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import is_page, part_of
from kvmem_core.cache.storage import Rows
from kvmem_core.errors import StorageError
from kvmem_core.store import catalog, disk, files, models, placement
from kvmem_core.store.database import Database
from kvmem_core.store.outbox import Outbox
from kvmem_core.store.placement import Location

log = logging.getLogger("kvmem")

CATALOG = "catalog.sqlite"
MEMORY_CATALOG_BYTES = 64 << 20
_CATALOG_GROWTH = 64 << 10  # room left for the commit that follows a write

Batch = tuple[Sequence[bytes], Rows]  # the keys and rows of one file


@dataclass(frozen=True)
class Save:
    """A large save comes in several calls. The stored branch changes with the last."""

    branch: Branch
    model: models.ModelRecord
    batches: Sequence[Batch] = ()
    last: bool = True
    reason: str = ""
    replaces: Collection[str] = ()


class Store:
    """With no folder, it keeps the agents' records in memory and no pages at all."""

    def __init__(self, folder: Path | None, budget: int) -> None:
        self.folder = folder
        self.budget = budget if folder else MEMORY_CATALOG_BYTES
        self.database = Database(folder and folder / CATALOG)
        self.outbox: Outbox | None = None  # set by a shared tier
        self._lock = threading.RLock()
        self._depth = 0
        self._damaged: set[str] = set()
        try:
            if not self.database.usable() or self._was_interrupted():
                with self.exclusive():  # taking the lock creates the catalog, and sweeps
                    pass
        except StorageError:
            self.close()
            raise

    @property
    def pages(self) -> Path:
        assert self.folder
        return self.folder / "pages"

    def close(self) -> None:
        self.database.close()

    def usage(self) -> int:
        with self.database.reading() as sql:
            stored = placement.total_bytes(sql)
        return stored + self.database.size()

    def memo(self, key: str, compute: Callable[[], str]) -> str:
        """A value that is slow to compute, kept in the catalog when that can be done."""
        key = hashlib.sha256(os.fsencode(key)).hexdigest()
        with contextlib.suppress(StorageError), self.database.reading() as sql:
            if row := sql.execute("SELECT value FROM memos WHERE key = ?", (key,)).fetchone():
                return str(row[0])
        value = compute()
        with contextlib.suppress(StorageError), self.changing() as sql:
            sql.execute("INSERT OR REPLACE INTO memos VALUES (?, ?)", (key, value))
        return value

    def locate(self, keys: Sequence[bytes]) -> dict[bytes, Location]:
        with self.database.reading() as sql:
            found = placement.locate(sql, keys)
        return {key: place for key, place in found.items() if place.file not in self._damaged}

    def read(self, name: str, wanted: Sequence[tuple[int, bytes]]) -> Rows | None:
        """None if the file is damaged, or was compacted away: look the keys up again."""
        try:
            return files.read_rows(self.pages, name, wanted)
        except (OSError, files.DamageError) as error:
            with contextlib.suppress(StorageError):
                place = self.locate([wanted[0][1]]).get(wanted[0][1])
                if not place or place.file != name:
                    return None
            self.condemn(name, getattr(error, "strerror", None) or str(error))
            return None

    def condemn(self, name: str, cause: str) -> None:
        """Stop using a file. The next write deletes it."""
        if name not in self._damaged:
            self._damaged.add(name)
            path = self.pages / name
            log.warning("cache file %s is damaged (%s); its pages will be recomputed", path, cause)

    def save(self, save: Save) -> bool:
        """False if the pages were left out, because the budget cannot hold them."""
        try:
            return self._save(save)
        except StorageError:
            if not self.database.damaged:
                raise
        return self._save(save)  # into a new catalog

    def _save(self, save: Save) -> bool:
        branch = save.branch
        with self.exclusive():
            size = sum(files.size_bound(rows) for _, rows in save.batches)
            fits = not size or self.make_room(size, spare=[branch.id])
            written = [self._write(batch) for batch in save.batches if fits]
            if written:
                disk.sync_folder(self.pages)
            with self.changing() as sql:
                models.register(sql, branch.tag, save.model)
                catalog.touch_agent(sql, branch.name, branch.last_used, save.reason)
                for (name, size), (keys, rows) in zip(written, save.batches, strict=False):
                    family = part_of(keys[0]) if is_page(keys[0], branch.entries[keys[0]]) else None
                    placement.add_file(sql, name, size, rows.shape[1], keys, family)
                if save.last:
                    dropped = self.write_branch(sql, branch)
                    dropped += catalog.delete_branches(sql, save.replaces)
                    placement.drop_unreferenced(sql, dropped)
                else:
                    catalog.reserve_branch(sql, branch)
            if save.last:
                self._tidy(branch.id)
        if save.last:
            self.announce()
        return fits

    def announce(self) -> None:
        """Tell a shared tier that `write_branch` has been committed."""
        if self.outbox:
            self.outbox.changed.set()

    def write_branch(self, sql: Connection, branch: Branch) -> list[bytes]:
        if self.outbox:
            self.outbox.add(sql, branch)
        return catalog.write_branch(sql, branch)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Be the folder's only writer, after mending whatever an earlier one left."""
        with self._lock, contextlib.ExitStack() as stack:
            self._depth += 1
            try:
                if self._depth == 1:
                    self._take_over(stack)
                yield
            except OSError as error:
                cause = error.strerror or error
                raise StorageError(f"cannot write to {self.folder}: {cause}") from error
            finally:
                self._depth -= 1

    @contextlib.contextmanager
    def changing(self) -> Iterator[Connection]:
        """A transaction, followed by the deletion of the files that it emptied."""
        with self.exclusive():
            with self.database.writing() as sql:
                yield sql
                dead = placement.take_dead_files(sql)
            for name in dead:
                (self.pages / name).unlink(missing_ok=True)

    def make_room(self, size: int, spare: Collection[str] = ()) -> bool:
        """Evict the least recent branches, of any model, until `size` more bytes fit."""
        room = self.budget - size - (_CATALOG_GROWTH if size else 0)
        if room < 0:
            return False
        evicted = False
        while self.usage() > room:
            self.database.shrink()
            if self.usage() <= room:
                break
            with self.changing() as sql:
                if oldest := catalog.oldest_branch(sql, spare):
                    placement.drop_unreferenced(sql, catalog.delete_branches(sql, [oldest]))
                    if not evicted:
                        catalog.forget_evicted(sql)
            evicted = True
            if not self.compact(any_waste=not oldest) and not oldest:
                return False
        return True

    def compact(self, *, any_waste: bool) -> bool:
        """Rewrite files without their dead rows. Returns whether there were any."""
        with self.database.reading() as sql:
            names = placement.sparse_files(sql, any_waste=any_waste)
        for name in names:
            self._rewrite([name])
        return bool(names)

    def sweep(self) -> None:
        """Delete the files of ours that the catalog does not name."""
        with self.database.reading() as sql:
            known = placement.file_names(sql)
        for name in os.listdir(self.pages):
            if files.NAME.match(name) and name not in known:
                (self.pages / name).unlink(missing_ok=True)

    def _was_interrupted(self) -> bool:
        try:
            return bool(self.folder) and (self.pages.parent / "lock").read_bytes() != b"0"
        except OSError:
            return True

    def _take_over(self, stack: contextlib.ExitStack) -> None:
        interrupted = False
        if self.folder:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self.pages.mkdir(0o700, exist_ok=True)
            interrupted = stack.enter_context(disk.write_lock(self.folder / "lock"))
        if not self.database.usable():
            if self.folder and not self.database.damaged and os.listdir(self.pages):
                log.warning("the catalog in %s is missing; starting a new one", self.folder)
            self.database.create()
            interrupted = True
        if interrupted and self.folder:
            self.sweep()
        self._drop_damaged()

    def _drop_damaged(self) -> None:
        if names := set(self._damaged):
            with self.changing() as sql:
                for name in names:
                    placement.drop_file(sql, name)
            self._damaged -= names

    def _write(self, batch: Batch) -> tuple[str, int]:
        name, size = files.write_rows(self.pages, *batch)
        self._damaged.discard(name)
        return name, size

    def _tidy(self, branch_id: str) -> None:
        if self.folder:
            with self.database.reading() as sql:
                merges = placement.mergeable_files(sql, branch_id)
            for names in merges:
                # A merge holds its pages twice for a moment.
                size = sum(os.path.getsize(p) for n in names if (p := self.pages / n).exists())
                if self.usage() + size + _CATALOG_GROWTH <= self.budget:
                    self._rewrite(names)
            self.compact(any_waste=False)
        if not self.make_room(0, spare=[branch_id]):
            self.make_room(0)

    def _rewrite(self, names: Sequence[str]) -> None:
        keys, parts, family = [], [], None
        for name in names:
            with self.database.reading() as sql:
                wanted, family = placement.contents(sql, name)
            if not wanted:
                self.condemn(name, "the catalog miscounts its pages")
            elif (rows := self.read(name, wanted)) is not None:
                keys += [key for _, key in wanted]
                parts.append(rows)
        if parts:
            rows = np.concatenate(parts)
            name, size = self._write((keys, rows))
            disk.sync_folder(self.pages)
            with self.changing() as sql:
                placement.add_file(sql, name, size, rows.shape[1], keys, family)
        self._drop_damaged()
