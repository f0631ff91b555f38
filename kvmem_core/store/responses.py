"""Stored responses. Each file holds one, and what it added to the history of its parent.

A response that is deleted before its children stays as a hidden link, with no body, since they
need its history. It goes with the last of them. Each function runs in a transaction.
"""

import contextlib
import json
from sqlite3 import Connection
from typing import Any, NamedTuple

from kvmem_core.cache.naming import Name, text_hash
from kvmem_core.errors import DamageError
from kvmem_core.store import branches, images
from kvmem_core.store.text_files import RESPONSE, TextFiles, agent_path, seal, unseal
from kvmem_core.types import StoredResponse

Json = dict[str, Any]


class Link(NamedTuple):
    """The content of one file."""

    name: Name
    time: float
    parent: str | None
    added: list[Json] | None
    body: Json | None


def key_of(namespace: str, id: str) -> str:
    """An id is enough to read a response, so the catalog holds only its hash."""
    return text_hash(json.dumps([namespace, id]))[:32]


def path_of(agent: str, key: str) -> str:
    return agent_path(agent, key + RESPONSE)


def encode(link: Link) -> bytes:
    return seal(link._asdict())


def decode(data: bytes) -> Link:
    fields = unseal(data)
    return Link(**fields | {"name": Name(*fields["name"])})


def index(sql: Connection, key: str, link: Link, size: int) -> None:
    row = (key, link.name.digest, link.parent, link.time, link.body is not None, size)
    sql.execute("INSERT OR REPLACE INTO responses VALUES (?, ?, ?, ?, ?, ?)", row)
    images.set_refs(sql, link.name.digest, key, link.added)


def write(sql: Connection, files: TextFiles, key: str, link: Link) -> None:
    added, payloads = images.take_out(link.added)
    images.write(sql, files, link.name.digest, payloads)
    link = link._replace(added=added)
    data = encode(link)
    files.write(path_of(link.name.digest, key), data)
    index(sql, key, link, len(data))


def owner(sql: Connection, key: str) -> str | None:
    row = sql.execute("SELECT agent FROM responses WHERE key = ? AND visible", (key,)).fetchone()
    return row[0] if row else None


def read(sql: Connection, files: TextFiles, key: str, with_history: bool) -> StoredResponse | None:
    agent = owner(sql, key)
    link = _read_link(files, agent, key) if agent else None
    if not link or link.body is None:
        return None
    history = _history(files, link) if with_history else None
    return StoredResponse(
        link.name.agent, link.body, images.restored(files, link.name.digest, history)
    )


def remove(sql: Connection, files: TextFiles, key: str) -> list[Json] | None:
    """Delete a response, and the hidden links that only it needed.

    Returns the history of the earliest link that went, if any did.
    """
    query = "SELECT agent, parent, visible FROM responses WHERE key = ?"
    if not (row := sql.execute(query, (key,)).fetchone()):
        return None
    agent, parent, _ = row
    link = _read_link(files, agent, key)
    if link and _has_children(sql, agent, key):
        write(sql, files, key, link._replace(body=None))
        return None
    while True:
        files.remove(path_of(agent, key))
        sql.execute("DELETE FROM responses WHERE key = ?", (key,))
        _, above, visible = sql.execute(query, (parent,)).fetchone() or (None, None, True)
        if visible or _has_children(sql, agent, parent):
            break
        key = parent
        parent = above
        link = _read_link(files, agent, key)
    branches.remove_empty_folder(sql, files, agent)
    return _history(files, link) if link else None


def _has_children(sql: Connection, agent: str, key: str) -> bool:
    query = "SELECT 1 FROM responses WHERE agent = ? AND parent = ?"
    return bool(sql.execute(query, (agent, key)).fetchone())


def _read_link(files: TextFiles, agent: str, key: str) -> Link | None:
    with contextlib.suppress(DamageError):
        return decode(files.read(path_of(agent, key)))
    return None


def _history(files: TextFiles, last: Link) -> list[Json] | None:
    parts = []
    link: Link | None = last
    while link and link.added is not None:
        parts.append(link.added)
        if not link.parent:
            return [entry for part in reversed(parts) for entry in part]
        link = _read_link(files, last.name.digest, link.parent)
    return None
