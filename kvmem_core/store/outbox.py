"""The branches whose last turn a shared tier still lacks.

A note is committed with its turn, so it outlives an outage and the process. Notes lie among the
catalog's memos, where a kvmem with no shared tier never looks.
"""

import hashlib
import threading
from collections.abc import Iterable
from sqlite3 import Connection
from typing import NamedTuple

from kvmem_core.cache.branch import Branch, Name


class Note(NamedTuple):
    branch: str
    turn: str  # tells it from the note of a later turn
    name: Name | None  # None once the branch is gone


class Outbox:
    def __init__(self, url: str) -> None:
        self._prefix = f"upload/{hashlib.sha256(url.encode()).hexdigest()[:16]}/"
        self.changed = threading.Event()

    def add(self, sql: Connection, branch: Branch) -> None:
        row = (self._prefix + branch.id, repr(branch.last_used))
        sql.execute("INSERT OR REPLACE INTO memos VALUES (?, ?)", row)

    def notes(self, sql: Connection) -> list[Note]:
        """Oldest first."""
        rows = sql.execute(
            "SELECT substr(key, :start), value, namespace, agent FROM memos LEFT JOIN branches "
            "ON id = substr(key, :start) WHERE key > :prefix AND key < :prefix || '~' "
            "ORDER BY last_used",
            {"start": len(self._prefix) + 1, "prefix": self._prefix},
        )
        return [Note(id, turn, Name(*name) if name[0] else None) for id, turn, *name in rows]

    def remove(self, sql: Connection, notes: Iterable[Note]) -> None:
        rows = [(self._prefix + note.branch, note.turn) for note in notes]
        sql.executemany("DELETE FROM memos WHERE key = ? AND value = ?", rows)
