"""Changing an agent's branch files and their index together, in a write transaction."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from sqlite3 import Connection

from kvmem_core.cache.naming import Name
from kvmem_core.errors import DamageError
from kvmem_core.store import catalog, images, journal, placement
from kvmem_core.store.journal import StoredBranch
from kvmem_core.store.text_files import BRANCH, TextFiles, agent_path

# It owns what a migration found with no owner. Its branch has no time, so it is evicted first.
NOBODY = Name("", "")


def path_of(agent: str, id: str) -> str:
    return agent_path(agent, id + BRANCH)


def read(files: TextFiles, path: str) -> journal.Journal | None:
    """Return the file up to its last whole turn, if it has one."""
    with contextlib.suppress(DamageError):
        return journal.read(files.read(path))
    return None


def write(sql: Connection, files: TextFiles, stored: StoredBranch) -> None:
    agent = stored.branch.name.digest
    path = path_of(agent, stored.branch.id)
    messages, payloads = images.take_out(stored.branch.messages)
    if payloads:
        images.write(sql, files, agent, payloads)
        stored = replace(stored, branch=replace(stored.branch, messages=messages))
    offset, data = journal.encode(stored, read(files, path))
    files.write(path, data, offset)
    placement.drop_unreferenced(sql, catalog.put_branch(sql, stored, offset + len(data)), agent)
    images.drop_unused(sql, files, agent)


def reserve(sql: Connection, files: TextFiles, stored: StoredBranch) -> None:
    """Keep a branch's new pages alive during a save, and leave its stored turn as it is."""
    if catalog.version(sql, stored.branch.id):
        catalog.add_refs(sql, stored.branch.id, stored.branch.entries)
    else:
        write(sql, files, stored)


def remove(sql: Connection, files: TextFiles, agent: str, ids: Iterable[str]) -> None:
    for id in ids:
        files.remove(path_of(agent, id))
        placement.drop_unreferenced(sql, catalog.drop_branch(sql, id), agent)
    remove_empty_folder(sql, files, agent)


def remove_empty_folder(sql: Connection, files: TextFiles, agent: str) -> None:
    """Remove the images that nothing names any more, and then the folder if that was all."""
    images.drop_unused(sql, files, agent)
    # The catalog may lack a file that it could not read, so the folder has the last word.
    if not catalog.has_agent(sql, agent, ["branches"]) and not files.sizes(agent_path(agent)):
        files.remove(agent_path(agent))


def erase_agent(sql: Connection, files: TextFiles, agent: str) -> None:
    files.remove(agent_path(agent))
    catalog.drop_agent(sql, agent)
