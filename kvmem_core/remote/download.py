"""Copying to the local store those pages of an agent that let one prompt resume further on."""

import collections
import contextlib
import dataclasses
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import Chain, Fences, Tokens, is_page, part_of, root_id
from kvmem_core.cache.prefix import Hit, longest_prefix
from kvmem_core.cache.spec import CacheSpec
from kvmem_core.cache.storage import Rows
from kvmem_core.errors import DamageError
from kvmem_core.remote.entry import Entry, File, retag
from kvmem_core.remote.layout import Shelf
from kvmem_core.store import page_file
from kvmem_core.store.store import Save, Store

_SAVE_BYTES = 32 << 20
_TRIES = 3
_REASON = "Fetched from the shared tier."

Wanted = dict[File, dict[bytes, bytes]]  # in each file, the local key for each of its keys


@dataclass
class Fetch:
    """What a request asks for. `download` sets the last two, and may change the salts."""

    spec: CacheSpec
    tag: str
    salt: str
    agent_salt: str
    tokens: Tokens
    fences: Fences
    limit: int
    checkpoints: tuple[int, ...]
    local: Hit
    newcomer: bool  # nothing of the agent is here, so it can take the salt that it has there
    wanted: Callable[[], bool]  # false once the agent has been deleted
    keys: set[bytes] = field(default_factory=set)
    problem: str = ""


def download(store: Store, shelf: Shelf, fetch: Fetch) -> None:
    missing: set[File] = set()
    for _ in range(_TRIES):
        entry, _ = shelf.read()
        # A file that the entry no longer names was only replaced, by a turn on another machine.
        for name, _ in missing & entry.used_files():
            _condemn(shelf, fetch, name, "it is missing")
        shelf.drop_bad_files(entry)
        if not (plan := _plan(store, entry, fetch)):
            return
        missing, failed = _copy(store, shelf, fetch, *plan)
        if not failed:
            return


def _condemn(shelf: Shelf, fetch: Fetch, name: str, cause: object) -> None:
    shelf.trouble.condemn(shelf.path(name))
    shelf.trouble.damage(shelf.url(name), cause)
    fetch.problem = "A file in the shared tier was damaged."


def _plan(store: Store, entry: Entry, fetch: Fetch) -> tuple[Branch, Wanted] | None:
    salt = entry.salt if fetch.newcomer and entry.salt else fetch.salt
    chain = Chain(root_id(fetch.tag, entry.name.namespace, salt), fetch.tokens, fetch.fences)
    best, plan = fetch.local.position if salt == fetch.salt else 0, None
    for remote in (branch for branch in entry.branches if branch.salt == salt):
        branch, origins = retag(remote, fetch.tag)
        there = {key for key, origin in origins.items() if origin in entry.files}
        here = {*fetch.local.entries, *store.pages.sizes(list(origins))}
        hit = longest_prefix(
            fetch.spec, chain, fetch.limit, [branch], fetch.checkpoints, (here | there).intersection
        )
        if hit.position > best:
            wanted: Wanted = collections.defaultdict(dict)
            for key in (key for key in hit.entries if key not in here):
                wanted[entry.files[origins[key]]][origins[key]] = key
            best, plan = hit.position, (branch, wanted)
    return plan


def _copy(
    store: Store, shelf: Shelf, fetch: Fetch, branch: Branch, wanted: Wanted
) -> tuple[set[File], bool]:
    """Returns the files that were not there, and whether another plan is needed."""
    # It replaces no local branch, since it may stay incomplete. The turn will replace them all.
    id = hashlib.sha256(branch.chain().id_at(len(branch.tokens)) + shelf.folder.encode())
    branch = dataclasses.replace(branch, id=id.hexdigest()[:32], last_used=time.time())
    rows: dict[bytes, Rows] = {}
    missing: set[File] = set()
    failed, size = False, 0
    stream = shelf.bucket.get((shelf.path(name), size) for name, size in wanted)
    with contextlib.closing(stream):
        for (file, keys), data in zip(wanted.items(), stream, strict=True):
            if data is None:
                missing.add(file)
                continue
            try:
                found = page_file.parse_rows(file[0], data)
                if not keys.keys() <= found.keys():
                    raise DamageError("the entry expects another page in it")
            except DamageError as error:
                _condemn(shelf, fetch, file[0], error)
                failed = True
                continue
            rows |= {key: found[origin] for origin, key in keys.items()}
            if (size := size + len(data)) >= _SAVE_BYTES:
                if not _keep(store, shelf, fetch, branch, rows):
                    return set(), False
                rows, size = {}, 0
    return missing, _keep(store, shelf, fetch, branch, rows) and (failed or bool(missing))


def _keep(
    store: Store, shelf: Shelf, fetch: Fetch, branch: Branch, rows: dict[bytes, Rows]
) -> bool:
    """False if the rest is not worth fetching."""
    kinds = collections.defaultdict(list)
    for key, row in rows.items():
        end = branch.entries[key]
        kinds[part_of(key), len(row), 0 if is_page(key, end) else end].append(key)
    batches = [(keys, np.stack([rows[key] for key in keys])) for keys in kinds.values()]
    with store.exclusive():  # a deletion either comes after this, or is seen here
        if not fetch.wanted():
            return False
        if branch.salt != fetch.salt:
            if store.look_up(branch.name).recent:  # it has branches here, under another model
                return False
            fetch.salt = fetch.agent_salt = branch.salt
        save = Save(branch, shelf.model, batches, False, _REASON, fetch.agent_salt)
        if not store.save(save):
            fetch.problem = "disk_budget cannot hold what the shared tier has."
            return False
    fetch.keys.update(rows)
    return True
