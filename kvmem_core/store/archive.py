"""An agent as one safetensors file, to export and import. See docs/internals/storage.md."""

import contextlib
import dataclasses
import json
import math
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import is_page, part_of
from kvmem_core.cache.naming import Name
from kvmem_core.cache.storage import Rows
from kvmem_core.config import format_size
from kvmem_core.errors import DamageError, InvalidRequestError, StorageError, UnknownAgentError
from kvmem_core.options import check_name
from kvmem_core.store import disk, images, manifest, models, page_file
from kvmem_core.store.manifest import require, whole
from kvmem_core.store.pages import Batch
from kvmem_core.store.store import Save, Store

FORMAT = "kvmem-agent"
_CHECKSUM_BYTES = 16
_PIECE_BYTES = 64 << 20


def export(store: Store, name: Name, path: Path, tag: str | None = None) -> None:
    """Write the agent's branches under one model: `tag`, else the one that it used last."""
    if not store.path:
        raise StorageError("an export is made from the pages on disk, and there are none")
    with store.exclusive():  # so that no compaction moves the rows meanwhile
        if not (everything := store.branches(name)):
            raise UnknownAgentError.of(name)
        if not any(branch.tag == tag for branch in everything):
            tag = everything[-1].tag
        branches = [branch for branch in everything if branch.tag == tag]
        if not (model := store.model(branches[0].tag)):
            raise StorageError(f"the folder has lost the model of agent {name.agent!r}")
        sizes = store.pages.sizes([key for branch in branches for key in branch.entries])
        tensors: dict[int, list[bytes]] = {}  # row size -> keys
        rows = {}
        for key, size in sizes.items():
            keys = tensors.setdefault(size, [])
            rows[key] = (f"rows.{size}", len(keys))
            keys.append(key)
        described, payloads = images.take_out([_describe(branch, rows) for branch in branches])
        files = {digest: images.content(data) for digest, data in payloads.items()}
        contents = {
            "agent": name.agent,
            "model": vars(model),
            "branches": described,
        }
        header = page_file.encode_header(
            {f"tokens.{n}": ("I32", b.tokens.shape) for n, b in enumerate(branches)}
            | {f"rows.{size}": ("U8", (len(keys), size)) for size, keys in tensors.items()}
            | {f"image.{digest}": ("U8", (len(data),)) for digest, data in files.items()}
            | {"checksum": ("U8", (_CHECKSUM_BYTES,))},
            {"format": FORMAT, "manifest": json.dumps(contents)},
        )

        def body() -> Iterator[Any]:
            yield header
            yield from (branch.tokens for branch in branches)
            for size, keys in tensors.items():
                yield from _stored_rows(store, name, keys, size)
            yield from files.values()

        try:
            disk.write_whole(path, _with_checksum(body()))
            disk.sync_folder(path.absolute().parent)
        except OSError as error:
            raise StorageError(f"cannot write {path}: {error.strerror}") from error


