"""`Store`: the one door to a cache folder. Any thread may use it, and any call may block."""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from sqlite3 import Connection
from uuid import uuid4

import xxhash

from kvmem_core.cache.branch import RECENT, Branch
from kvmem_core.cache.naming import Name
from kvmem_core.errors import (
    DamageError,
    InvalidRequestError,
    NewerFormatError,
    StorageError,
    UnknownAgentError,
)
from kvmem_core.store import branches, catalog, images, models, page_file, placement
from kvmem_core.store.budget import Budget
from kvmem_core.store.catalog import Version
from kvmem_core.store.folder import CATALOG, Folder
from kvmem_core.store.journal import StoredBranch
from kvmem_core.store.models import ModelRecord
from kvmem_core.store.pages import Batch, StoredPages
from kvmem_core.store.reindex import Reindex
from kvmem_core.store.response_store import ResponseStore
from kvmem_core.store.text_files import AGENTS, IMAGE, PIN, agent_path, unseal
from kvmem_core.types import AgentInfo

MEMORY_BYTES = 64 << 20  # of text, for an engine with no disk


@dataclasses.dataclass(frozen=True)
class Save:
    """One piece of a branch's save. The stored branch changes with the last."""

    branch: Branch
    model: ModelRecord
    batches: Sequence[Batch] = ()
    last: bool = True
    reason: str = ""
    agent_salt: str = ""
    replaces: Collection[str] = ()
    epoch: int | None = None  # the agent's, when the turn began. A later erasure voids the save.


@dataclasses.dataclass
class Found:
    """What the store has of an agent, for one prompt."""

    epoch: int
    pinned: bool
    seen: bool  # it has had a turn, even if nothing is left of it
    recent: list[Version]  # newest first, under any model
    evicted: set[int]  # the prompt's digests at which an evicted branch ended
    branches: list[Branch] = dataclasses.field(default_factory=list)
    damaged: bool = False

    @property
    def agent_salt(self) -> str:
        return next((version.agent_salt for version in self.recent if version.agent_salt), "")


def exists_at(path: Path) -> bool:
    return any((path / name).exists() for name in (CATALOG, "pages", AGENTS))


