"""The catalog's records of agents and their branches. Each function runs in a transaction."""

import json
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass
from sqlite3 import Connection

import numpy as np
import xxhash

from kvmem_core.cache.branch import Branch, Name
from kvmem_core.cache.keys import Entries, Fence
from kvmem_core.store import index
from kvmem_core.store.files import DamageError
from kvmem_core.types import AgentInfo

_TOKENS_A_PIECE = 512
_REMEMBERED_EVICTIONS = 1000
_REMEMBERED_ERASURE_SECONDS = 86400

_OF_AGENT = "namespace = ? AND agent = ?"


@dataclass(frozen=True)
class AgentRecord:
    salt: str  # set by an import, and inherited by forks; overrides `share_prefixes`
    pinned: bool


def read_agent(sql: Connection, name: Name) -> AgentRecord | None:
    row = sql.execute(f"SELECT salt, pinned FROM agents WHERE {_OF_AGENT}", name).fetchone()
    return AgentRecord(str(row[0]), bool(row[1])) if row else None


def erasure(sql: Connection, name: Name) -> str:
    """Return a value that changes each time the agent is erased, and is empty if it never was."""
    row = sql.execute(
        "SELECT value FROM memos WHERE key = ?", (f"erased/{name.digest}",)
    ).fetchone()
    return str(row[0]) if row else ""


def erased_since(sql: Connection, name: Name, known: str | None) -> bool:
    """Whether the agent was erased after `erasure` gave `known`. None means that it never ran."""
    return known is not None and erasure(sql, name) not in ("", known)


def mark_erased(sql: Connection, name: Name) -> bool:
    """Void the turns that any engine still holds, and drop the agent's records.

    Returns whether it had any records.
    """
    mark = (f"erased/{name.digest}", f"{time.time():.0f} {secrets.token_hex(4)}")
    sql.execute("INSERT OR REPLACE INTO memos VALUES (?, ?)", mark)
    sql.execute("DELETE FROM evicted WHERE owner = ?", (name.digest,))
    return sql.execute(f"DELETE FROM records WHERE {_OF_AGENT}", name).rowcount > 0


def forget_erasures(sql: Connection) -> None:
    before = time.time() - _REMEMBERED_ERASURE_SECONDS
    sql.execute("DELETE FROM memos WHERE key GLOB 'erased/*' AND value + 0 < ?", (before,))


def touch_agent(sql: Connection, name: Name, last_used: float, reason: str, salt: str = "") -> None:
    sql.execute(
        "INSERT INTO agents VALUES (?, ?, ?, 0, ?, ?) ON CONFLICT DO UPDATE "
        "SET reason = excluded.reason, last_used = max(last_used, excluded.last_used)",
        (*name, salt, reason, last_used),
    )


def set_pinned(sql: Connection, name: Name, pinned: bool) -> None:
    sql.execute(f"UPDATE agents SET pinned = ? WHERE {_OF_AGENT}", (pinned, *name))


def delete_agent(sql: Connection, name: Name) -> list[bytes]:
    """Delete an agent. Like every deletion here, returns the keys that lost a reference."""
    ids = [row[0] for row in sql.execute(f"SELECT id FROM branches WHERE {_OF_AGENT}", name)]
    sql.execute(f"DELETE FROM agents WHERE {_OF_AGENT}", name)
    return delete_branches(sql, ids)


def list_agents(sql: Connection, namespace: str | None, agent: str | None) -> list[AgentInfo]:
    """Return the agents that have a branch, newest first. None matches everything."""
    filters = {"namespace": namespace, "agent": agent}
    where = " AND ".join(f"{column} = :{column}" for column, value in filters.items() if value)
    own = "branches b WHERE b.namespace = a.namespace AND b.agent = a.agent"
    rows = sql.execute(
        f"""SELECT agent, namespace, last_used, pinned, reason,
            (SELECT max(length) FROM {own}), (SELECT count(*) FROM {own}),
            (SELECT name FROM models WHERE tag = (SELECT tag FROM {own} ORDER BY b.last_used DESC)),
            (SELECT total(row_bytes) FROM pages JOIN files ON files.number = file WHERE key IN
                (SELECT key FROM refs WHERE branch IN (SELECT b.number FROM {own})))
        FROM agents a WHERE {where or 1} ORDER BY last_used DESC""",
        filters,
    )
    return [
        AgentInfo(id, space, "cold", tokens, int(size), used, 0, count, bool(pin), model or "", why)
        for id, space, used, pin, why, tokens, count, model, size in rows
        if count
    ]


def _pieces(branch: Branch) -> dict[tuple[str, int], bytes]:
    """Cut a branch so that a turn changes few pieces: the history is not written again."""
    head = [branch.salt, branch.stem, branch.checkpoints, branch.rendering, *branch.fences]
    pieces = {("head", 0): json.dumps(head).encode()}
    for number, message in enumerate(branch.messages):
        pieces["message", number] = json.dumps(message, ensure_ascii=False).encode(errors="replace")
    for number, start in enumerate(range(0, len(branch.tokens), _TOKENS_A_PIECE)):
        tokens = branch.tokens[start : start + _TOKENS_A_PIECE]
        pieces["tokens", number] = tokens.astype("<i4").tobytes()
    return pieces


