"""Page files: immutable safetensors files of equal rows, named by their checksum.

The header lists each row's key and checksum, and the name is the header's checksum. So a row
can be read and verified alone, and no catalog, however damaged, can make a key give other bytes.
The framing is done here because the safetensors library neither syncs nor reads into a buffer.
"""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from kvmem_core.cache.storage import Rows
from kvmem_core.errors import DamageError
from kvmem_core.store import disk

VERSION = 1  # of page files, exports and the shared tier's entries
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
NAME = re.compile(r"[0-9a-f]{32}\.safetensors")

_ITEM_BYTES = {"U8": 1, "I32": 4}


class Header(NamedTuple):
    name: str
    keys: list[bytes]
    checksums: list[str]
    row_bytes: int
    start: int  # of the first row

    @property
    def size(self) -> int:
        return self.start + len(self.keys) * self.row_bytes


def encode_header(
    tensors: Mapping[str, tuple[str, Sequence[int]]], metadata: Mapping[str, str]
) -> bytes:
    """The start of a file whose tensors, each a dtype and a shape, follow in this order."""
    header: dict[str, Any] = {"__metadata__": {**metadata, "version": str(VERSION)}}
    offset = 0
    for name, (dtype, shape) in tensors.items():
        end = offset + math.prod(shape) * _ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return len(text).to_bytes(8, "little") + text


def read_header_bytes(descriptor: int) -> bytes:
    length = int.from_bytes(os.pread(descriptor, 8, 0), "little")
    if not 0 < length <= min(MAX_HEADER_BYTES, os.fstat(descriptor).st_size - 8):
        raise DamageError("it has no safetensors header")
    return os.pread(descriptor, length + 8, 0)


def size_bound(rows: Rows) -> int:
    return rows.nbytes + 64 * len(rows) + 320


def frame_rows(keys: Sequence[bytes], rows: Rows) -> tuple[str, bytes]:
    """The name and the header of the file of these rows."""
    metadata = {
        "format": "kvmem-pages",
        "keys": " ".join(key.hex() for key in keys),
        "checksums": " ".join(xxhash.xxh3_64_hexdigest(row.data) for row in rows),
    }
    header = encode_header({"rows": ("U8", rows.shape)}, metadata)
    return _name(header), header


def write(folder: Path, keys: Sequence[bytes], rows: Rows) -> Header:
    """The caller syncs the folder."""
    rows = np.ascontiguousarray(rows)
    name, header = frame_rows(keys, rows)
    disk.write_whole(folder / name, [header, rows])
    return Header(name, list(keys), [], rows.shape[1], len(header))


def parse_rows(name: str, data: memoryview) -> dict[bytes, Rows]:
    """Each row of a whole file, by its key. Raises DamageError."""
    start = 8 + int.from_bytes(data[:8], "little")
    try:
        header = json.loads(bytes(data[8:start]))
        keys = [bytes.fromhex(key) for key in header["__metadata__"]["keys"].split()]
        rows = np.frombuffer(data[start:], np.uint8).reshape(len(keys), -1)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DamageError("it is not a page file") from error
    if frame_rows(keys, rows) != (name, data[:start]):
        raise DamageError("it fails its checksum")
    return dict(zip(keys, rows, strict=True))


def read_header(path: Path) -> Header:
    """Read and verify a file's header. Raises OSError or DamageError."""
    with open(path, "rb", buffering=0) as file:
        return _verified_header(file.fileno(), path.name)


def read_into(path: Path, rows: Mapping[bytes, Rows]) -> set[bytes]:
    """Fill each key's row, and return the keys that fail. Raises OSError or DamageError."""
    bad = set(rows)
    with open(path, "rb", buffering=0) as file:
        header = _verified_header(file.fileno(), path.name)
        for number, key in enumerate(header.keys):
            if key in rows and _read_row(file.fileno(), header, number, rows[key]):
                bad.discard(key)
    return bad


def _verified_header(descriptor: int, name: str) -> Header:
    data = read_header_bytes(descriptor)
    if _name(data) != name:
        raise DamageError("its header has changed")
    parsed = json.loads(data[8:])
    keys, checksums = (parsed["__metadata__"][field].split() for field in ("keys", "checksums"))
    row_bytes = parsed["rows"]["shape"][1]
    return Header(name, list(map(bytes.fromhex, keys)), checksums, row_bytes, len(data))


def _read_row(descriptor: int, header: Header, number: int, row: Rows) -> bool:
    whole = disk.read_into(descriptor, row, header.start + number * header.row_bytes)
    return whole and xxhash.xxh3_64_hexdigest(row.data) == header.checksums[number]


def _name(header: bytes) -> str:
    return f"{xxhash.xxh3_128_hexdigest(header)}.safetensors"
