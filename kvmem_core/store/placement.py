"""The catalog's map from a key to a file and a row. Each function runs in a transaction."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from sqlite3 import Connection
from typing import NamedTuple

from kvmem_core.store.files import NAME, DamageError, Header
from kvmem_core.store.schema import ANYONE

MERGE_FAN_IN = 8
MAX_MERGED_BYTES = 128 << 20
MIN_WASTE_BYTES = 1 << 20


class Location(NamedTuple):
    file: str
    row: int
    size: int


def _checked(name: str) -> str:
    """Names from the catalog are opened and deleted, so they must be ours."""
    if not NAME.fullmatch(name):
        raise DamageError("a file name has changed")
    return name


def locate(sql: Connection, keys: Sequence[bytes]) -> dict[bytes, Location]:
    found = {}
    for start in range(0, len(keys), 512):
        some = keys[start : start + 512]
        rows = sql.execute(
            "SELECT key, name, row, row_bytes FROM pages JOIN files ON files.number = file "
            f"WHERE key IN ({','.join('?' * len(some))})",
            some,
        )
        found.update(
            {key: Location(_checked(name), int(row), int(n)) for key, name, row, n in rows}
        )
    return found


def add_file(
    sql: Connection,
    name: str,
    size: int,
    row_bytes: int,
    keys: Sequence[bytes],
    family: int | None,
    owner: int = ANYONE,
) -> None:
    """Point keys at a new file. Only files of one `family` are merged; None merges with none."""
    previous = _files_of(sql, keys)
    sql.execute(
        "INSERT OR IGNORE INTO files VALUES (NULL, ?, ?, ?, ?, 0, ?)",
        (name, size, row_bytes, len(keys), family),
    )
    (number,) = sql.execute("SELECT number FROM files WHERE name = ?", (name,)).fetchone()
    rows = ((key, number, row) for row, key in enumerate(keys))
    sql.executemany("INSERT OR REPLACE INTO pages VALUES (?, ?, ?)", rows)
    _recount(sql, previous | {number}, owner)


def drop_unreferenced(sql: Connection, keys: Sequence[bytes], owner: int = ANYONE) -> None:
    files = _files_of(sql, keys)
    sql.executemany(
        "DELETE FROM pages WHERE key = :key AND NOT EXISTS (SELECT 1 FROM refs WHERE key = :key)",
        [{"key": key} for key in keys],
    )
    _recount(sql, files, owner)


def drop_pages(sql: Connection, keys: Sequence[bytes]) -> None:
    files = _files_of(sql, keys)
    sql.executemany("DELETE FROM pages WHERE key = ?", [(key,) for key in keys])
    _recount(sql, files, ANYONE)


def take_dead_files(sql: Connection) -> list[str]:
    """Forget the files that hold no page. The caller deletes them after the commit."""
    dead = (
        "FROM files WHERE live < rows AND live = 0 "
        "AND NOT EXISTS (SELECT 1 FROM pages WHERE file = number)"
    )
    names = [_checked(row[0]) for row in sql.execute(f"SELECT name {dead}")]
    sql.execute(f"DELETE {dead}")
    return names


def agrees(sql: Connection, name: str, header: Header) -> bool:
    """Whether the catalog's record of a file fits the file's own header."""
    query = "SELECT row_bytes, rows, live FROM files WHERE name = ?"
    placed, _ = contents(sql, name)
    expected = (header.row_bytes, len(header.keys), len(placed))
    return sql.execute(query, (name,)).fetchone() == expected and all(
        header.keys[row : row + 1] == [key] for row, key in placed
    )


def sizes(sql: Connection, names: Iterable[str]) -> dict[str, int]:
    query = "SELECT size FROM files WHERE name = ?"
    return {name: sql.execute(query, (name,)).fetchone()[0] for name in names}


def correct_sizes(sql: Connection, sizes: Mapping[str, int]) -> None:
    for name, size in sql.execute("SELECT name, size FROM files").fetchall():
        if size != sizes.get(name, 0):
            sql.execute("UPDATE files SET size = ? WHERE name = ?", (sizes.get(name, 0), name))


def file_names(sql: Connection) -> set[str]:
    return {_checked(row[0]) for row in sql.execute("SELECT name FROM files")}


def total_bytes(sql: Connection) -> int:
    return int(sql.execute("SELECT total(size) FROM files").fetchone()[0])


def contents(sql: Connection, name: str) -> tuple[list[tuple[int, bytes]], int | None]:
    """A file's live rows, as numbers and keys, and its family."""
    rows = sql.execute(
        "SELECT row, key, family FROM pages JOIN files ON files.number = file "
        "WHERE name = ? ORDER BY row",
        (name,),
    ).fetchall()
    return [(int(row), bytes(key)) for row, key, _ in rows], rows[0][2] if rows else None


def sparse_files(sql: Connection, *, any_waste: bool, owner: int | None = None) -> list[str]:
    """Return the files with dead rows. With `owner`, only those where one may be that agent's."""
    query = "SELECT name FROM files WHERE live < rows"
    if not any_waste:
        query += f" AND 2 * live <= rows AND (rows - live) * row_bytes >= {MIN_WASTE_BYTES}"
    if owner is not None:
        noted = "EXISTS (SELECT 1 FROM litter WHERE file = number"
        query += f" AND (NOT {noted}) OR {noted} AND owner IN ({ANYONE}, {owner})))"
    return [_checked(row[0]) for row in sql.execute(query)]


def mergeable_files(sql: Connection, branch_id: str) -> list[list[str]]:
    """Sets of a branch's files to merge. Only like sizes merge, so a page is rarely rewritten."""
    rows = sql.execute(
        """SELECT name, family, row_bytes, live FROM files
        WHERE family IS NOT NULL AND number IN (SELECT file FROM refs JOIN pages USING (key)
            WHERE branch = (SELECT number FROM branches WHERE id = ?)) ORDER BY number""",
        (branch_id,),
    )
    classes = defaultdict(list)
    for name, family, row_bytes, live in rows:
        if live * row_bytes * MERGE_FAN_IN <= MAX_MERGED_BYTES:
            classes[family, row_bytes, int(math.log(live + 0.5, MERGE_FAN_IN))].append(name)
    return [
        [_checked(name) for name in names[:MERGE_FAN_IN]]
        for names in classes.values()
        if len(names) >= MERGE_FAN_IN
    ]


def _files_of(sql: Connection, keys: Iterable[bytes]) -> set[int]:
    query = "SELECT file FROM pages WHERE key = ?"
    return {row[0] for key in keys for row in sql.execute(query, (key,))}


def _recount(sql: Connection, files: Iterable[int], owner: int) -> None:
    """Count the live rows again, and note whose the dead ones were."""
    rows = [{"file": number, "owner": owner} for number in files]
    sql.executemany(
        "UPDATE files SET live = (SELECT count(*) FROM pages WHERE file = number) "
        "WHERE number = :file",
        rows,
    )
    sql.executemany(
        "INSERT OR IGNORE INTO litter SELECT number, :owner FROM files "
        "WHERE number = :file AND 0 < live AND live < rows",
        rows,
    )
