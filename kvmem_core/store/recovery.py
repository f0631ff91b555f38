"""Proving that a catalog is damaged, and rebuilding it from whatever can still be read."""

import contextlib
import logging
import os
import sqlite3
import time
from pathlib import Path
from sqlite3 import Connection
from typing import Any

import numpy as np

from kvmem_core.cache.branch import Branch, Name
from kvmem_core.cache.keys import STATE, part_of
from kvmem_core.store import catalog, disk, files, index, models, placement, schema, sqlite_file
from kvmem_core.store.database import CATALOG_ERRORS, Database, is_passing

log = logging.getLogger("kvmem")

# The branch of no agent that keeps pages whose own branch was lost. It is the first evicted.
ORPHANS = "recovered"
_SET_ASIDE = "catalog.damaged-*.sqlite"


def set_aside(folder: Path) -> list[Path]:
    """Return the damaged catalogs that were kept, oldest first."""
    return sorted(folder.glob(_SET_ASIDE))


def find_damage(path: Path, pages: Path) -> str | None:
    """Check a whole catalog, and say what is wrong with it. Raises if it cannot tell just now."""
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", 10, uri=True)) as sql:
        try:
            _check(sql, pages)
        except CATALOG_ERRORS as error:
            if is_passing(error):
                raise
            return str(error) or repr(error)
    return None


def rebuild(path: Path, pages: Path, cause: str) -> None:
    """Replace a damaged or missing catalog with what it and the page files still tell.

    The caller holds the write lock, and has closed its connections.
    """
    leftovers = [Path(f"{path}-wal"), Path(f"{path}-shm")]
    image = sqlite_file.replay(
        *(p.read_bytes() if p.exists() else b"" for p in (path, leftovers[0]))
    )
    draft = path.with_suffix(".new")
    for stale in path.parent.glob(f"{draft.name}*"):
        stale.unlink()
    os.close(disk.open_private(draft))  # SQLite's own files copy its permissions
    with contextlib.closing(Database(draft)) as new:
        new.create()
        with new.writing() as sql:
            branches = _restore_rows(sql, image)
            count = _restore_files(sql, pages)
        new.checkpoint()
    kept = ""
    if image:
        aside = path.with_name(_SET_ASIDE.replace("*", str(time.time_ns())))
        disk.write_whole(aside, [image])
        kept = f" The old one is kept as {aside.name}."
    for leftover in leftovers:
        leftover.unlink(missing_ok=True)
    os.replace(draft, path)
    disk.sync_folder(path.parent)
    if image or count:
        what = f"{branches} conversations and {count} page files"
        log.warning("the catalog %s was rebuilt (%s), with %s.%s", path, cause, what, kept)


def _check(sql: Connection, pages: Path) -> None:
    def require(condition: object, cause: str) -> None:
        if not condition:
            raise files.DamageError(cause)

    verdict = sql.execute("PRAGMA integrity_check(1)").fetchone()[0]
    require(verdict == "ok", verdict)
    require(_definitions(sql) <= _own_definitions(), "its tables have changed")
    for table in schema.COLUMNS.keys() & {name for name, _ in _definitions(sql)}:
        for row in sql.execute(f"SELECT * FROM {table}"):
            require(_table_of(row) == table, f"a row of {table} has changed")
    for (tag,) in sql.execute("SELECT tag FROM models"):
        models.read(sql, tag)
    for name in placement.file_names(sql):
        if header := _header(pages, name):
            require(placement.agrees(sql, name, header), f"it misplaces the pages of {name}")


def _definitions(sql: Connection) -> set[tuple[str, str]]:
    query = "SELECT name, sql FROM sqlite_master WHERE sql NOT NULL AND name NOT LIKE 'sqlite%'"
    return set(sql.execute(query))


def _own_definitions() -> set[tuple[str, str]]:
    with contextlib.closing(Database(None)) as empty:
        empty.create()
        with empty.reading() as sql:
            return _definitions(sql)


def _header(pages: Path, name: str) -> files.Header | None:
    try:
        return files.describe(pages, name)
    except (FileNotFoundError, files.DamageError):
        return None


def _table_of(row: tuple[Any, ...]) -> str | None:
    for table, types in schema.COLUMNS.items():
        if len(row) == len(types) and all(
            # SQLite stores a whole real as an integer.
            type(value) is kind or (kind is float and type(value) is int)
            for value, kind in zip(row, types, strict=True)
        ):
            return table
    return None


def _restore_rows(sql: Connection, image: bytearray) -> int:
    """Copy the rows that are whole, and return the number of branches among them."""
    for row in sqlite_file.rows(image):
        if table := _table_of(row):
            with contextlib.suppress(OverflowError):
                sql.execute(
                    f"INSERT OR IGNORE INTO {table} VALUES ({','.join('?' * len(row))})", row
                )
    for (tag,) in sql.execute("SELECT tag FROM models").fetchall():
        try:
            models.read(sql, tag)
        except ValueError:
            sql.execute("DELETE FROM models WHERE tag = ?", (tag,))
    count = 0
    catalog.delete_branches(sql, [ORPHANS])
    for number, id in sql.execute("SELECT number, id FROM branches").fetchall():
        try:
            branch = catalog.read_branch(sql, id)
        except files.DamageError:
            catalog.delete_branches(sql, [id])
            continue
        count += 1
        index.add(sql, number, branch)
        if not catalog.read_agent(sql, branch.name):
            catalog.touch_agent(sql, branch.name, branch.last_used, "Recovered.", branch.salt)
    for table in ("pieces", "refs", "unresumed"):
        sql.execute(f"DELETE FROM {table} WHERE branch NOT IN (SELECT number FROM branches)")
    return count


def _restore_files(sql: Connection, pages: Path) -> int:
    """Place the pages as their files' own headers say, and return the number of files."""
    names = [name for name in os.listdir(pages) if files.NAME.fullmatch(name)]
    names.sort(key=lambda name: os.path.getmtime(pages / name))  # the latest save of a key wins
    headers = {name: header for name in names if (header := _header(pages, name))}
    for name, header in headers.items():
        part = part_of(header.keys[0])
        family = part if len(header.keys) > 1 and part != STATE else None
        placement.add_file(sql, name, header.size, header.row_bytes, header.keys, family)
    query = "SELECT key, 0 FROM pages WHERE key NOT IN (SELECT key FROM refs)"
    if orphans := dict(sql.execute(query)):
        nobody, tokens = Name("", ""), np.zeros(0, np.int32)
        branch = Branch(nobody, "", "", tokens, 0, (), orphans, [], {}, 0.0, ORPHANS, False)
        catalog.write_branch(sql, branch)
    return len(headers)
