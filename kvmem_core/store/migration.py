"""Migrating a folder of format 1, whose catalog held the text, to files.

The old catalog is only read, and goes once every file is on the disk. So a migration that is
interrupted starts again from the beginning. Page files stay as they are.
"""

import collections
import contextlib
import json
import logging
import os
import re
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from sqlite3 import Connection
from typing import Any

import numpy as np
import xxhash

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.naming import Name
from kvmem_core.errors import DamageError, StorageError
from kvmem_core.store import branches, disk, journal, page_file, responses
from kvmem_core.store.branches import NOBODY
from kvmem_core.store.database import CATALOG_ERRORS, is_passing
from kvmem_core.store.text_files import AGENTS, MODELS, PIN, agent_path, seal

log = logging.getLogger("kvmem")

_SET_ASIDE = "catalog.damaged-*.sqlite"  # format 1 kept these after a recovery


def from_format_1(folder: Path, catalog: Path) -> None:
    """Write the files for all that the catalog holds, if there is one."""
    migration = _Migration(folder)
    if catalog.exists():
        uri = f"{catalog.as_uri()}?mode=rw"
        with contextlib.closing(sqlite3.connect(uri, 10, uri=True)) as sql:
            migration.read(sql)
    migration.keep_ownerless_pages()
    kept = list(folder.glob(_SET_ASIDE))
    if migration.damaged:
        kept += folder.glob(f"{catalog.name}*")
        where = folder / agent_path(NOBODY.digest)
        log.warning("%s is damaged. What SQLite can read is kept, and a copy in %s", catalog, where)
    for path in kept:  # they hold text, so they lie where any deletion removes them
        shutil.copy(path, migration.prepare(agent_path(NOBODY.digest, path.name)))
    (folder / AGENTS).mkdir(0o700, exist_ok=True)
    if migration.wrote:
        os.sync()  # a sync for each of thousands of files would take minutes
    disk.sync_folder(folder)
    for path in folder.glob(_SET_ASIDE):
        path.unlink()


