"""Where an agent lies in the shared tier, and erasing it there.

    agents/AGENT/deleted                  when it was last erased
    agents/AGENT/MODEL/entry
    agents/AGENT/MODEL/HASH.safetensors

No file serves two agents. That stores a common prefix once for each, and in return erasing and
collecting garbage need no lock and no count of references across machines.
"""

import contextlib
import hashlib
import json
import time

from kvmem_core.cache.naming import Name
from kvmem_core.errors import DamageError, NewerFormatError
from kvmem_core.remote import entry as entries
from kvmem_core.remote.bucket import Bucket
from kvmem_core.remote.entry import Entry
from kvmem_core.remote.trouble import Trouble
from kvmem_core.store import manifest
from kvmem_core.store.models import ModelRecord

AGENTS = "agents"
DELETED = "deleted"
ENTRY = "entry"
_MARK_BYTES = 4096


def _digest(*texts: str) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:32]


def home_of(name: Name) -> str:
    return f"{AGENTS}/{name.digest}"


def deletion_time(mark: memoryview | None) -> float:
    with contextlib.suppress(DamageError, *manifest.MALFORMED):
        return manifest.real(entries.unseal(mark or b"")["time"])
    return 0.0


def contents(bucket: Bucket, folder: str) -> list[str]:
    """Entries first: in that order, a deletion leaves none that lacks its files."""
    paths = [path for path, _, _ in bucket.list(folder) if not path.endswith(DELETED)]
    return sorted(paths, key=lambda path: not path.endswith(ENTRY))


def erase(bucket: Bucket, name: Name) -> None:
    """The mark comes first. An upload on its way then either sees it, or is seen by the listing."""
    home = home_of(name)
    bucket.put([(f"{home}/{DELETED}", entries.seal({"time": time.time()}))])
    bucket.delete(contents(bucket, home))


class Shelf:
    """One agent's objects for one model."""

    def __init__(self, bucket: Bucket, trouble: Trouble, name: Name, model: ModelRecord) -> None:
        self.bucket = bucket
        self.trouble = trouble
        self.name = name
        self.model = model
        self.folder = f"{home_of(name)}/{_digest(model.base)}"
        self._mark = (f"{home_of(name)}/{DELETED}", _MARK_BYTES)

    def path(self, file: str) -> str:
        return f"{self.folder}/{file}"

    def url(self, file: str) -> str:
        return f"{self.bucket.url}/{self.path(file)}"

    def deleted_at(self) -> float:
        (mark,) = self.bucket.get([self._mark])
        return deletion_time(mark)

    def read(self) -> tuple[Entry, float]:
        """What this model can use of the entry, and when the agent was last erased.

        Raises NewerFormatError.
        """
        data, mark = self.bucket.get(
            [(self.path(ENTRY), entries.MAX_BYTES), self._mark], sized=False
        )
        entry = Entry(self.name, self.model)
        try:
            deleted_at = deletion_time(mark)
            found = entry if data is None else entries.decode(data)
            if found.name != self.name:
                raise DamageError("it is another agent's")
            if found.model.agrees_with(self.model):
                entry = found
        except DamageError as error:
            self.trouble.damage(self.url(ENTRY), error)
        except NewerFormatError as error:
            self.trouble.newer(self.url(ENTRY), error)
            raise
        entry.branches = [branch for branch in entry.branches if branch.last_used > deleted_at]
        alive = {key for branch in entry.branches for key in branch.entries}
        entry.files = {key: file for key, file in entry.files.items() if key in alive}
        return entry, deleted_at

    def drop_bad_files(self, entry: Entry) -> None:
        bad = {file for file in entry.used_files() if self.path(file[0]) in self.trouble.bad_files}
        entry.files = {key: file for key, file in entry.files.items() if file not in bad}