class Store:
    """If the folder cannot be used just now it raises StorageError, unless it `may_wait`."""

    def __init__(self, path: Path | None, budget: int, *, may_wait: bool = False) -> None:
        self.path = path
        self._folder = Folder(path)
        self._files = self._folder.files
        self.pages = StoredPages(self._folder)
        self.budget = Budget(self._folder, self.pages, budget if path else MEMORY_BYTES)
        self.responses = ResponseStore(self._folder, self.budget)
        self.upload_to: str | None = None  # the shared tier that is to get each saved turn
        self.on_saved: Callable[[], None] = lambda: None
        self.trouble: StorageError | None = None  # what it met at the start
        try:
            self._folder.open()
        except StorageError as error:
            self.trouble = error
            if isinstance(error, NewerFormatError) or not may_wait:
                self.close()
                raise

    def close(self) -> None:
        self._folder.database.close()

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        """Keep every other writer out, in any process, across several calls."""
        return self._folder.exclusive()

    def memo(self, key: str, compute: Callable[[], str]) -> str:
        """Return a value that is slow to compute, from the catalog when it is there and whole."""
        key = xxhash.xxh3_128_hexdigest(os.fsencode(key))
        with contextlib.suppress(StorageError):
            if value := self._folder.query(catalog.read_memo, key):
                return value
        value = compute()
        with contextlib.suppress(StorageError):
            self._folder.change(catalog.write_memo, key, value)
        return value

    def find_tag(self, model: ModelRecord) -> str:
        """Return the tag of a known model that agrees with this one, else a new tag."""
        with contextlib.suppress(StorageError, OSError):
            tags = models.agreeing_tags(self._files, model)
            if len(tags) > 1:  # an engine started while it could not read the folder
                return self._folder.query(catalog.last_used_tag, tags)
            return tags[0] if tags else model.own_tag
        return model.own_tag

    def model(self, tag: str) -> ModelRecord | None:
        with self._folder.storage_errors():
            return models.read(self._files, tag)

    def epoch(self, name: Name | None = None) -> int:
        """Return when the agent, or else any, was last erased."""
        return self._folder.query(catalog.epoch, name and name.digest)

    def look_up(
        self,
        name: Name,
        tag: str | None = None,
        digests: Sequence[int] = (),
        known: Mapping[str, float] | None = None,
        count: int = RECENT,
    ) -> Found:
        """Read the agent's latest branches under `tag`, and those nearest to a prompt's digests.

        `known` has the time of each branch that the caller holds already. A `count` of -1 is all.
        """
        agent = name.digest

        def find(sql: Connection) -> tuple[Found, list[Version]]:
            found = Found(
                epoch=catalog.epoch(sql, agent),
                pinned=catalog.has_agent(sql, agent, ["pins"]),
                seen=catalog.has_agent(sql, agent, ["branches", "evicted"]),
                recent=catalog.recent(sql, agent, count),
                evicted=catalog.evicted_among(sql, digests),
            )
            return found, catalog.matching(sql, agent, digests)

        found, matching = self._folder.query(find)
        for version in dict.fromkeys([*reversed(found.recent), *matching]):
            if version.tag == tag and (known or {}).get(version.id, -1) < version.last_used:
                stored, damaged = self._read(version)
                found.branches += [stored.branch] if stored else []
                found.damaged |= damaged
        return found

    def branch(self, id: str) -> StoredBranch | None:
        version = self._folder.query(catalog.version, id)
        return self._read(version)[0] if version else None

    def branches(self, name: Name) -> list[Branch]:
        """Return the agent's branches under every model, oldest first, with their images."""
        versions = self._folder.query(catalog.recent, name.digest)
        read = (self._read(version)[0] for version in reversed(versions))
        restored = functools.partial(images.restored, self._files, name.digest)
        found = (stored.branch for stored in read if stored)
        with self._folder.storage_errors():
            return [dataclasses.replace(b, messages=restored(b.messages)) for b in found]

    def save(self, save: Save) -> bool:
        """Write one piece. False if its pages were left out, since the budget cannot hold them."""
        folder, branch = self._folder, save.branch
        upload = self.upload_to if save.last else None
        stored = StoredBranch(branch, save.agent_salt, save.reason, upload)

        def write(sql: Connection, batches: Sequence[Batch]) -> None:
            self.pages.write(sql, batches, branch.name.digest)
            if save.last:
                branches.write(sql, self._files, stored)
                branches.remove(sql, self._files, branch.name.digest, save.replaces)
                catalog.expire_tombstones(sql)
            else:
                branches.reserve(sql, self._files, stored)

        with folder.exclusive():
            if save.epoch is not None and self.epoch(branch.name) > save.epoch:
                return True
            models.register(self._files, branch.tag, save.model)
            size = sum(page_file.size_bound(rows) for _, rows in save.batches)
            fits = not size or self.budget.make_room(size, spare=stored)
            folder.change(write, save.batches if fits else ())
            if save.last:
                self.on_saved()
                with contextlib.suppress(StorageError, OSError):  # the turn is saved; this can wait
                    self.budget.tidy(stored)
        return fits

    def pending_uploads(self) -> list[Version]:
        """Return the branches whose last turn the shared tier still lacks, oldest first."""
        return self._folder.query(catalog.pending_uploads, self.upload_to)

    def finish_upload(self, upload: Version) -> None:
        self._folder.change(catalog.finish_upload, upload)

    def list_agents(self, namespace: str | None, id: str | None = None) -> list[AgentInfo]:
        """Return the agents that have a branch, newest first. None matches everything."""
        agent = Name(namespace, id).digest if namespace and id else None
        model_of = functools.cache(self.model)
        infos = []
        for row in self._folder.query(catalog.summaries, namespace, agent):
            owner, branch, tag, reason, last_used, tokens, count, size, pinned = row
            with contextlib.suppress(DamageError, OSError):  # it may have been deleted meanwhile
                header = unseal(self._files.read(branches.path_of(owner, branch), first_line=True))
                space, name = header["name"]
                model = getattr(model_of(tag), "name", "")
                totals = (tokens, int(size), last_used, 0, count, bool(pinned))
                infos.append(
                    AgentInfo(name, space, "cold", *totals, model, reason, header["label"])
                )
        return [info for info in infos if id in (None, info.id)]

    def delete(self, name: Name) -> bool:
        """Erase the agent, and every page that no other agent holds. False if there was none."""

        def erase(sql: Connection, agents: list[str]) -> None:
            for agent in agents:
                branches.erase_agent(sql, self._files, agent)
            catalog.expire_tombstones(sql)
            catalog.add_tombstone(sql, name.digest)

        with self.exclusive():
            existed = bool(self._files.sizes(agent_path(name.digest)))
            agents = [name.digest]
            if self._files.sizes(agent_path(branches.NOBODY.digest)):  # some of it may be its own
                agents.append(branches.NOBODY.digest)
            self._folder.change(erase, agents)
            for agent in agents:  # its pages may lie in files beside other agents' pages
                self.pages.compact(any_waste=True, owner=agent)
        return existed

    def drop_branches(self, name: Name, ids: Collection[str]) -> None:
        """Erase some of an agent's branches, and the pages that no other branch holds."""
        with self.exclusive():
            self._folder.change(branches.remove, self._files, name.digest, ids)
            self.pages.compact(any_waste=True, owner=name.digest)

    @contextlib.contextmanager
    def creating(self, name: Name) -> Iterator[None]:
        """Hold a free id while a fork or an import fills it. Turns that ran under it are void."""
        with self.exclusive():
            if self._folder.query(catalog.recent, name.digest, 1):
                where = f"in {name.namespace!r}"
                raise InvalidRequestError(f"agent {name.agent!r} already exists {where}")
            try:
                yield
            except BaseException:
                self.drop_branches(name, [branch.id for branch in self.branches(name)])
                raise
            self._folder.change(catalog.add_tombstone, name.digest)

    def fork(self, name: Name, new: Name) -> None:
        with self.creating(new):
            if not (originals := self.branches(name)):
                raise UnknownAgentError.of(name)
            for branch in originals:
                copy = dataclasses.replace(branch, name=new, id=uuid4().hex, last_used=time.time())
                stored = StoredBranch(copy, originals[-1].salt, "Forked.", self.upload_to)
                self._folder.change(branches.write, self._files, stored)
        self.on_saved()

    def pin(self, name: Name, pinned: bool) -> None:
        def change(sql: Connection) -> None:
            if pinned:
                self._files.write(agent_path(name.digest, PIN), b"")
            else:
                self._files.remove(agent_path(name.digest, PIN))
                branches.remove_empty_folder(sql, self._files, name.digest)
            catalog.set_pinned(sql, name.digest, pinned)

        with self.exclusive():
            if not self._files.sizes(agent_path(name.digest)):
                raise UnknownAgentError.of(name)
            self._folder.change(change)

    def collect_garbage(self) -> int:
        """Drop dead pages and leftovers, evict down to the budget, and return the bytes freed."""
        with self.exclusive():
            before = self.budget.usage()
            self._folder.recheck()
            self.budget.make_room(0)
            self.pages.compact(any_waste=True)
            self._folder.change(catalog.expire_tombstones)
            self._folder.database.shrink(vacuum=True)
            return max(0, before - self.budget.usage())

    def verify(self) -> tuple[int, list[str]]:
        """Read everything back, drop what is damaged, and index the rest anew.

        Returns the number of good page files, and the names of the bad files.
        """

        def index_anew(sql: Connection) -> list[str]:
            catalog.clear(sql)
            return self._folder.reindex(sql).damaged

        with self.exclusive():
            bad = [] if self._folder.check_catalog() else [CATALOG]
            for path in self._files.sizes(AGENTS):
                digest = Path(path).stem
                if path.endswith(IMAGE) and not images.is_whole(self._files.read(path), digest):
                    self._files.remove(path)
                    bad.append(path)
            bad += self._folder.change(index_anew)
            names = self._folder.query(placement.file_sizes)
        damaged = [name for name in sorted(names) if not self.pages.salvage(name)]
        return len(names) - len(damaged), bad + damaged

    def _read(self, version: Version) -> tuple[StoredBranch | None, bool]:
        """Read a branch. Also returns whether damage has cost it a turn."""
        path = branches.path_of(version.agent, version.id)
        with self._folder.storage_errors():
            file = branches.read(self._files, path)
        if file and file.latest.branch.last_used >= version.last_used:
            return file.latest, False

        def mend(sql: Connection) -> bool:
            reindex = Reindex(sql, self._files)
            placement.drop_unreferenced(sql, reindex.text_file(path), version.agent)
            return bool(reindex.damaged)

        with self.exclusive():  # it may only have been deleted meanwhile
            damaged = self._folder.change(mend)
            file = branches.read(self._files, path)
        return file.latest if file else None, damaged
