"""Small documents that belong to an agent, such as the server's stored responses."""

import json
import time
from typing import Any

import xxhash

from kvmem_core.cache.branch import Name
from kvmem_core.config import format_size
from kvmem_core.errors import StorageError
from kvmem_core.store.store import Store

_WHERE = "WHERE namespace = ? AND key = ?"


def put(store: Store, owner: Name, key: str, value: dict[str, Any]) -> None:
    """Store a document, evicting as a save would. Raises StorageError if it cannot be kept."""
    data = json.dumps(value).encode()
    row = (*owner, key, time.time(), xxhash.xxh3_64_hexdigest(data), data)
    with store.exclusive():
        if not store.make_room(2 * len(data)):  # it passes through the write-ahead log
            raise StorageError(f"disk_budget cannot hold a record of {format_size(len(data))}")
        with store.changing() as sql:
            sql.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?)", row)
        store.make_room(0)


def get(store: Store, namespace: str, key: str) -> dict[str, Any] | None:
    """Return a document, or None if it is unknown, evicted or damaged."""
    with store.database.scanning() as sql:
        row = sql.execute(
            f"SELECT checksum, value FROM records {_WHERE}", (namespace, key)
        ).fetchone()
        return json.loads(row[1]) if row and xxhash.xxh3_64_hexdigest(row[1]) == row[0] else None


def delete(store: Store, namespace: str, key: str) -> bool:
    """Erase a document. Returns whether there was one."""
    with store.exclusive():
        with store.changing() as sql:
            existed = sql.execute(f"DELETE FROM records {_WHERE}", (namespace, key)).rowcount > 0
        store.scrub()
    return existed
