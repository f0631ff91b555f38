"""Finding an agent's branches by their messages, and choosing which branch to evict.

Each function runs in a transaction, and costs the same however many branches the agent has.
"""

import bisect
import time
from collections.abc import Collection, Sequence
from sqlite3 import Connection
from typing import NamedTuple

from kvmem_core.cache.branch import MATCHING, RECENT, Branch, Name
from kvmem_core.store.schema import ANYONE

# Branches that were never resumed go first. But once they are this few, a branch that has been
# idle this much longer goes instead, or a full disk would never admit a new conversation.
_NEWCOMERS_SHARE = 1 / 8
_IDLE_SECONDS = 600

_UNPINNED = (
    "NOT EXISTS (SELECT 1 FROM agents a WHERE pinned "
    "AND a.namespace = b.namespace AND a.agent = b.agent)"
)


class Version(NamedTuple):
    id: str
    tag: str
    last_used: float


def add(sql: Connection, number: int, branch: Branch) -> None:
    """Index a branch as it is now. Only what has changed is written."""
    old = dict(sql.execute("SELECT depth, digest FROM digests WHERE branch = ?", (number,)))
    new = [(number, *pair) for pair in enumerate(branch.digests) if old.get(pair[0]) != pair[1]]
    sql.executemany("INSERT OR REPLACE INTO digests VALUES (?, ?, ?)", new)
    sql.execute(
        "DELETE FROM digests WHERE branch = ? AND depth >= ?", (number, len(branch.digests))
    )
    if branch.resumed:
        sql.execute("DELETE FROM unresumed WHERE branch = ?", (number,))
    else:
        sql.execute("INSERT OR IGNORE INTO unresumed VALUES (?)", (number,))


def recent(sql: Connection, name: Name, count: int = RECENT) -> list[Version]:
    """Return the agent's latest branches, under any model, newest first. -1 returns all."""
    rows = sql.execute(
        "SELECT id, tag, last_used FROM branches WHERE namespace = ? AND agent = ? "
        "ORDER BY last_used DESC LIMIT ?",
        (*name, count),
    )
    return [Version(id, tag, float(used)) for id, tag, used in rows]


def matching(sql: Connection, name: Name, digests: Sequence[int]) -> list[Version]:
    """Return a few of the branches that share the most leading messages with a prompt."""

    def sharing(digest: int) -> list[Version]:
        rows = sql.execute(
            "SELECT id, tag, last_used FROM digests CROSS JOIN branches ON number = branch "
            "WHERE digest = ? AND namespace = ? AND agent = ? ORDER BY branch DESC LIMIT ?",
            (digest, *name, MATCHING),
        )
        return [Version(id, tag, float(used)) for id, tag, used in rows]

    depth = bisect.bisect_left(digests, True, key=lambda digest: not sharing(digest))
    return sharing(digests[depth - 1]) if depth else []


def next_victim(sql: Connection, spare: Collection[str]) -> Version | None:
    """Return the branch to evict next. Pinned agents have none."""

    def first(source: str, order: str) -> Version | None:
        query = f"SELECT id, tag, last_used FROM {source} WHERE {_UNPINNED} ORDER BY {order}"
        return next((Version(*row) for row in sql.execute(query) if row[0] not in spare), None)

    oldest = first("branches b", "last_used")
    newcomer = first("unresumed CROSS JOIN branches b ON number = branch", "branch")
    if not oldest or not newcomer or not oldest.last_used:  # recovered pages have no time
        return oldest
    if oldest.last_used < newcomer.last_used - _IDLE_SECONDS:
        counts = "SELECT (SELECT count(*) FROM unresumed), (SELECT count(*) FROM branches)"
        newcomers, branches = sql.execute(counts).fetchone()
        if newcomers <= _NEWCOMERS_SHARE * branches:
            return oldest
    return newcomer


def note_eviction(sql: Connection, id: str, remembered: int) -> int:
    """Remember a branch that is about to go, to explain its next miss. Returns its owner."""
    row = sql.execute(
        "SELECT digest, namespace, agent FROM branches JOIN digests ON branch = number "
        "WHERE id = ? ORDER BY depth DESC LIMIT 1",
        (id,),
    ).fetchone()
    if not row:
        return ANYONE
    owner = Name(*row[1:]).digest
    sql.execute("INSERT OR REPLACE INTO evicted VALUES (?, ?, ?)", (row[0], owner, time.time()))
    if sql.execute("SELECT count(*) FROM evicted").fetchone()[0] > remembered:
        oldest = "SELECT digest FROM evicted ORDER BY time LIMIT ?"
        sql.execute(f"DELETE FROM evicted WHERE digest IN ({oldest})", (remembered // 4,))
    return owner


def was_evicted(sql: Connection, digests: Sequence[int]) -> bool:
    """Whether a branch that ended at one of these messages was evicted."""
    some = digests[-64:]
    query = f"SELECT 1 FROM evicted WHERE digest IN ({','.join('?' * len(some))})"
    return bool(sql.execute(query, some).fetchone())
