"""The files that are not pages. But for images, each is lines of a checksum and a JSON value."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

import xxhash

from kvmem_core.errors import DamageError
from kvmem_core.store import disk

AGENTS = "agents"
MODELS = "models"
PIN = "pinned"
BRANCH = ".branch"
RESPONSE = ".response"
IMAGE = ".image"


def agent_path(agent: str, file: str = "") -> str:
    """`agent` is the digest of a name, so no name ever becomes a path."""
    return f"{AGENTS}/{agent}/{file}"


def seal(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    data = text.encode(errors="surrogatepass")
    return b"%s %s\n" % (xxhash.xxh3_64_hexdigest(data).encode(), data)


def unseal(line: bytes) -> Any:
    checksum, _, data = line[:-1].partition(b" ")
    if not line.endswith(b"\n") or checksum != xxhash.xxh3_64_hexdigest(data).encode():
        raise DamageError("it fails its checksum")
    return json.loads(data)


class DiskFiles:
    """Paths are relative to the cache folder. A write is durable when it returns."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def read(self, path: str, *, first_line: bool = False) -> bytes:
        """A missing file reads as empty."""
        try:
            with open(f"{self._root}/{path}", "rb") as file:
                return file.readline() if first_line else file.read()
        except FileNotFoundError:
            return b""

    def write(self, path: str, data: bytes, offset: int = 0) -> None:
        """Replace the file whole, or with an offset, everything from there on."""
        target = self._root / path
        if offset:
            disk.write_tail(target, data, offset)
            return
        if not target.parent.exists():
            target.parent.mkdir(0o700)
            disk.sync_folder(target.parent.parent)
        disk.write_whole(target, [data])
        disk.sync_folder(target.parent)

    def remove(self, path: str) -> None:
        """Remove a file, or a folder whose path ends in a slash."""
        target = self._root / path
        with contextlib.suppress(FileNotFoundError):
            if path.endswith("/"):
                shutil.rmtree(target)
            else:
                target.unlink()
            disk.sync_folder(target.parent)

    def sizes(self, folder: str) -> dict[str, int]:
        """Return the size of each file in a folder and below it."""
        found: dict[str, int] = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self._root / folder) as entries:
            for entry in entries:
                path = f"{folder.rstrip('/')}/{entry.name}"
                found |= self.sizes(path) if entry.is_dir() else {path: entry.stat().st_size}
        return found


class MemoryFiles:
    """The same for an engine with no disk, whose agents can still be forked and rebuilt."""

    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}

    def read(self, path: str, *, first_line: bool = False) -> bytes:
        data = self._files.get(path, b"")
        return data[: data.find(b"\n") + 1] if first_line else data

    def write(self, path: str, data: bytes, offset: int = 0) -> None:
        self._files[path] = self.read(path)[:offset] + data

    def remove(self, path: str) -> None:
        for name in self.sizes(path) if path.endswith("/") else [path]:
            self._files.pop(name, None)

    def sizes(self, folder: str) -> dict[str, int]:
        files = self._files.copy()  # another thread may be writing
        return {path: len(data) for path, data in files.items() if path.startswith(folder)}


TextFiles = DiskFiles | MemoryFiles