def _checksum(pieces: Iterable[bytes]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(pieces))


def _number(sql: Connection, id: str) -> int | None:
    row = sql.execute("SELECT number FROM branches WHERE id = ?", (id,)).fetchone()
    return row[0] if row else None


def _entries(sql: Connection, number: int) -> Entries:
    rows = sql.execute("SELECT key, position FROM refs WHERE branch = ?", (number,))
    return {bytes(key): int(position) for key, position in rows}


def last_use(sql: Connection, id: str) -> float | None:
    """Return the time of a branch's stored turn, or None if the branch is not stored."""
    row = sql.execute("SELECT last_used FROM branches WHERE id = ?", (id,)).fetchone()
    return float(row[0]) if row else None


def read_branch(sql: Connection, id: str) -> Branch:
    """Read a branch that is stored. Raises DamageError if it has changed."""
    number, namespace, agent, tag, last_used, checksum, unresumed = sql.execute(
        "SELECT number, namespace, agent, tag, last_used, checksum, branch FROM branches "
        "LEFT JOIN unresumed ON branch = number WHERE id = ?",
        (id,),
    ).fetchone()
    query = (
        "SELECT coalesce(CAST(data AS BLOB), x'') FROM pieces "
        "WHERE branch = ? AND kind = ? ORDER BY number"
    )
    head, messages, tokens = (
        [row[0] for row in sql.execute(query, (number, kind))]
        for kind in ("head", "message", "tokens")
    )
    if _checksum(head + messages + tokens) != checksum or len(head) != 1:
        raise DamageError("it fails its checksum")
    salt, stem, checkpoints, rendering, *fences = json.loads(head[0])
    return Branch(
        name=Name(namespace, agent),
        tag=tag,
        salt=salt,
        tokens=np.frombuffer(b"".join(tokens), "<i4"),
        stem=stem,
        checkpoints=tuple(checkpoints),
        entries=_entries(sql, number),
        messages=[json.loads(message) for message in messages],
        rendering=rendering,
        last_used=last_used,
        id=id,
        resumed=unresumed is None,
        fences=tuple(Fence(*fence) for fence in fences),
    )


def reserve_branch(sql: Connection, branch: Branch) -> None:
    """Keep a branch's new pages alive, and leave its stored version as it is."""
    if (number := _number(sql, branch.id)) is None:
        write_branch(sql, branch)
    else:
        _add_refs(sql, number, branch.entries)


def _add_refs(sql: Connection, number: int, entries: Entries) -> None:
    rows = ((number, key, position) for key, position in entries.items())
    sql.executemany("INSERT OR IGNORE INTO refs VALUES (?, ?, ?)", rows)


def write_branch(sql: Connection, branch: Branch) -> list[bytes]:
    pieces = _pieces(branch)
    sql.execute(
        "INSERT INTO branches VALUES (NULL, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET "
        "length = excluded.length, last_used = excluded.last_used, checksum = excluded.checksum",
        (
            branch.id,
            *branch.name,
            branch.tag,
            len(branch.tokens),
            branch.last_used,
            _checksum(pieces.values()),
        ),
    )
    number = _number(sql, branch.id)
    assert number is not None
    index.add(sql, number, branch)
    rows = sql.execute("SELECT kind, number, data FROM pieces WHERE branch = ?", (number,))
    old = {(kind, place): data for kind, place, data in rows}
    sql.executemany(
        "DELETE FROM pieces WHERE branch = ? AND kind = ? AND number = ?",
        [(number, *place) for place in old.keys() - pieces.keys()],
    )
    sql.executemany(
        "INSERT OR REPLACE INTO pieces VALUES (?, ?, ?, ?)",
        [(number, *place, data) for place, data in pieces.items() if old.get(place) != data],
    )
    held = _entries(sql, number)
    _add_refs(sql, number, {key: end for key, end in branch.entries.items() if key not in held})
    dropped = list(held.keys() - branch.entries.keys())
    sql.executemany("DELETE FROM refs WHERE branch = ? AND key = ?", [(number, k) for k in dropped])
    return dropped


def delete_branches(sql: Connection, ids: Iterable[str]) -> list[bytes]:
    dropped: list[bytes] = []
    for id in ids:
        if (number := _number(sql, id)) is not None:
            dropped += _entries(sql, number)
            sql.execute("DELETE FROM refs WHERE branch = ?", (number,))
            sql.execute("DELETE FROM pieces WHERE branch = ?", (number,))
            sql.execute("DELETE FROM branches WHERE number = ?", (number,))
    return dropped


def forget_evicted(sql: Connection) -> None:
    """Forget all but the latest agents with no branch left. Those explain their next miss."""
    sql.execute(
        """DELETE FROM agents WHERE (namespace, agent) IN (
            SELECT namespace, agent FROM agents a WHERE NOT EXISTS
                (SELECT 1 FROM branches b WHERE b.namespace = a.namespace AND b.agent = a.agent)
            ORDER BY last_used DESC LIMIT -1 OFFSET ?)""",
        (_REMEMBERED_EVICTIONS,),
    )
