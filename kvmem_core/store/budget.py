"""Keeping the folder within its budget, and choosing what to evict."""

import contextlib
import shutil
import time
from sqlite3 import Connection

from kvmem_core.cache.keys import is_page
from kvmem_core.config import format_size
from kvmem_core.errors import StorageError
from kvmem_core.store import branches, catalog, placement, responses
from kvmem_core.store.folder import Folder
from kvmem_core.store.journal import StoredBranch
from kvmem_core.store.pages import StoredPages

_CATALOG_GROWTH = 64 << 10  # room left for the commit that follows a write
_LEFT_FREE = 4 << 30  # on the user's disk

# Branches that were never resumed go first. But once they are this few, a branch that has been
# idle this much longer goes instead, or a full disk would never admit a new conversation.
_NEWCOMERS_SHARE = 1 / 8
_IDLE_SECONDS = 600

_EVICTABLE = """id IS NOT :spare AND (agent NOT IN pins OR :crowded AND id NOT IN (
    (SELECT id FROM branches WHERE agent = b.agent ORDER BY last_used DESC),
    (SELECT id FROM branches WHERE agent = b.agent ORDER BY length DESC)))"""
_RESPONSES_IMAGES = """SELECT total(size) FROM images WHERE (agent, digest) IN
    (SELECT r.agent, digest FROM image_refs r JOIN responses ON key = owner)"""
_RESPONSES = f"SELECT bytes + ({_RESPONSES_IMAGES}) FROM usage WHERE kind = 'responses'"
_PINNED_RESPONSES = f"""SELECT total(size) + ({_RESPONSES_IMAGES} AND agent IN pins)
    FROM responses WHERE agent IN pins"""
_PINNED_BYTES = """SELECT (SELECT total(size) FROM responses WHERE agent IN pins)
    + (SELECT total(size) FROM images WHERE agent IN pins)
    + (SELECT total(size) FROM branches WHERE agent IN pins)
    + (SELECT total(row_bytes) FROM pages JOIN files ON files.number = file WHERE key IN
        (SELECT key FROM refs WHERE branch IN (SELECT number FROM branches WHERE agent IN pins)))"""


