"""Two things that SQLite will not do with its file: wipe stale bytes, and read past damage.

Both follow SQLite's documented file format, for pages of 4096 bytes and `auto_vacuum`.
"""

import contextlib
import os
import struct
from collections.abc import Iterable, Iterator
from typing import Any

PAGE_BYTES = 4096
_MAGIC = b"SQLite format 3\0"
_FILE_HEADER, _LOG_HEADER, _FRAME_HEADER = 100, 32, 24
_INDEX_NODE, _TABLE_NODE, _INDEX_LEAF, _TABLE_LEAF = 2, 5, 10, 13
_TREE_PAGES = (b"\1", b"\5")  # in the pointer map: a root, and any other page of a b-tree
_VALUE_BYTES = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0)  # by serial type: NULL, integers, a real, 0 and 1
_MALFORMED = (ValueError, IndexError, struct.error)


def has_our_header(descriptor: int) -> bool:
    """Whether a file is a database with our page size, a write-ahead log and `auto_vacuum`."""
    header = os.pread(descriptor, _FILE_HEADER, 0)
    return header.startswith(_MAGIC + PAGE_BYTES.to_bytes(2) + b"\2\2") and any(header[52:56])


def logged_pages(log: bytes) -> set[int]:
    """Return the numbers of the pages that a write-ahead log changes."""
    return {number for number, _, _ in _frames(log)}


def wipe(descriptor: int, numbers: Iterable[int]) -> None:
    """Zero the unused middle of these pages. Nothing else may write to the file meanwhile.

    `secure_delete` zeroes a deleted row, but not the copy that was left when SQLite last moved
    the row within its page. One deleted conversation in fifty would stay readable.
    """
    span = _usable(os.pread(descriptor, _FILE_HEADER, 0)) // 5 + 1
    wiped = False
    for number in numbers:
        place = (number - 2) % span  # page 2, and every `span`th after it, maps those that follow
        if number < 2 or not place:
            continue
        entry = (number - place - 1) * PAGE_BYTES + 5 * (place - 1)
        if os.pread(descriptor, 1, entry) not in _TREE_PAGES:
            continue
        offset = (number - 1) * PAGE_BYTES
        page = os.pread(descriptor, PAGE_BYTES, offset)
        with contextlib.suppress(*_MALFORMED):  # cut off since, or damaged
            cells, start = _cell_offsets(page)
            end = min(int.from_bytes(page[5:7]), *cells, PAGE_BYTES)
            if page[start:end].strip(b"\0"):
                wiped = bool(os.pwrite(descriptor, bytes(end - start), offset + start))
    if wiped:
        os.fsync(descriptor)


def replay(file: bytes, log: bytes) -> bytearray:
    """Return a database file as it is with its log's commits applied."""
    image = bytearray(file)
    pending = {}
    for number, size, page in _frames(log):
        pending[number] = page
        if 0 < size * PAGE_BYTES <= len(file) + len(log):  # a commit, and the file's size after it
            image += bytes(max(0, size * PAGE_BYTES - len(image)))
            for done, data in pending.items():
                image[(done - 1) * PAGE_BYTES : done * PAGE_BYTES] = data
            del image[size * PAGE_BYTES :]
            pending.clear()
    return image


def rows(image: bytearray) -> Iterator[tuple[Any, ...]]:
    """Yield every row and index entry that can be read, of whichever table."""
    usable = _usable(image)
    for offset in range(PAGE_BYTES, len(image), PAGE_BYTES):  # page 1 holds only the schema
        page = image[offset : offset + PAGE_BYTES]
        # The byte that gives the page's kind may be the damaged one. A wrong guess yields no row
        # of ours. Zero starts an overflow page.
        kinds = (_TABLE_LEAF, _INDEX_LEAF, _INDEX_NODE) if page[0] else ()
        for kind in [kind for kind in kinds if (kind ^ page[0]).bit_count() <= 1]:
            page[0] = kind
            with contextlib.suppress(*_MALFORMED):
                for cell in _cell_offsets(page)[0]:
                    with contextlib.suppress(*_MALFORMED):
                        yield _row(image, page, cell, usable)


def _usable(header: bytes | bytearray) -> int:
    """Apple's SQLite keeps the end of each page for itself."""
    return PAGE_BYTES - (header[20] if len(header) > 20 and header.startswith(_MAGIC) else 0)


def _frames(log: bytes) -> Iterator[tuple[int, int, memoryview]]:
    step = _FRAME_HEADER + PAGE_BYTES
    for offset in range(_LOG_HEADER, len(log) - step + 1, step):
        number, size, salt = struct.unpack_from(">II8s", log, offset)
        if number and salt == log[16:24]:  # else it is left from an earlier log
            yield number, size, memoryview(log)[offset + _FRAME_HEADER : offset + step]


def _cell_offsets(page: bytes | bytearray) -> tuple[tuple[int, ...], int]:
    """Return where a b-tree page's cells start, and where that list ends."""
    if page[0] not in (_INDEX_NODE, _TABLE_NODE, _INDEX_LEAF, _TABLE_LEAF):
        raise ValueError("not a b-tree page")
    start, count = 8 if page[0] >= _INDEX_LEAF else 12, int.from_bytes(page[3:5])
    return struct.unpack_from(f">{count}H", page, start), start + 2 * count


def _varint(data: bytearray, at: int) -> tuple[int, int]:
    value = 0
    for end in range(at, at + 8):
        value = value << 7 | data[end] & 0x7F
        if data[end] < 0x80:
            return value, end + 1
    return value << 8 | data[at + 8], at + 9


def _row(image: bytearray, page: bytearray, at: int, usable: int) -> tuple[Any, ...]:
    size, at = _varint(page, at + 4 * (page[0] == _INDEX_NODE))
    rowid, most = None, (usable - 12) * 64 // 255 - 23
    if page[0] == _TABLE_LEAF:
        (rowid, at), most = _varint(page, at), usable - 35
    if size > len(image):
        raise ValueError("a row larger than its file")
    local = size
    if size > most:  # the rest lies in a chain of overflow pages
        least = (usable - 12) * 32 // 255 - 23
        local = least + (size - least) % (usable - 4)
        local = local if local <= most else least
    payload, link = page[at : at + local], page[at + local : at + local + 4]
    while len(payload) < size:
        offset = (int.from_bytes(link) - 1) * PAGE_BYTES
        if not 0 < offset < len(image) - 4:
            raise ValueError("a broken overflow chain")
        link = image[offset : offset + 4]
        payload += image[offset + 4 : offset + usable]
    first, *rest = _values(payload)
    return rowid if first is None else first, *rest  # an INTEGER PRIMARY KEY is stored as NULL


def _values(payload: bytearray) -> Iterator[Any]:
    header, at = _varint(payload, 0)
    end = header
    while at < header:
        kind, at = _varint(payload, at)
        size = (kind - 12) // 2 if kind >= 12 else _VALUE_BYTES[kind]
        data = bytes(payload[end : (end := end + size)])
        if kind >= 12:
            yield data.decode(errors="replace") if kind % 2 else data
        elif kind == 7:
            yield struct.unpack(">d", data)[0]
        else:
            yield {0: None, 8: 0, 9: 1}.get(kind, int.from_bytes(data, signed=True))
