"""Cleaning the shared tier while other machines write to it."""

import collections
import math
import re

from kvmem_core.errors import DamageError, NewerFormatError
from kvmem_core.remote import entry as entries
from kvmem_core.remote.bucket import Bucket
from kvmem_core.remote.layout import AGENTS, DELETED, ENTRY, deletion_time
from kvmem_core.store.page_file import NAME

DAY = 86400.0
GRACE_SECONDS = 3600.0  # a younger file may belong to an upload whose entry is still to come
MARK_SECONDS = 30 * DAY  # a machine that was away for longer can bring an erased agent back

_OURS = re.compile(rf"{AGENTS}/[0-9a-f]{{32}}/({DELETED}|[0-9a-f]{{32}}/({ENTRY}|{NAME.pattern}))")

Listing = dict[str, tuple[int, float]]  # by name: the size, and the time of writing


def collect(bucket: Bucket, now: float, unused_days: float | None = None) -> int:
    """Returns the bytes freed. `now` is the store's own time, so no machine's clock matters."""
    folders: dict[str, Listing] = collections.defaultdict(dict)
    for path, size, written in bucket.list(AGENTS):
        if _OURS.fullmatch(path):
            folder, _, name = path.rpartition("/")
            folders[folder][name] = (size, written)
    expiry = -math.inf if unused_days is None else now - unused_days * DAY
    freed = 0
    # Deepest first, so that a mark outlasts what it condemns.
    for folder, listing in sorted(folders.items(), key=lambda item: -len(item[0])):
        try:
            dead = _dead(bucket, folder, listing, now, expiry)
        except NewerFormatError:
            continue
        # A writer may have sent one of them again since the listing. S3 lists whole seconds.
        written_now = {name: bucket.written_at(f"{folder}/{name}") for name in dead}
        dead = [name for name, at in written_now.items() if at and at < listing[name][1] + 1]
        if ENTRY not in written_now or ENTRY in dead:
            bucket.delete([f"{folder}/{name}" for name in dead])
            freed += sum(listing[name][0] for name in dead)
    return freed


def _dead(bucket: Bucket, folder: str, listing: Listing, now: float, expiry: float) -> list[str]:
    if DELETED in listing:
        (mark,) = bucket.get([(f"{folder}/{DELETED}", entries.MAX_BYTES)], sized=False)
        deletion_time(mark)  # raises if a newer kvmem wrote it
        return [DELETED] if listing[DELETED][1] < now - MARK_SECONDS else []
    paths = (f"{folder}/{ENTRY}", f"{folder.rpartition('/')[0]}/{DELETED}")
    data, mark = bucket.get([(path, entries.MAX_BYTES) for path in paths], sized=False)
    used: set[str] = set()
    dead = []
    try:
        if data is not None:
            entry = entries.decode(data)
            used = {name for name, _ in entry.used_files()}
            erased = all(branch.last_used <= deletion_time(mark) for branch in entry.branches)
            if ENTRY in listing and (erased or listing[ENTRY][1] < expiry):
                dead = [ENTRY, *(used & listing.keys())]
            used.add(ENTRY)
    except DamageError:
        pass  # it names nothing, and goes once it is old enough
    old = [name for name, (_, written) in listing.items() if written < now - GRACE_SECONDS]
    return dead + [name for name in old if name not in used]