class Budget:
    """Pins and stored responses may each keep half of it, so that neither stops all saving."""

    def __init__(self, folder: Folder, pages: StoredPages, size: int) -> None:
        self._folder = folder
        self._pages = pages
        self.size = size
        self._sizes_checked = False

    def usage(self) -> int:
        files = self._folder.query(_value, "SELECT total(bytes) FROM usage")
        return int(files) + self._folder.database.size()

    def limit(self, usage: int) -> int:
        """Return the budget, or less if it would leave the user's disk too little."""
        if not self._folder.path:
            return self.size
        reachable = usage + shutil.disk_usage(self._folder.path).free
        return min(self.size, reachable - min(_LEFT_FREE, reachable // 2))

    def shortage(self) -> str:
        """Say why something did not fit."""
        limit = self.limit(self.usage())
        cause = f"disk_budget ({format_size(self.size)}) is too small"
        if limit < self.size:
            cause = f"the disk has room for a cache of only {format_size(limit)}"
        if pinned := self._folder.query(_value, _PINNED_BYTES):
            cause += f", and pinned agents hold {format_size(pinned)}"
        return cause

    def make_room(self, size: int, spare: StoredBranch | None = None) -> bool:
        """Evict, from any model, until `size` more bytes of cache fit. `spare` keeps its pages.

        Here and below, the caller holds the folder's lock.
        """
        return self._make_room(size, spare, responses_share=1 / 2)

    def make_room_for_response(self, size: int, agent: str) -> bool:
        if self._folder.query(catalog.has_agent, agent, ["pins"]):
            pinned = self._folder.query(_value, _PINNED_RESPONSES)
            if pinned + size > self.limit(self.usage()) / 2:
                return False
        return self._make_room(size, None, responses_share=0)

    def tidy(self, saved: StoredBranch) -> None:
        """Merge a branch's small files, drop dead rows, and get back within the budget."""
        full_pages = [key for key, end in saved.branch.entries.items() if is_page(key, end)]
        for files in self._folder.query(placement.mergeable_files, full_pages):
            usage = self.usage()
            # A merge holds its pages twice for a moment.
            if usage + sum(files.values()) + _CATALOG_GROWTH <= self.limit(usage):
                self._pages.merge(files)
        self._pages.compact(any_waste=False)
        if not self.make_room(0, spare=saved):
            self.make_room(0)

    def _make_room(self, size: int, spare: StoredBranch | None, responses_share: float) -> bool:
        folder = self._folder
        usage = self.usage()
        limit = self.limit(usage)
        room = limit - size - (_CATALOG_GROWTH if size else 0)
        if usage <= room or room < 0:
            return usage <= room
        if not self._sizes_checked:  # one wrong size in the catalog could evict everything
            folder.recheck()
            self._sizes_checked = True
        # A full disk refuses the steps that are suppressed here, and evicting must go on.
        if spare:  # it may share pages with a victim
            with contextlib.suppress(StorageError, OSError):
                folder.change(branches.reserve, folder.files, spare)
        while True:
            with contextlib.suppress(StorageError):
                folder.database.shrink()
            if self.usage() <= room:
                return True
            freed = folder.change(self._evict_branch, limit, spare.branch.id if spare else None)
            with contextlib.suppress(StorageError, OSError):
                freed |= self._pages.compact(any_waste=not freed)
            if not freed and not folder.change(self._evict_response, responses_share * limit):
                return False

    def _evict_branch(self, sql: Connection, limit: int, spare: str | None) -> bool:
        crowded = _value(sql, _PINNED_BYTES) > limit / 2
        if not (victim := _next_victim(sql, {"spare": spare, "crowded": crowded})):
            return False
        number, id, agent, _ = victim
        # Its last message is remembered, to explain its next miss.
        sql.execute(
            "INSERT OR REPLACE INTO evicted SELECT digest, ?, ? FROM digests "
            "WHERE branch = ? ORDER BY depth DESC LIMIT 1",
            (agent, time.time(), number),
        )
        remembered = max(256, min(self.size >> 14, 16384))
        if _value(sql, "SELECT count(*) FROM evicted") > remembered:
            oldest = "SELECT digest FROM evicted ORDER BY time LIMIT ?"
            sql.execute(f"DELETE FROM evicted WHERE digest IN ({oldest})", (remembered // 4,))
        branches.remove(sql, self._folder.files, agent, [id])
        return True

    def _evict_response(self, sql: Connection, kept_bytes: float) -> bool:
        if _value(sql, _RESPONSES) <= kept_bytes:
            return False
        query = "SELECT key FROM responses WHERE visible AND agent NOT IN pins ORDER BY time"
        if oldest := sql.execute(query).fetchone():
            responses.remove(sql, self._folder.files, oldest[0])
        return bool(oldest)


def _next_victim(sql: Connection, values: dict[str, object]) -> tuple[int, str, str, float] | None:
    query = f"SELECT number, id, agent, last_used FROM branches b WHERE {_EVICTABLE}"
    oldest = sql.execute(f"{query} ORDER BY last_used LIMIT 1", values).fetchone()
    newcomer = sql.execute(f"{query} AND NOT resumed ORDER BY last_used LIMIT 1", values).fetchone()
    if not newcomer:
        return oldest
    if oldest[3] < newcomer[3] - _IDLE_SECONDS:
        newcomers = _value(sql, "SELECT count(*) FROM branches WHERE NOT resumed")
        if newcomers <= _NEWCOMERS_SHARE * _value(sql, "SELECT count(*) FROM branches"):
            return oldest
    return newcomer


def _value(sql: Connection, query: str) -> float:
    return float(sql.execute(query).fetchone()[0])
