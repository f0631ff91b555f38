"""Bringing the catalog in line with the files, which are the truth.

This fills a new catalog, and repairs one whose writer was interrupted. Only the files that the
catalog lacks, or knows by another size, are read.
"""

import logging
import os
from pathlib import Path
from sqlite3 import Connection

from kvmem_core.errors import DamageError
from kvmem_core.store import catalog, images, journal, page_file, placement, responses
from kvmem_core.store.disk import TEMPORARY
from kvmem_core.store.schema import SIZED
from kvmem_core.store.text_files import (
    AGENTS,
    BRANCH,
    IMAGE,
    MODELS,
    PIN,
    RESPONSE,
    DiskFiles,
    TextFiles,
)

log = logging.getLogger("kvmem")


class Reindex:
    def __init__(self, sql: Connection, files: TextFiles) -> None:
        self._sql = sql
        self._files = files
        self.damaged: list[str] = []  # the files that were cut back or deleted
        self.complete = True  # False if a file could not be read just now

    def everything(self, pages: Path) -> "Reindex":
        present = self._files.sizes(AGENTS) | self._files.sizes(MODELS)
        known = dict(
            self._sql.execute(
                f"""SELECT '{AGENTS}/' || agent || '/' || id || '{BRANCH}', size FROM branches
                UNION ALL SELECT '{AGENTS}/' || agent || '/' || key || '{RESPONSE}', size
                FROM responses"""
            )
        )
        for path in [*known.keys() - present.keys(), *present]:
            if path.endswith(TEMPORARY):
                self._files.remove(path)
            elif path.endswith((BRANCH, RESPONSE)) and present.get(path) != known.get(path):
                self.text_file(path)
        self._images({path: size for path, size in present.items() if path.endswith(IMAGE)})
        self._sql.execute("DELETE FROM pins")
        pinned = [(path.split("/")[1],) for path in present if path.endswith(f"/{PIN}")]
        self._sql.executemany("INSERT OR IGNORE INTO pins VALUES (?)", pinned)
        if isinstance(self._files, DiskFiles):
            self._page_files(pages)
        if self.complete:  # else their branch may be the file that was not read
            unused = self._sql.execute("SELECT key FROM pages EXCEPT SELECT key FROM refs")
            placement.drop_pages(self._sql, [key for (key,) in unused])
        for table in SIZED:
            self._sql.execute(f"REPLACE INTO usage SELECT '{table}', total(size) FROM {table}")
        return self

    def text_file(self, path: str) -> list[bytes]:
        """Index a branch or a response as it is now. Returns the keys that lost a reference."""
        try:
            data = self._files.read(path)
        except OSError:
            self.complete = False
            return []
        name = Path(path).stem
        try:
            if path.endswith(BRANCH):
                return self._branch(path, data)
            responses.index(self._sql, name, responses.decode(data), len(data))
            return []
        except DamageError as error:
            if data:
                self._report(path, error)
        self._files.remove(path)
        self._sql.execute("DELETE FROM responses WHERE key = ?", (name,))
        return catalog.drop_branch(self._sql, name)

    def _branch(self, path: str, data: bytes) -> list[bytes]:
        found = journal.read(data)
        if found.size < len(data):
            if b"\n" in data[found.size :]:  # else a crash tore its last line, which is no damage
                self._report(path, "a turn fails its checksum")
            self._files.write(path, b"", found.size)
        return catalog.put_branch(self._sql, found.latest, found.size)

    def _images(self, sizes: dict[str, int]) -> None:
        self._sql.execute("DELETE FROM images")
        for path, size in sizes.items():
            images.index(self._sql, Path(path).parent.name, Path(path).stem, size)
        for agent in {Path(path).parent.name for path in sizes} if self.complete else ():
            images.drop_unused(self._sql, self._files, agent)

    def _page_files(self, pages: Path) -> None:
        known = placement.file_sizes(self._sql)
        entries = [entry for entry in os.scandir(pages) if page_file.NAME.match(entry.name)]
        for name in known.keys() - {entry.name for entry in entries}:
            placement.drop_pages(self._sql, placement.contents(self._sql, name))
        entries.sort(key=lambda entry: -entry.stat().st_mtime)  # the latest save of a key wins
        for entry in entries:
            size = entry.stat().st_size
            if entry.name.endswith(TEMPORARY):
                os.unlink(entry)
            elif entry.name not in known:
                self._new_page_file(pages / entry.name)
            elif size != known[entry.name]:
                self._sql.execute("UPDATE files SET size = ? WHERE name = ?", (size, entry.name))

    def _new_page_file(self, path: Path) -> None:
        try:
            header = page_file.read_header(path)
        except OSError:
            self.complete = False
            return
        except DamageError as error:
            self._report(path.name, error)
            path.unlink()
            return
        placed = placement.locate(self._sql, header.keys)
        placement.add_file(self._sql, header, [k for k in header.keys if k not in placed])

    def _report(self, path: str, cause: object) -> None:
        self.damaged.append(path)
        log.warning("cache file %s is damaged (%s)", path, cause)
