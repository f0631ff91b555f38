"""The catalog's map from a page's key to its file. Each function runs in a transaction."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from sqlite3 import Connection
from typing import Any, NamedTuple

from kvmem_core.cache.keys import part_of
from kvmem_core.store.page_file import NAME, Header

MERGE_FAN_IN = 8
MAX_MERGED_BYTES = 128 << 20
MIN_WASTE_BYTES = 1 << 20
ANYONE = ""  # the owner of dead rows that may have been any agent's


class Location(NamedTuple):
    file: str
    file_bytes: int
    row_bytes: int


def _checked(name: str) -> str:
    """Names from the catalog are opened and deleted, so they must be ours."""
    if not NAME.fullmatch(name):
        raise ValueError("a file name has changed")
    return name


def locate(sql: Connection, keys: Sequence[bytes]) -> dict[bytes, Location]:
    query = "SELECT key, name, size, row_bytes FROM pages JOIN files ON files.number = file"
    rows = _select(sql, query, keys)
    return {key: Location(_checked(name), size, int(width)) for key, name, size, width in rows}


def add_file(sql: Connection, header: Header, keys: Sequence[bytes], owner: str = ANYONE) -> None:
    """Point these keys at a file."""
    previous = _files_of(sql, keys)
    sql.execute(
        "INSERT OR IGNORE INTO files VALUES (NULL, ?, ?, ?, ?, 0, ?, NULL)",
        (header.name, header.size, header.row_bytes, len(header.keys), part_of(header.keys[0])),
    )
    (number,) = sql.execute("SELECT number FROM files WHERE name = ?", (header.name,)).fetchone()
    sql.executemany("INSERT OR REPLACE INTO pages VALUES (?, ?)", ((key, number) for key in keys))
    _recount(sql, previous | {number}, owner)


def drop_unreferenced(sql: Connection, keys: Iterable[bytes], owner: str = ANYONE) -> None:
    query = "SELECT 1 FROM refs WHERE key = ?"
    drop_pages(sql, [key for key in keys if not sql.execute(query, (key,)).fetchone()], owner)


def drop_pages(sql: Connection, keys: Sequence[bytes], owner: str = ANYONE) -> None:
    files = _files_of(sql, keys)
    sql.executemany("DELETE FROM pages WHERE key = ?", [(key,) for key in keys])
    _recount(sql, files, owner)


def take_dead_files(sql: Connection) -> list[str]:
    """Forget the files that hold no page, and return their names for deletion."""
    rows = sql.execute(
        "DELETE FROM files WHERE live < rows AND live = 0 "
        "AND NOT EXISTS (SELECT 1 FROM pages WHERE file = number) RETURNING name"
    )
    return [_checked(name) for (name,) in rows]


def file_sizes(sql: Connection) -> dict[str, int]:
    return {_checked(name): size for name, size in sql.execute("SELECT name, size FROM files")}


def latest_files(sql: Connection, branches: int) -> list[str]:
    """Return the files of the latest branches, newest branch first."""
    query = """SELECT name FROM (SELECT * FROM branches ORDER BY last_used DESC LIMIT ?) b
        JOIN refs ON branch = b.number JOIN pages USING (key) JOIN files ON files.number = file
        GROUP BY name ORDER BY max(last_used) DESC"""
    return [_checked(name) for (name,) in sql.execute(query, (branches,))]


def contents(sql: Connection, name: str) -> list[bytes]:
    """Return the keys of a file's live rows."""
    query = "SELECT key FROM pages JOIN files ON files.number = file WHERE name = ?"
    return [bytes(key) for (key,) in sql.execute(query, (name,))]


def sparse_files(sql: Connection, any_waste: bool, owner: str | None = None) -> list[str]:
    """Return the files with dead rows. With `owner`, only those where one may be that agent's."""
    query = "SELECT name FROM files WHERE live < rows"
    query += " AND (:owner IS NULL OR dead_rows_of IN (:owner, :anyone))"
    if not any_waste:
        query += f" AND 2 * live <= rows AND (rows - live) * row_bytes >= {MIN_WASTE_BYTES}"
    return [_checked(name) for (name,) in sql.execute(query, {"owner": owner, "anyone": ANYONE})]


def mergeable_files(sql: Connection, keys: Sequence[bytes]) -> list[dict[str, int]]:
    """Return sets of these pages' files to merge, with the bytes that are live in each.

    Only files of one group and of like size merge, so a page is rarely rewritten.
    """
    query = "SELECT name, part, row_bytes, live FROM files WHERE number = ?"
    classes = defaultdict(list)
    for number in sorted(_files_of(sql, keys)):
        name, part, row_bytes, live = sql.execute(query, (number,)).fetchone()
        if live * row_bytes * MERGE_FAN_IN <= MAX_MERGED_BYTES:
            magnitude = int(math.log(live + 0.5, MERGE_FAN_IN))
            classes[part, row_bytes, magnitude].append((_checked(name), live * row_bytes))
    return [dict(files[:MERGE_FAN_IN]) for files in classes.values() if len(files) >= MERGE_FAN_IN]


def _files_of(sql: Connection, keys: Sequence[bytes]) -> set[int]:
    return {row[0] for row in _select(sql, "SELECT DISTINCT file FROM pages", keys)}


def _select(sql: Connection, query: str, keys: Sequence[bytes]) -> list[Any]:
    rows: list[Any] = []
    for start in range(0, len(keys), 512):  # SQLite limits a statement's parameters
        some = keys[start : start + 512]
        rows += sql.execute(f"{query} WHERE key IN ({','.join('?' * len(some))})", some)
    return rows


def _recount(sql: Connection, files: Iterable[int], owner: str) -> None:
    """Count the live rows again, and note whose the dead ones were."""
    rows = [{"file": number, "owner": owner, "anyone": ANYONE} for number in files]
    sql.executemany(
        "UPDATE files SET live = (SELECT count(*) FROM pages WHERE file = number) "
        "WHERE number = :file",
        rows,
    )
    sql.executemany(
        "UPDATE files SET dead_rows_of = iif(dead_rows_of != :owner, :anyone, :owner) "
        "WHERE number = :file AND live < rows",
        rows,
    )
