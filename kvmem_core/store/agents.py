"""What a user can do to stored agents. None of it needs a model."""

import dataclasses
import time
import uuid
from collections.abc import Collection
from sqlite3 import Connection

from kvmem_core.cache.branch import Branch, Name
from kvmem_core.errors import InvalidRequestError, UnknownAgentError
from kvmem_core.store import catalog, index, placement, recovery
from kvmem_core.store.folder import CATALOG
from kvmem_core.store.store import Store
from kvmem_core.types import AgentInfo


def unknown(name: Name) -> UnknownAgentError:
    return UnknownAgentError(f"there is no agent {name.agent!r} in namespace {name.namespace!r}")


def list_agents(store: Store, namespace: str | None, agent: str | None = None) -> list[AgentInfo]:
    with store.database.scanning() as sql:
        return catalog.list_agents(sql, namespace, agent)


def branches(store: Store, name: Name) -> list[Branch]:
    """Return the agent's branches under every model, oldest first."""
    with store.database.scanning() as sql:
        read = (store.read_branch(sql, version.id) for version in index.recent(sql, name, -1))
        found = [branch for branch in read if branch]
    if not found:
        raise unknown(name)
    return found[::-1]


def delete(store: Store, name: Name) -> bool:
    """Erase the agent, and every page that no other agent holds. False if there was none."""
    with store.exclusive():
        # A catalog that was set aside cannot be edited, and recovered pages have no known owner.
        spelt = (name.namespace + name.agent).encode()
        copies = [path for path in store.set_aside() if spelt in path.read_bytes()]
        with store.changing() as sql:
            existed = _exists(sql, name)
            keys = catalog.delete_agent(sql, name)
            if existed or copies:
                keys += catalog.delete_branches(sql, [recovery.ORPHANS])
            placement.drop_unreferenced(sql, keys, name.digest)
            existed |= catalog.mark_erased(sql, name)
        for path in copies:
            path.unlink()
        # Its pages, earlier turns' included, may lie in files beside other agents' pages.
        store.compact(any_waste=True, owner=name.digest)
        store.scrub()
    return existed


def drop_branches(store: Store, ids: Collection[str]) -> None:
    with store.changing() as sql:
        placement.drop_unreferenced(sql, catalog.delete_branches(sql, ids))


def create(store: Store, name: Name, salt: str, reason: str) -> None:
    with store.changing() as sql:
        taken = _exists(sql, name)
        if not taken:
            catalog.delete_agent(sql, name)  # the memory of an evicted namesake
            catalog.touch_agent(sql, name, time.time(), reason, salt)
    if taken:
        raise InvalidRequestError(f"agent {name.agent!r} already exists in {name.namespace!r}")


def fork(store: Store, name: Name, new: Name) -> None:
    with store.exclusive():
        originals = branches(store, name)
        create(store, new, originals[-1].salt, f"Forked from {name.agent!r}.")
        with store.changing() as sql:
            for branch in originals:
                copy = dataclasses.replace(
                    branch, name=new, id=uuid.uuid4().hex, last_used=time.time()
                )
                store.write_branch(sql, copy)
    store.announce()


def pin(store: Store, name: Name, pinned: bool) -> None:
    with store.changing() as sql:
        if existed := _exists(sql, name):
            catalog.set_pinned(sql, name, pinned)
    if not existed:
        raise unknown(name)


def collect_garbage(store: Store) -> int:
    """Drop dead pages and leftovers, and return the bytes freed."""
    with store.exclusive():
        before = store.usage()
        if store.folder:
            store.sweep()
        store.compact(any_waste=True)
        store.make_room(0)
        with store.changing() as sql:
            catalog.forget_erasures(sql)
        store.database.vacuum()
        store.scrub()
        return max(0, before - store.usage())


def verify(store: Store) -> tuple[int, list[str]]:
    """Read everything back, and drop what is damaged.

    Returns the number of good page files, and the names of the bad files.
    """
    before = store.set_aside()
    store.check_catalog()
    with store.database.scanning() as sql:
        ids = [id for (id,) in sql.execute("SELECT id FROM branches").fetchall()]
        whole = all([store.read_branch(sql, id) for id in ids])  # noqa: C419  each must be read
        names = placement.file_names(sql)
    bad = []
    for name in sorted(names):
        with store.exclusive():
            with store.database.reading() as sql:
                wanted, _ = placement.contents(sql, name)
            if wanted and store.read(name, wanted) is None:
                bad.append(name)
    with store.exclusive():  # taking the lock drops the last of the damage
        good = len(names) - len(bad)
        return good, bad if whole and store.set_aside() == before else [*bad, CATALOG]


def _exists(sql: Connection, name: Name) -> bool:
    return bool(index.recent(sql, name, 1))
