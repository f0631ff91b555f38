"""`store.pages`: writing pages, reading them back, and compacting their files.

A reader takes no lock, and verifies what it reads. If that fails it takes the lock, so that
nothing moves, and reads again. Only what fails then is dropped.
"""

import collections
import contextlib
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from sqlite3 import Connection

import numpy as np

from kvmem_core.cache.storage import Rows
from kvmem_core.errors import DamageError, StorageError
from kvmem_core.store import disk, page_file, placement
from kvmem_core.store.folder import Folder

log = logging.getLogger("kvmem")

Batch = tuple[Sequence[bytes], Rows]  # the keys and rows of one file


class StoredPages:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def sizes(self, keys: Sequence[bytes]) -> dict[bytes, int]:
        """Return the size of each of these pages that is stored."""
        places = self._folder.query(placement.locate, keys)
        return {key: place.row_bytes for key, place in places.items()}

    def latest_files(self, branches: int) -> list[Path]:
        names = self._folder.query(placement.latest_files, branches)
        return [self._folder.pages / name for name in names]

    def read(self, rows: Mapping[bytes, Rows]) -> tuple[set[bytes], bool]:
        """Fill each key's row. Returns the keys that could not be, and whether damage was found.

        Raises StorageError for trouble that may pass, such as a lack of descriptors.
        """
        missing, suspects = self._read_once(rows)
        damaged = []
        if suspects:
            with contextlib.suppress(StorageError), self._folder.exclusive():
                damaged = [name for name in suspects if not self.salvage(name)]
                missing, _ = self._read_once({key: rows[key] for key in missing})
        return missing, bool(damaged)

    def are_whole(self, keys: Sequence[bytes]) -> bool:
        """Whether all these pages are stored, in files of the right length. Others are mended."""
        places = self._folder.query(placement.locate, keys)
        sizes = {place.file: place.file_bytes for place in places.values()}
        suspects = [name for name in sizes if disk.size(self._folder.pages / name) != sizes[name]]
        for name in suspects:
            self.salvage(name)
        return len(places) == len(keys) and not suspects

    def write(self, sql: Connection, batches: Sequence[Batch], owner: str) -> None:
        """Write a file for each batch, and point their keys at it."""
        for keys, rows in batches:
            placement.add_file(sql, page_file.write(self._folder.pages, keys, rows), keys, owner)
        if batches:
            disk.sync_folder(self._folder.pages)

    def salvage(self, name: str) -> bool:
        """Read a whole file, and keep only its good rows if any is bad. False if one was."""
        with self._folder.exclusive():
            good, whole = self._read_live_rows(name)
            if not whole:
                log.warning("cache file %s is damaged", self._folder.pages / name)
                self._folder.change(self._replace, [name], good)
        return whole

    def compact(self, *, any_waste: bool, owner: str | None = None) -> bool:
        """Rewrite files without their dead rows. Returns whether any was rewritten."""
        names = self._folder.query(placement.sparse_files, any_waste, owner)
        for name in names:
            self.merge([name])
        if names and set(names) & set(self._folder.query(placement.sparse_files, any_waste)):
            raise self._folder.database.distrust("it miscounts a file's pages")
        return bool(names)

    def merge(self, names: Collection[str]) -> None:
        """Move the live rows of these files to one new file."""
        good = {key: row for name in names for key, row in self._read_live_rows(name)[0].items()}
        self._folder.change(self._replace, names, good)

    def _replace(self, sql: Connection, names: Collection[str], good: dict[bytes, Rows]) -> None:
        for name in names:
            placement.drop_pages(sql, placement.contents(sql, name))
        if good:
            self.write(sql, [(list(good), np.stack(list(good.values())))], placement.ANYONE)

    def _read_live_rows(self, name: str) -> tuple[dict[bytes, Rows], bool]:
        """Return those that are intact, and whether nothing at all is wrong."""
        live = set(self._folder.query(placement.contents, name))
        path = self._folder.pages / name
        try:
            header = page_file.read_header(path)
        except (FileNotFoundError, DamageError):
            return {}, not live
        if not live.issubset(header.keys):
            raise self._folder.database.distrust(f"it expects other pages in {name}")
        rows = {key: np.empty(header.row_bytes, np.uint8) for key in header.keys if key in live}
        bad = page_file.read_into(path, rows)
        whole = not bad and disk.size(path) == header.size
        return {key: row for key, row in rows.items() if key not in bad}, whole

    def _read_once(self, rows: Mapping[bytes, Rows]) -> tuple[set[bytes], list[str]]:
        """Return the keys that were not read, and the files that failed."""
        by_file: dict[str, dict[bytes, Rows]] = collections.defaultdict(dict)
        for key, place in self._folder.query(placement.locate, list(rows)).items():
            by_file[place.file][key] = rows[key]
        missing = set(rows)
        suspects = []
        for name, wanted in by_file.items():
            bad = set(wanted)
            with self._folder.storage_errors(), contextlib.suppress(FileNotFoundError, DamageError):
                bad = page_file.read_into(self._folder.pages / name, wanted)
            missing -= wanted.keys() - bad
            if bad:
                suspects.append(name)
        return missing, suspects
