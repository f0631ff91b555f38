"""Saving branches into a cache folder, within its budget."""

import contextlib
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from sqlite3 import Connection

import numpy as np
import xxhash

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import is_page, part_of
from kvmem_core.errors import StorageError
from kvmem_core.store import catalog, disk, files, index, models, placement, recovery
from kvmem_core.store.database import NewerFormatError
from kvmem_core.store.folder import Batch, Folder
from kvmem_core.store.outbox import Outbox

MEMORY_CATALOG_BYTES = 64 << 20
_CATALOG_GROWTH = 64 << 10  # room left for the commit that follows a write


@dataclass(frozen=True)
class Save:
    """One piece of a branch's save. The stored branch changes with the last."""

    branch: Branch
    model: models.ModelRecord
    batches: Sequence[Batch] = ()
    last: bool = True
    reason: str = ""
    replaces: Collection[str] = ()
    erasure: str | None = None  # the agent's, when its turn began. A later one voids the save.


class Store(Folder):
    """If the folder cannot be used just now it raises StorageError, unless it may wait."""

    def __init__(self, folder: Path | None, budget: int, *, may_wait: bool = False) -> None:
        super().__init__(folder)
        self.budget = budget if folder else MEMORY_CATALOG_BYTES
        self.outbox: Outbox | None = None  # set by a shared tier
        self._sizes_checked = not folder
        self.trouble: StorageError | None = None  # what it met at the start
        try:
            self.open()
        except StorageError as error:
            self.trouble = error
            if isinstance(error, NewerFormatError) or not may_wait:
                self.database.close()
                raise

    def usage(self) -> int:
        with self.database.scanning() as sql:
            stored = placement.total_bytes(sql)
        for path in self.set_aside():
            with contextlib.suppress(FileNotFoundError):
                stored += path.stat().st_size
        return stored + self.database.size()

    def set_aside(self) -> list[Path]:
        return recovery.set_aside(self.folder) if self.folder else []

    def memo(self, key: str, compute: Callable[[], str]) -> str:
        """Return a value that is slow to compute, from the catalog when it is there and whole."""
        key = xxhash.xxh3_128_hexdigest(os.fsencode(key))
        with contextlib.suppress(StorageError), self.database.reading() as sql:
            if row := sql.execute("SELECT value FROM memos WHERE key = ?", (key,)).fetchone():
                value = str(row[0]).partition(" ")[2]
                if row[0] == _with_checksum(value):
                    return value
        value = compute()
        with contextlib.suppress(StorageError), self.changing() as sql:
            sql.execute("INSERT OR REPLACE INTO memos VALUES (?, ?)", (key, _with_checksum(value)))
        return value

    def save(self, save: Save) -> bool:
        """Write one piece. False if its pages were left out, since the budget cannot hold them."""
        try:
            return self._save(save)
        except StorageError:
            if not self.database.suspicion:
                raise
        return self._save(save)  # after a check of the catalog

    def announce(self) -> None:
        """Tell a shared tier that `write_branch` has been committed."""
        if self.outbox:
            self.outbox.changed.set()

    def write_branch(self, sql: Connection, branch: Branch) -> list[bytes]:
        if self.outbox:
            self.outbox.add(sql, branch)
        return catalog.write_branch(sql, branch)

    def make_room(self, size: int, spare: Branch | None = None) -> bool:
        """Evict, from any model, until `size` more bytes fit. `spare` keeps all its pages."""
        room = self.budget - size - (_CATALOG_GROWTH if size else 0)
        if room < 0:
            return False
        first = True
        while self.usage() > room:
            self.database.checkpoint()
            self._check_sizes()
            if self.usage() <= room:
                break
            if damaged := self.set_aside():
                damaged[0].unlink()
                continue
            with self.changing() as sql:
                if first and spare:  # it may share pages with a victim
                    catalog.reserve_branch(sql, spare)
                evicted = self._evict(sql, [spare.id] if spare else [])
                if first:
                    catalog.forget_evicted(sql)
                    catalog.forget_erasures(sql)
            first = False
            if not self.compact(any_waste=not evicted) and not evicted:
                return False
        return True

    def compact(self, *, any_waste: bool, owner: int | None = None) -> bool:
        """Rewrite files without their dead rows. Returns whether any was rewritten."""
        with self.database.scanning() as sql:
            names = placement.sparse_files(sql, any_waste=any_waste, owner=owner)
        for name in names:
            self._rewrite([name])
        if not names:
            return False
        with self.database.scanning() as sql:
            if left := set(names).intersection(placement.sparse_files(sql, any_waste=any_waste)):
                self.database.suspicion = f"it miscounts the pages of {min(left)}"
        return len(left) < len(names)

    def _rewrite(self, names: Sequence[str]) -> None:
        """Move the live rows of these files to one new file."""
        keys, parts, family = [], [], None
        for name in names:
            with self.database.reading() as sql:
                wanted, family = placement.contents(sql, name)
            if wanted and (rows := self.read(name, wanted)) is not None:
                keys += [key for _, key in wanted]
                parts.append(rows)
        if parts:
            self.add_file((keys, np.concatenate(parts)), family)
        self.drop_damaged()

    def _save(self, save: Save) -> bool:
        branch, owner = save.branch, save.branch.name.digest
        with self.exclusive():
            with self.database.reading() as sql:
                if catalog.erased_since(sql, branch.name, save.erasure):
                    return True
            size = sum(files.size_bound(rows) for _, rows in save.batches)
            fits = not size or self.make_room(size, spare=branch)
            written = [self.write_file(batch) for batch in save.batches if fits]
            if written:
                disk.sync_folder(self.pages)
            with self.changing() as sql:
                models.register(sql, branch.tag, save.model)
                catalog.touch_agent(sql, branch.name, branch.last_used, save.reason)
                for (name, size), (keys, rows) in zip(written, save.batches, strict=False):
                    family = part_of(keys[0]) if is_page(keys[0], branch.entries[keys[0]]) else None
                    placement.add_file(sql, name, size, rows.shape[1], keys, family, owner)
                if save.last:
                    dropped = self.write_branch(sql, branch)
                    dropped += catalog.delete_branches(sql, save.replaces)
                    placement.drop_unreferenced(sql, dropped, owner)
                else:
                    catalog.reserve_branch(sql, branch)
            if save.last:
                self.announce()
                self._tidy(branch)
        return fits

    def _evict(self, sql: Connection, spare: Collection[str]) -> bool:
        """Delete one branch or one record. False if there is none that may go."""
        victim = index.next_victim(sql, spare)
        record = sql.execute("SELECT rowid, time FROM records ORDER BY rowid LIMIT 1").fetchone()
        if record and (not victim or record[1] < victim.last_used):
            sql.execute("DELETE FROM records WHERE rowid = ?", record[:1])
        elif victim:
            owner = index.note_eviction(sql, victim.id, max(256, min(self.budget >> 14, 16384)))
            placement.drop_unreferenced(sql, catalog.delete_branches(sql, [victim.id]), owner)
        return bool(record or victim)

    def _check_sizes(self) -> None:
        """Compare the catalog's sizes with the files', once: a wrong one could evict everything."""
        if not self._sizes_checked:
            with self.changing() as sql:
                sizes = {entry.name: entry.stat().st_size for entry in os.scandir(self.pages)}
                placement.correct_sizes(sql, sizes)
            self.database.checkpoint()
            self._sizes_checked = True

    def _tidy(self, branch: Branch) -> None:
        with contextlib.suppress(StorageError, OSError):  # the turn is saved, and this can wait
            with self.database.reading() as sql:
                merges = placement.mergeable_files(sql, branch.id)
            for names in merges:
                # A merge holds its pages twice for a moment.
                size = sum(os.path.getsize(p) for n in names if (p := self.pages / n).exists())
                if self.usage() + size + _CATALOG_GROWTH <= self.budget:
                    self._rewrite(names)
            self.compact(any_waste=False)
        if not self.make_room(0, spare=branch):
            self.make_room(0)


def _with_checksum(value: str) -> str:
    return f"{xxhash.xxh3_64_hexdigest(value.encode())} {value}"
