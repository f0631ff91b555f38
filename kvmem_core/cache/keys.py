"""Naming cached data by the tokens that produced it.

An id stands for a whole prefix. A key is an id and one more byte, its *part*: the index of a
group of layers, or `STATE`. It names that group's page which ends where the prefix ends, or the
recurrent state there.
"""

import hashlib
import json
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvmem_core.cache.spec import PAGE, CacheSpec

Tokens = NDArray[np.int32]
Entries = dict[bytes, int]  # key -> the position where its prefix ends

STATE = 255
ID_BYTES = 20
_IMAGE = b"i"  # ends the id of a prefix whose last page has image tokens


class Fence(NamedTuple):
    """The ids of prefixes that go past `position` cover `secret` too, so others cannot hit them."""

    position: int
    secret: str


Fences = tuple[Fence, ...]


def _digest(data: bytes, secrets: str = "") -> bytes:
    if secrets:
        data = _digest(data) + secrets.encode()
        return hashlib.blake2b(data, digest_size=ID_BYTES, person=b"fence").digest()
    return hashlib.blake2b(data, digest_size=ID_BYTES).digest()


def root_id(tag: str, namespace: str, salt: str) -> bytes:
    return _digest(json.dumps([tag, namespace, salt]).encode())


def key_of(prefix_id: bytes, part: int) -> bytes:
    return prefix_id + bytes([part])


def part_of(key: bytes) -> int:
    return key[-1]


def is_page(key: bytes, end: int) -> bool:
    """Full pages outlive their turn. Partial pages and states are soon replaced."""
    return part_of(key) != STATE and end % PAGE == 0


def has_image(tokens: Tokens) -> bool:
    """Whether any id is negative. For one page, this is many times faster than `min`."""
    return not _is_text(tokens.tobytes())


def _is_text(tokens: bytes) -> bool:
    return tokens[3::4].isascii()


def names_image(key: bytes) -> bool:
    """Whether a key's page has image tokens, which decides its form where no tokens are at hand."""
    return len(key) > ID_BYTES + 1


def image_pages(tokens: Tokens) -> int:
    return len(set(np.flatnonzero(tokens < 0) // PAGE))


def common_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    different = np.flatnonzero(a[:length] != b[:length])
    return int(different[0]) if len(different) else length


class Chain:
    """A growing run of tokens, and the ids of its prefixes."""

    def __init__(self, root: bytes, tokens: Tokens, fences: Fences = ()) -> None:
        self.fences = fences
        self._buffer = np.array(tokens, "<i4")
        self._length = len(tokens)
        self._ids = [root]  # of the prefixes that end on a page boundary
        self._page_keys: dict[int, list[bytes]] = {}  # by part. A turn asks for them several times.
        self._partial_ids: dict[int, bytes] = {}  # of the others that were asked for, by their end

    def __len__(self) -> int:
        return self._length

    @property
    def tokens(self) -> Tokens:
        return self._buffer[: self._length]

    def append(self, token: int) -> None:
        if self._length == len(self._buffer):
            self._buffer = np.concatenate([self._buffer, np.zeros(16 * PAGE, "<i4")])
        self._buffer[self._length] = token
        self._length += 1

    def id_at(self, end: int) -> bytes:
        if end in self._partial_ids:
            return self._partial_ids[end]
        page, rest = divmod(end, PAGE)
        ids = self._ids
        for start in range((len(ids) - 1) * PAGE, page * PAGE, PAGE):
            ids.append(self._extend(ids[-1], start, self._buffer[start : start + PAGE]))
        if not rest:
            return ids[page]
        self._partial_ids[end] = self._extend(ids[page], end - rest, self._buffer[end - rest : end])
        return self._partial_ids[end]

    def id_after(self, pages: int, tokens: Tokens) -> bytes:
        """The id of this chain's first pages followed by up to a page of other tokens."""
        return self._extend(self.id_at(pages * PAGE), pages * PAGE, tokens.astype("<i4"))

    def shared_length(self, other: "Chain") -> int:
        """Return the length of the longest prefix that has the same id in both chains."""
        if self._ids[0] != other._ids[0]:
            return 0
        apart = [fence.position for fence in set(self.fences) ^ set(other.fences)]
        return min([common_length(self.tokens, other.tokens), *apart])

    def borrow(self, other: "Chain") -> None:
        """Take the ids of the pages that both start with, so that only new ones are hashed."""
        pages = min(self.shared_length(other) // PAGE, len(other._ids) - 1)
        if pages >= len(self._ids):
            self._ids = other._ids[: pages + 1]
            self._page_keys = {part: keys[:pages] for part, keys in list(other._page_keys.items())}

    def key(self, part: int, end: int) -> bytes:
        return key_of(self.id_at(end), part)

    def page_keys(self, part: int, first: int, end: int) -> list[bytes]:
        """Return the keys of the full pages from number `first` up to `end`."""
        keys = self._page_keys.setdefault(part, [])
        if len(keys) < end:
            self.id_at(end * PAGE)
            suffix = key_of(b"", part)
            keys += [prefix_id + suffix for prefix_id in self._ids[len(keys) + 1 : end + 1]]
        return keys[first:end]

    def full_pages(self, spec: CacheSpec, position: int) -> Entries:
        """The full pages that a sequence at `position` holds."""
        pages: Entries = {}
        for part, group in enumerate(spec.groups):
            first = group.oldest_page(position)
            keys = self.page_keys(part, first, position // PAGE)
            pages.update(zip(keys, range((first + 1) * PAGE, position + 1, PAGE), strict=True))
        return pages

    def entries(self, spec: CacheSpec, position: int) -> Entries:
        """Return the keys of all the pages and the state that a resume at `position` needs."""
        parts = list(range(len(spec.groups))) if position % PAGE else []
        parts += [STATE] if spec.state and position else []
        rest = {self.key(part, position): position for part in parts}
        return self.full_pages(spec, position) | rest

    def _extend(self, prefix_id: bytes, start: int, tokens: Tokens) -> bytes:
        secrets = ""
        for fence in self.fences:
            if start <= fence.position < start + len(tokens):
                secrets += fence.secret
        data = tokens.tobytes()
        digest = _digest(prefix_id + data, secrets)
        return digest if _is_text(data) else digest + _IMAGE
