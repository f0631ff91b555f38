"""The pools of one model: which pool an entry lives in, and what row it is on disk."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvmem_core.cache.keys import STATE, names_image, part_of
from kvmem_core.cache.pool import Page, Pool, PoolSet
from kvmem_core.cache.spec import PAGE, CacheSpec, GroupSpec
from kvmem_core.cache.storage import Allocate, GroupStorage, Rows, Storage, new_rows


class Seal(NamedTuple):
    """A full exact page of a group, and the packed page that it is to become."""

    part: int
    exact: Page
    packed: Page


class Pages(PoolSet):
    """`allocate` returns the kind of host memory that the pools read fastest, on any thread."""

    def __init__(
        self,
        spec: CacheSpec,
        groups: Sequence[GroupStorage],
        states: Storage,
        budget: int,
        allocate: Allocate = new_rows,
        spare_share: float = 0,
    ) -> None:
        self.spec = spec
        self.allocate = allocate
        self._groups = groups
        self.exact = [Pool(group.exact) for group in groups]
        self.packed = [Pool(group.packed) for group in groups]
        self.states = Pool(states)
        super().__init__([*self.exact, *self.packed, self.states], budget, spare_share)

    def seal(self, seals: Sequence[Seal]) -> None:
        """Quantize the pages, and release both of each pair. After an error, none keeps its key."""
        try:
            for part, group in enumerate(self._groups):
                own = [seal for seal in seals if seal.part == part]
                if own:
                    group.seal([seal.exact.slot for seal in own], [s.packed.slot for s in own])
        except BaseException:
            for seal in seals:
                self.unlist(seal.packed)
            raise
        finally:
            self.release(page for seal in seals for page in (seal.exact, seal.packed))

    def pool_of(self, key: bytes, end: int) -> Pool:
        part = part_of(key)
        if part == STATE:
            return self.states
        full = end % PAGE == 0 and self.spec.groups[part].is_packed(
            end // PAGE - 1, names_image(key)
        )
        return self.packed[part] if full else self.exact[part]

    def row_bytes(self, key: bytes, end: int) -> int:
        size = self.pool_of(key, end).page_bytes
        return size // PAGE * (end % PAGE) if self._partial(key, end) else size

    def to_disk(self, key: bytes, end: int, rows: Rows) -> Rows:
        """Cut a partial page to its tokens. The rest of its slot may hold another agent's data."""
        group = self._partial(key, end)
        return self._refit(group, rows, PAGE, end % PAGE) if group else rows

    def from_disk(self, key: bytes, end: int, rows: Rows) -> Rows:
        group = self._partial(key, end)
        return self._refit(group, rows, end % PAGE, PAGE) if group else rows

    def _refit(self, group: GroupSpec, row: Rows, before: int, after: int) -> Rows:
        """Cut an exact page to another number of tokens, or pad it with zeros."""
        result = self.allocate(1, group.exact_bytes // PAGE * after)
        kept = min(before, after)
        fields = zip(_by_field(group, row, before), _by_field(group, result, after), strict=True)
        for source, target in fields:
            target[:, :, :kept] = source[:, :, :kept]
            target[:, :, kept:] = 0
        return result

    def _partial(self, key: bytes, end: int) -> GroupSpec | None:
        """Return the group of a partial page, and None for a full page or a state."""
        return self.spec.groups[part_of(key)] if end % PAGE and part_of(key) != STATE else None


def _by_field(group: GroupSpec, row: Rows, tokens: int) -> Iterator[Rows]:
    """Keys, then values, each as `[layers, heads, tokens, bytes]`."""
    layers = row.reshape(group.layers, -1)
    start = 0
    for field in group.exact_fields:
        end = start + field.nbytes // PAGE * tokens
        yield layers[:, start:end].reshape(group.layers, group.kv_heads, tokens, -1)
        start = end
