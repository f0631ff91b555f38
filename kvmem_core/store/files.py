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
from typing import Any

import numpy as np
import xxhash

from kvmem_core.cache.storage import Rows
from kvmem_core.store import disk

FORMAT_VERSION = 1
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
NAME = re.compile(r"[0-9a-f]{32}\.safetensors")

_ITEM_BYTES = {"U8": 1, "I32": 4}


class DamageError(Exception):
    """Stored bytes are not what was written."""


def encode_header(
    tensors: Mapping[str, tuple[str, Sequence[int]]], metadata: Mapping[str, str]
) -> bytes:
    """The start of a file whose tensors, each a dtype and a shape, follow in this order."""
    header: dict[str, Any] = {"__metadata__": {**metadata, "version": str(FORMAT_VERSION)}}
    offset = 0
    for name, (dtype, shape) in tensors.items():
        end = offset + math.prod(shape) * _ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return len(text).to_bytes(8, "little") + text


def read_header(descriptor: int) -> bytes:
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


def write_rows(folder: Path, keys: Sequence[bytes], rows: Rows) -> tuple[str, int]:
    """Returns the file's name and size."""
    rows = np.ascontiguousarray(rows)
    name, header = frame_rows(keys, rows)
    disk.write_whole(folder / name, [header, rows])
    return name, len(header) + rows.nbytes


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


def read_rows(folder: Path, name: str, wanted: Sequence[tuple[int, bytes]]) -> Rows:
    """Read rows, each given by its number and its key. Raises OSError or DamageError."""
    descriptor = os.open(folder / name, os.O_RDONLY)
    try:
        header = read_header(descriptor)
        if _name(header) != name:
            raise DamageError("its header has changed")
        parsed = json.loads(header[8:])
        count, width = parsed["rows"]["shape"]
        if os.fstat(descriptor).st_size != len(header) + count * width:
            raise DamageError("its length has changed")
        keys, checksums = (parsed["__metadata__"][field].split() for field in ("keys", "checksums"))
        rows = np.empty((len(wanted), width), np.uint8)
        for row, (number, key) in zip(rows, wanted, strict=True):
            if not 0 <= number < count or keys[number] != key.hex():
                raise DamageError("the catalog expects another page in it")
            whole = disk.read_into(descriptor, row, len(header) + number * width)
            if not whole or xxhash.xxh3_64_hexdigest(row.data) != checksums[number]:
                raise DamageError("a page fails its checksum")
        return rows
    finally:
        os.close(descriptor)


def _name(header: bytes) -> str:
    return f"{xxhash.xxh3_128_hexdigest(header)}.safetensors"