class _Migration:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._referenced: set[bytes] = set()
        self._recovered = any(folder.glob(_SET_ASIDE))
        self.damaged = False
        self.wrote = False

    def read(self, sql: Connection) -> None:
        for tag, base, name, probe in self._rows(sql, "models"):
            with self._tolerating_damage():
                record = {"name": name, "base": base, "probe": json.loads(probe)}
                self._write(f"{MODELS}/{_hex(tag)}", seal(record))
        uploads = {}
        for key, _ in self._rows(sql, "memos"):
            kind, *rest = str(key).split("/")
            if kind == "upload":
                uploads[rest[-1]] = rest[0]
        agents = {(row[0], row[1]): row[2:] for row in self._rows(sql, "agents")}
        unresumed = {number for (number,) in self._rows(sql, "unresumed")}
        for row in self._rows(sql, "branches"):
            name = Name(*row[2:4])
            if name == NOBODY:
                self._recovered = True
                continue
            with self._tolerating_damage():
                salt, pinned, reason, _ = agents.get(name, ("", False, "", 0))
                branch = _read_branch(sql, row, resumed=row[0] not in unresumed)
                self._write_branch(journal.StoredBranch(branch, salt, reason, uploads.get(row[1])))
                if pinned:
                    self._write(agent_path(name.digest, PIN), b"")
        self._responses(sql)

    def keep_ownerless_pages(self) -> None:
        """Pages whose branch is lost still serve the prompts that match them."""
        keys: set[bytes] = set()
        if self._referenced and not (self.damaged or self._recovered):
            return
        for path in (self._folder / "pages").glob("*.safetensors"):
            with contextlib.suppress(DamageError):
                keys.update(page_file.read_header(path).keys)
        entries = dict.fromkeys(keys - self._referenced, 0)
        if entries or self.damaged or self._recovered:
            tokens = np.zeros(0, np.int32)
            branch = Branch(NOBODY, "", "", tokens, 0, (), entries, [], {}, 0.0, "0", resumed=False)
            self._write_branch(journal.StoredBranch(branch))

    def prepare(self, path: str) -> Path:
        target = self._folder / path
        target.parent.parent.mkdir(0o700, exist_ok=True)
        target.parent.mkdir(0o700, exist_ok=True)
        self.wrote = True
        return target

    def _responses(self, sql: Connection) -> None:
        """Each had its whole history in a second record. Only what it added is kept."""
        places: dict[tuple[str, str], dict[str, int]] = collections.defaultdict(dict)
        for rowid, namespace, key in self._rows(sql, "records", "rowid, namespace, key"):
            id, _, part = str(key).partition("/")
            places[namespace, id][part] = rowid
        histories: dict[str, tuple[Name, int, str]] = {}  # the owner, length and hash of each
        for (namespace, id), parts in places.items():
            with self._tolerating_damage():
                if "" not in parts:
                    continue
                name, time, body = _read_record(sql, parts[""])
                history = None
                if "history" in parts:
                    history = _read_record(sql, parts["history"])[2]["messages"]
                link = responses.Link(name, time, None, history, body)
                parent = responses.key_of(namespace, body.get("previous_response_id") or "")
                if history and parent in histories:
                    length = histories[parent][1]
                    if histories[parent] == (name, length, _hash(history[:length])):
                        link = link._replace(parent=parent, added=history[length:])
                key = responses.key_of(namespace, id)
                self._write(responses.path_of(name.digest, key), responses.encode(link))
                if history:
                    histories[key] = (name, len(history), _hash(history))

    def _write_branch(self, stored: journal.StoredBranch) -> None:
        branch = stored.branch
        self._write(branches.path_of(branch.name.digest, branch.id), journal.encode(stored)[1])
        self._referenced.update(branch.entries)

    def _write(self, path: str, data: bytes) -> None:
        with open(disk.open_private(self.prepare(path), os.O_TRUNC), "wb") as file:
            file.write(data)

    def _rows(self, sql: Connection, table: str, columns: str = "*") -> list[Any]:
        """Return as many rows as can be read. The earliest catalogs lack some tables."""
        rows: list[Any] = []
        with self._tolerating_damage():
            if sql.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table,)).fetchone():
                order = " NOT INDEXED" if table == "records" else ""  # parents come first
                rows.extend(sql.execute(f"SELECT {columns} FROM {table}{order}"))
        return rows

    @contextlib.contextmanager
    def _tolerating_damage(self) -> Iterator[None]:
        try:
            yield
        except (DamageError, AttributeError, *CATALOG_ERRORS) as error:
            if is_passing(error):
                raise StorageError(f"cannot migrate {self._folder}: {error}") from error
            self.damaged = True


def _read_branch(sql: Connection, row: tuple[Any, ...], *, resumed: bool) -> Branch:
    number, id, namespace, agent, tag, _, last_used, checksum = row
    query = "SELECT CAST(data AS BLOB) FROM pieces WHERE branch = ? AND kind = ? ORDER BY number"
    head, messages, tokens = (
        [data for (data,) in sql.execute(query, (number, kind))]
        for kind in ("head", "message", "tokens")
    )
    if xxhash.xxh3_64_hexdigest(b"".join(head + messages + tokens)) != checksum:
        raise DamageError("it fails its checksum")
    salt, stem, checkpoints, rendering = json.loads(head[0])
    return Branch(
        name=Name(namespace, agent),
        tag=_hex(tag),
        salt=salt,
        tokens=np.frombuffer(b"".join(tokens), "<i4"),
        stem=stem,
        checkpoints=tuple(checkpoints),
        entries=dict(sql.execute("SELECT key, position FROM refs WHERE branch = ?", (number,))),
        messages=[json.loads(message) for message in messages],
        rendering=rendering,
        last_used=float(last_used),
        id=_hex(id),
        resumed=resumed,
    )


def _read_record(sql: Connection, rowid: int) -> tuple[Name, float, dict[str, Any]]:
    query = "SELECT namespace, agent, time, checksum, value FROM records WHERE rowid = ?"
    namespace, agent, time, checksum, value = sql.execute(query, (rowid,)).fetchone()
    if xxhash.xxh3_64_hexdigest(value) != checksum:
        raise DamageError("it fails its checksum")
    return Name(namespace, agent), float(time), json.loads(value)


def _hash(messages: list[Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(messages).encode())


def _hex(text: str) -> str:
    """Tags and ids become file names."""
    if not re.fullmatch("[0-9a-f]{32}", text):
        raise DamageError("an id has changed")
    return text
