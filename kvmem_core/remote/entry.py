"""An agent's entry for one model: its branches, and the file that holds each of their pages.

Two machines may give one model different tags, since their probes differ by rounding. So keys
here are rooted in the model's `base`, and each machine translates them to and from its own.
"""

import base64
import dataclasses
import json
import re
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import part_of
from kvmem_core.cache.naming import Name
from kvmem_core.errors import DamageError, NewerFormatError
from kvmem_core.store import manifest
from kvmem_core.store.manifest import real, require, whole
from kvmem_core.store.models import ModelRecord
from kvmem_core.store.page_file import NAME, VERSION

MAX_BYTES = 256 << 20
MAX_BRANCHES = 4  # an entry is written whole at each turn, and format 1 allows no more
_MAX_FILE_BYTES = 4 << 30
_CHECKSUM_BYTES = 16
_FIRST_LINE = re.compile(rb"kvmem-shared (\d{1,9})\n")

File = tuple[str, int]  # its name and size


@dataclass
class Entry:
    name: Name
    model: ModelRecord
    salt: str = ""  # the agent's own, from an import or a fork
    branches: list[Branch] = field(default_factory=list)
    files: dict[bytes, File] = field(default_factory=dict)  # by key

    def used_files(self) -> set[File]:
        return {
            self.files[k] for branch in self.branches for k in branch.entries if k in self.files
        }


def retag(branch: Branch, tag: str) -> tuple[Branch, dict[bytes, bytes]]:
    """The branch under another tag, and the old key for each of its new ones."""
    new = dataclasses.replace(branch, tag=tag, entries={})
    before, after, origins = branch.chain(), new.chain(), {}
    for key, end in branch.entries.items():
        # During a long save, a stored branch also holds keys of its next turn.
        if end <= len(before) and before.key(part_of(key), end) == key:
            new_key = after.key(part_of(key), end)
            new.entries[new_key], origins[new_key] = end, key
    return new, origins


def seal(value: Any, version: int = VERSION) -> bytes:
    """Every format keeps the first line and the checksum, which tell a newer one from damage."""
    data = b"kvmem-shared %d\n" % version + zlib.compress(json.dumps(value).encode(), 1)
    return data + xxhash.xxh3_128_digest(data)


def unseal(data: bytes | memoryview) -> Any:
    body, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    if xxhash.xxh3_128_digest(body) != checksum or not (line := _FIRST_LINE.match(body)):
        raise DamageError("it fails its checksum")
    if (version := int(line[1])) > VERSION:
        raise NewerFormatError(f"it has format {version}, and this kvmem reads {VERSION}")
    try:
        return json.loads(zlib.decompressobj().decompress(body[line.end() :], MAX_BYTES))
    except (zlib.error, *manifest.MALFORMED) as error:
        raise DamageError("it holds no JSON") from error


def encode(entry: Entry) -> bytes:
    numbers = {file: number for number, file in enumerate(sorted(entry.used_files()))}
    branches = [
        manifest.describe(branch)
        | {
            "salt": branch.salt,
            "last_used": branch.last_used,
            "tokens": base64.b64encode(branch.tokens.astype("<i4").tobytes()).decode(),
            "entries": [
                [part_of(key), end, numbers[entry.files[key]]]
                for key, end in branch.entries.items()
                if key in entry.files
            ],
        }
        for branch in entry.branches
    ]
    fields = {"name": entry.name, "model": vars(entry.model), "salt": entry.salt}
    return seal(fields | {"files": list(numbers), "branches": branches})


def decode(data: bytes | memoryview) -> Entry:
    """Raises DamageError or NewerFormatError."""
    stored = unseal(data)
    try:
        name = Name(*stored["name"])
        require(all(isinstance(part, str) for part in name))
        entry = Entry(name, manifest.read_model(stored["model"]), _salt(stored["salt"]))
        files = [(name, whole(size, 1, _MAX_FILE_BYTES)) for name, size in stored["files"]]
        require(all(NAME.fullmatch(name) for name, _ in files))
        require(len(stored["branches"]) <= MAX_BRANCHES)
        for branch in stored["branches"]:
            _add_branch(entry, branch, files)
    except manifest.MALFORMED as error:
        raise DamageError("it is not an agent's entry") from error
    return entry


def _salt(value: Any) -> str:
    require(re.fullmatch("[0-9a-f]{0,64}", value))
    return value


def _add_branch(entry: Entry, stored: Any, files: list[File]) -> None:
    tokens = np.frombuffer(base64.b64decode(stored["tokens"], validate=True), "<i4")
    branch = dataclasses.replace(
        manifest.read_branch(stored, tokens),
        name=entry.name,
        tag=entry.model.base,
        salt=_salt(stored["salt"]),
        last_used=real(stored["last_used"]),
    )
    chain = branch.chain()
    for part, end, number in stored["entries"]:
        key = chain.key(whole(part, 0, 255), whole(end, 1, len(tokens)))
        branch.entries[key] = end
        entry.files[key] = files[whole(number, 0, len(files) - 1)]
    entry.branches.append(branch)
