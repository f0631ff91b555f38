"""The catalog's index of branches and agents. Each function runs in a transaction.

A turn costs the same however many branches its agent has. `agent` is the digest of a name.
"""

import bisect
import contextlib
import time
from collections.abc import Iterable, Sequence
from sqlite3 import Connection
from typing import Any, NamedTuple

from kvmem_core.cache.branch import MATCHING
from kvmem_core.cache.naming import text_hash
from kvmem_core.errors import DamageError
from kvmem_core.store import images, placement
from kvmem_core.store.journal import StoredBranch
from kvmem_core.store.text_files import seal, unseal

_TOMBSTONE_NANOSECONDS = 86400 * 10**9


class Version(NamedTuple):
    agent: str
    id: str
    tag: str
    last_used: float
    agent_salt: str


def _versions(sql: Connection, source: str, *values: object) -> list[Version]:
    rows = sql.execute(f"SELECT agent, id, tag, last_used, agent_salt FROM {source}", values)
    return [Version(agent, id, tag, float(used), salt + "") for agent, id, tag, used, salt in rows]


def version(sql: Connection, id: str) -> Version | None:
    return next(iter(_versions(sql, "branches WHERE id = ?", id)), None)


def recent(sql: Connection, agent: str, count: int = -1) -> list[Version]:
    """Return the agent's latest branches, under any model, newest first. -1 returns all."""
    return _versions(sql, "branches WHERE agent = ? ORDER BY last_used DESC LIMIT ?", agent, count)


def matching(sql: Connection, agent: str, digests: Sequence[int]) -> list[Version]:
    """Return a few of the branches that share the most leading messages with a prompt."""

    def sharing(digest: int) -> list[Version]:
        source = "digests CROSS JOIN branches ON number = branch WHERE digest = ? AND agent = ?"
        return _versions(sql, f"{source} ORDER BY branch DESC LIMIT ?", digest, agent, MATCHING)

    depth = bisect.bisect_left(digests, True, key=lambda digest: not sharing(digest))
    return sharing(digests[depth - 1]) if depth else []


def summaries(sql: Connection, namespace: str | None, agent: str | None) -> list[Any]:
    """Return each agent's latest branch and totals, newest first. None matches everything."""
    filters = {"namespace": namespace and _namespace_digest(namespace), "agent": agent}
    where = " AND ".join(f"{column} = :{column}" for column, value in filters.items() if value)
    # SQLite takes the plain columns from the row that has the maximum.
    latest = "SELECT agent, id, tag, reason, max(last_used) AS used, count(*) AS count"
    own = "branches b WHERE b.agent = a.agent"
    return sql.execute(
        f"""SELECT agent, id, tag, reason, used, (SELECT max(length) FROM {own}), count,
            (SELECT total(row_bytes) FROM pages JOIN files ON files.number = file WHERE key IN
                (SELECT key FROM refs JOIN branches b ON branch = number WHERE b.agent = a.agent))
                + (SELECT total(size) FROM images WHERE images.agent = a.agent),
            agent IN pins
        FROM ({latest} FROM branches WHERE {where or 1} GROUP BY agent) a
        WHERE used > 0 ORDER BY used DESC""",
        filters,
    ).fetchall()


def put_branch(sql: Connection, stored: StoredBranch, size: int) -> list[bytes]:
    """Index a branch whose file has this size. Returns the keys that lost a reference."""
    branch = stored.branch
    owner = (branch.name.digest, _namespace_digest(branch.name.namespace))
    state = (len(branch.tokens), branch.last_used, branch.resumed, stored.reason, stored.upload)
    sql.execute(
        """INSERT INTO branches VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (id) DO UPDATE SET agent_salt = excluded.agent_salt, length = excluded.length,
            last_used = excluded.last_used, resumed = excluded.resumed, reason = excluded.reason,
            upload = coalesce(excluded.upload, upload), size = excluded.size""",
        (branch.id, *owner, branch.tag, stored.agent_salt, *state, size),
    )
    images.set_refs(sql, branch.name.digest, branch.id, branch.messages)
    number = _number(sql, branch.id)
    old = dict(sql.execute("SELECT depth, digest FROM digests WHERE branch = ?", (number,)))
    new = [(number, *pair) for pair in enumerate(branch.digests) if old.get(pair[0]) != pair[1]]
    sql.executemany("INSERT OR REPLACE INTO digests VALUES (?, ?, ?)", new)
    depth = len(branch.digests)
    sql.execute("DELETE FROM digests WHERE branch = ? AND depth >= ?", (number, depth))
    held = {key for (key,) in sql.execute("SELECT key FROM refs WHERE branch = ?", (number,))}
    add_refs(sql, branch.id, branch.entries.keys() - held)
    dropped = list(held - branch.entries.keys())
    sql.executemany("DELETE FROM refs WHERE branch = ? AND key = ?", [(number, k) for k in dropped])
    return dropped