def _stored_rows(store: Store, name: Name, keys: list[bytes], size: int) -> Iterator[Rows]:
    step = max(1, _PIECE_BYTES // size)
    for start in range(0, len(keys), step):
        some = keys[start : start + step]
        rows = np.empty((len(some), size), np.uint8)
        missing, _ = store.pages.read(dict(zip(some, rows, strict=True)))
        if missing:
            raise StorageError(f"agent {name.agent!r} has a damaged page; rebuild it first")
        yield rows


def _describe(branch: Branch, rows: dict[bytes, tuple[str, int]]) -> dict[str, Any]:
    places = [[part_of(key), end, *rows[key]] for key, end in branch.entries.items() if key in rows]
    return manifest.describe(branch) | {"entries": places}


def _with_checksum(pieces: Iterator[Any]) -> Iterator[Any]:
    checksum = xxhash.xxh3_128()
    for piece in pieces:
        checksum.update(piece)
        yield piece
    yield checksum.digest()


def import_(
    store: Store,
    path: Path,
    namespace: str,
    agent: str | None = None,
    expected: models.ModelRecord | None = None,
) -> Name:
    """Check the whole file, and then add its agent. Any failure leaves no agent behind."""
    with contextlib.ExitStack() as stack:
        try:
            archive = _Archive(stack.enter_context(open(path, "rb")).fileno())
        except OSError as error:
            raise StorageError(f"cannot read {path}: {error.strerror}") from error
        except DamageError as error:
            raise StorageError(f"{path} is damaged or not an exported agent: {error}") from error
        except manifest.MALFORMED as error:
            raise StorageError(f"{path} is not an exported agent: its header is wrong") from error
        if expected and not expected.agrees_with(archive.model):
            raise InvalidRequestError(
                f"{path} holds the cache of another model or kv_bits ({archive.model.name!r}); "
                f"this engine runs {expected.name!r}"
            )
        archive.model = expected or archive.model
        name = Name(namespace, agent or archive.agent)
        _add(store, archive, name)
        return name


def _add(store: Store, archive: "_Archive", name: Name) -> None:
    too_large = f"the disk budget cannot hold the import's {format_size(archive.size)}"
    if not store.path or archive.size > store.budget.size:
        raise StorageError(too_large)
    tag = store.find_tag(archive.model)
    # Nothing proves that the pages follow from the tokens, so they serve this agent alone.
    salt = secrets.token_hex(16)
    with store.creating(name):
        for branch, batches in archive.branches(name, tag, salt):
            save = Save(branch, archive.model, reason="Imported.", agent_salt=salt)
            for batch in batches:
                if not store.save(dataclasses.replace(save, batches=[batch], last=False)):
                    raise StorageError(too_large)
            store.save(save)


class _Archive:
    """An export whose checksum and structure have been checked."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.size = os.fstat(descriptor).st_size
        header = page_file.read_header_bytes(descriptor)
        self._start = len(header)
        # Parsing takes memory for each value. A real export has far more data than values.
        values = sum(map(header.count, (b",", b"[", b"{")))
        require(values <= 1_000_000 + (self.size - self._start) // 16)
        self._tensors = json.loads(header[8:])
        metadata = self._tensors.pop("__metadata__")
        require(metadata["format"] == FORMAT)
        if int(metadata["version"]) != page_file.VERSION:
            raise StorageError(f"the export has format {metadata['version']!r}; upgrade kvmem")
        self._verify()
        contents = json.loads(metadata["manifest"])
        self.agent = check_name("agent", contents["agent"])
        self.model = manifest.read_model(contents["model"])
        described = images.put_back(contents["branches"], self._image)
        self._branches = [self._branch(*pair) for pair in enumerate(described)]
        require(self._branches)

    def _verify(self) -> None:
        checksum, end = xxhash.xxh3_128(), self.size - _CHECKSUM_BYTES
        for offset in range(0, end, _PIECE_BYTES):
            checksum.update(os.pread(self._descriptor, min(_PIECE_BYTES, end - offset), offset))
        if checksum.digest() != os.pread(self._descriptor, _CHECKSUM_BYTES, end):
            raise DamageError("it fails its checksum")

    def _extent(self, tensor: str, item_bytes: int) -> tuple[int, list[int]]:
        shape = [whole(n, 1, self.size) for n in self._tensors[tensor]["shape"]]
        start, end = self._tensors[tensor]["data_offsets"]
        require(whole(end, 0, self.size - self._start) - start == math.prod(shape) * item_bytes)
        return self._start + whole(start, 0, end), shape

    def _image(self, digest: str) -> bytes:
        if f"image.{digest}" not in self._tensors:
            return b""  # the agent had lost it
        offset, (size,) = self._extent(f"image.{digest}", 1)
        return os.pread(self._descriptor, size, offset)

    def _branch(self, number: int, stored: dict[str, Any]) -> tuple[Branch, list[Any]]:
        """Return a branch that has no owner or keys yet, and the place of each of its rows."""
        offset, (length,) = self._extent(f"tokens.{number}", 4)
        tokens = np.frombuffer(os.pread(self._descriptor, 4 * length, offset), "<i4")
        for part, end, tensor, row in stored["entries"]:
            _, (count, _) = self._extent(tensor, 1)
            for value, low, high in [(part, 0, 255), (end, 1, length), (row, 0, count - 1)]:
                whole(value, low, high)
        return manifest.read_branch(stored, tokens), sorted(stored["entries"])

    def branches(self, name: Name, tag: str, salt: str) -> Iterator[tuple[Branch, Iterator[Batch]]]:
        """Each branch under new keys, with the rows that no earlier branch brought."""
        seen: set[bytes] = set()
        for bare, places in self._branches:
            branch = dataclasses.replace(bare, name=name, tag=tag, salt=salt, last_used=time.time())
            chain = branch.chain()
            groups: dict[tuple[str, int, int], list[tuple[bytes, int]]] = {}
            for part, end, tensor, row in places:
                key = chain.key(part, end)
                branch.entries[key] = end
                if key not in seen:
                    seen.add(key)
                    file = (tensor, part, 0 if is_page(key, end) else end)
                    groups.setdefault(file, []).append((key, row))
            yield branch, (b for file, rows in groups.items() for b in self._read(file[0], rows))

    def _read(self, tensor: str, wanted: Sequence[tuple[bytes, int]]) -> Iterator[Batch]:
        offset, (_, width) = self._extent(tensor, 1)
        step = max(1, _PIECE_BYTES // width)
        for start in range(0, len(wanted), step):
            some = wanted[start : start + step]
            rows = np.empty((len(some), width), np.uint8)
            for row, (_, number) in zip(rows, some, strict=True):
                if not disk.read_into(self._descriptor, row, offset + number * width):
                    raise StorageError("the export was cut short while it was being read")
            yield [key for key, _ in some], rows
