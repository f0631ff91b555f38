"""Sending a saved branch to the shared tier: the pages that its entry lacks, then the entry."""

import collections
from collections.abc import Iterator

import numpy as np

from kvmem_core.cache.branch import Branch, continued
from kvmem_core.cache.keys import common_length, is_page, part_of
from kvmem_core.remote import entry as entries
from kvmem_core.remote import layout
from kvmem_core.remote.entry import MAX_BRANCHES, Entry
from kvmem_core.remote.layout import Shelf
from kvmem_core.store import page_file
from kvmem_core.store.store import Store

FILE_BYTES = 4 << 20


def upload(store: Store, shelf: Shelf, local: Branch, salt: str) -> bool:
    """False if the agent was erased meanwhile: the next try then knows whether to send it."""
    entry, deleted_at = shelf.read()
    if local.last_used <= deleted_at or any(_outdates(other, local) for other in entry.branches):
        return True
    before = entry.used_files()
    shelf.drop_bad_files(entry)
    branch, origins = entries.retag(local, shelf.model.base)
    shelf.bucket.put(_new_files(store, shelf, entry, branch, origins))

    kept = [b for b in entry.branches if b not in continued(entry.branches, branch.tokens)]
    kept.append(branch)
    entry.branches, entry.salt = _within_limit(kept), salt
    exists = store.branch(local.id) is not None
    if exists:
        shelf.bucket.put([(shelf.path(layout.ENTRY), entries.encode(entry))])
    if shelf.deleted_at() != deleted_at:
        shelf.bucket.delete(layout.contents(shelf.bucket, shelf.folder))
        return False
    if exists:
        for name, _ in before | entry.used_files():
            shelf.trouble.replaced(shelf.path(name))
        unused = {name for name, _ in before} - {name for name, _ in entry.used_files()}
        shelf.bucket.delete([shelf.path(name) for name in unused])
    return True


def _within_limit(branches: list[Branch]) -> list[Branch]:
    """Drop the oldest, but never the longest: side prompts must not push out the real history."""
    longest = max(branches, key=lambda branch: len(branch.tokens))
    rest = sorted((b for b in branches if b is not longest), key=lambda branch: -branch.last_used)
    return [branch for branch in branches if branch not in rest[MAX_BRANCHES - 1 :]]


def _outdates(other: Branch, branch: Branch) -> bool:
    """Another machine went on with the conversation while this upload waited."""
    goes_on = (
        other.salt == branch.salt and common_length(other.tokens, branch.tokens) >= branch.stem
    )
    return goes_on and other.last_used > branch.last_used and other.stem > branch.stem


def _new_files(
    store: Store, shelf: Shelf, entry: Entry, branch: Branch, origins: dict[bytes, bytes]
) -> Iterator[tuple[str, bytes]]:
    """Packs the pages afresh, and adds them to `entry`. How the disk has them plays no part."""
    new = sorted(branch.entries.keys() - entry.files.keys(), key=branch.entries.__getitem__)
    sizes = store.pages.sizes([origins[key] for key in new])
    kinds = collections.defaultdict(list)
    for key in new:
        if size := sizes.get(origins[key]):
            end = branch.entries[key]
            kinds[0 if is_page(key, end) else end, part_of(key), size].append(key)
    # Partial pages and states go first, since the next turn drops them from the disk.
    for (_, _, size), keys in sorted(kinds.items(), reverse=True):
        step = max(1, FILE_BYTES // size)
        for start in range(0, len(keys), step):
            wanted = keys[start : start + step]
            found = {origins[key]: np.empty(size, np.uint8) for key in wanted}
            missing, _ = store.pages.read(found)
            if some := [key for key in wanted if origins[key] not in missing]:
                rows = np.stack([found[origins[key]] for key in some])
                name, header = page_file.frame_rows(some, rows)
                entry.files |= dict.fromkeys(some, (name, len(header) + rows.nbytes))
                yield shelf.path(name), b"".join([header, rows.data])