def add_refs(sql: Connection, id: str, keys: Iterable[bytes]) -> None:
    number = _number(sql, id)
    sql.executemany("INSERT OR IGNORE INTO refs VALUES (?, ?)", ((number, key) for key in keys))


def drop_branch(sql: Connection, id: str) -> list[bytes]:
    """Forget a branch. Returns the keys that lost a reference."""
    number = _number(sql, id)
    sql.execute("DELETE FROM branches WHERE number = ?", (number,))
    sql.execute("DELETE FROM digests WHERE branch = ?", (number,))
    rows = sql.execute("DELETE FROM refs WHERE branch = ? RETURNING key", (number,))
    return [key for (key,) in rows]


def drop_agent(sql: Connection, agent: str) -> None:
    for branch in recent(sql, agent):
        placement.drop_unreferenced(sql, drop_branch(sql, branch.id), agent)
    for table in ("responses", "images", "pins", "evicted"):
        sql.execute(f"DELETE FROM {table} WHERE agent = ?", (agent,))


def has_agent(sql: Connection, agent: str, tables: Sequence[str]) -> bool:
    """Whether the agent has a row in any of these tables."""
    queries = (f"SELECT 1 FROM {table} WHERE agent = ? LIMIT 1" for table in tables)
    return any(sql.execute(query, (agent,)).fetchone() for query in queries)


def set_pinned(sql: Connection, agent: str, pinned: bool) -> None:
    change = "REPLACE INTO pins VALUES (?)" if pinned else "DELETE FROM pins WHERE agent = ?"
    sql.execute(change, (agent,))


def last_used_tag(sql: Connection, tags: Sequence[str]) -> str:
    query = "SELECT coalesce(max(last_used), 0) FROM branches WHERE tag = ?"
    return max(tags, key=lambda tag: sql.execute(query, (tag,)).fetchone()[0])


def pending_uploads(sql: Connection, target: str | None) -> list[Version]:
    return _versions(sql, "branches WHERE upload = ? ORDER BY +last_used", target)


def finish_upload(sql: Connection, upload: Version) -> None:
    """A turn that was saved meanwhile still has to go."""
    query = "UPDATE branches SET upload = NULL WHERE id = ? AND last_used = ?"
    sql.execute(query, (upload.id, upload.last_used))


def read_memo(sql: Connection, key: str) -> str | None:
    query = "SELECT coalesce(CAST(max(value) AS BLOB), x'') FROM memos WHERE key = ?"
    with contextlib.suppress(DamageError):
        return unseal(sql.execute(query, (key,)).fetchone()[0])
    return None


def write_memo(sql: Connection, key: str, value: str) -> None:
    sql.execute("REPLACE INTO memos VALUES (?, ?)", (key, seal(value)))


def clear(sql: Connection) -> None:
    """Forget all that can be derived from the files."""
    for table in ("branches", "digests", "refs", "files", "pages", "responses", "images"):
        sql.execute(f"DELETE FROM {table}")


def evicted_among(sql: Connection, digests: Sequence[int]) -> set[int]:
    """Return those of the last 64 messages at which an evicted branch ended."""
    some = digests[-64:]
    query = f"SELECT digest FROM evicted WHERE digest IN ({','.join('?' * len(some))})"
    return {digest for (digest,) in sql.execute(query, some)}


def epoch(sql: Connection, agent: str | None = None) -> int:
    """Return when the agent, or else any, was last erased. Work that began earlier is void."""
    where = "WHERE agent = :agent" if agent else ""
    query = f"SELECT coalesce(max(epoch), 0) FROM tombstones {where}"
    return int(sql.execute(query, {"agent": agent}).fetchone()[0])


def add_tombstone(sql: Connection, agent: str) -> None:
    later = max(time.time_ns(), epoch(sql) + 1)  # even if the clock is set back
    sql.execute("INSERT OR REPLACE INTO tombstones VALUES (?, ?)", (agent, later))


def expire_tombstones(sql: Connection) -> None:
    before = time.time_ns() - _TOMBSTONE_NANOSECONDS
    sql.execute("DELETE FROM tombstones WHERE epoch < ?", (before,))


def _number(sql: Connection, id: str) -> int | None:
    row = sql.execute("SELECT number FROM branches WHERE id = ?", (id,)).fetchone()
    return row[0] if row else None


def _namespace_digest(namespace: str) -> str:
    return text_hash(namespace)[:32]
