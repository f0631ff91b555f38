"""The pages of one running sequence.

Invariant: the first `length` tokens of the chain are in the cache, and the rest are still to be
computed. Each group's table runs from its `first` page to the page of the last cached token.
Every page in it is published and immutable, except an open last page.
"""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from kvmem_core.cache.keys import (
    STATE,
    Chain,
    Entries,
    Tokens,
    common_length,
    has_image,
    image_pages,
    part_of,
)
from kvmem_core.cache.pages import Pages, Seal
from kvmem_core.cache.pool import ALLOCATION_ERRORS, Demand, Page, Pool
from kvmem_core.cache.prefix import Hit
from kvmem_core.cache.spec import PAGE, CacheSpec, GroupSpec

# Closer than this to an older checkpoint, a new one saves less than it costs.
CHECKPOINT_GAP = 8


def peak_bytes(
    spec: CacheSpec, tokens: int, chunk: int, checkpoints: int = 0, images: int = 0
) -> int:
    """Return the most that a sequence holds on its way to this length, in chunks of this size.

    `images` is the number of its pages that have image tokens.
    """
    pages = -(-tokens // PAGE)
    in_chunk = min(pages, chunk // PAGE)
    total = spec.state_bytes * (2 + checkpoints)
    for group in spec.groups:
        held = pages
        if group.window:
            held = min(pages, (group.window // PAGE + 2) * (1 + checkpoints) + in_chunk)
        # The open page starts as a copy of a stored partial page, which is held meanwhile.
        exact = 1 + (checkpoints if spec.state else 0)
        if group.bits == 16:
            total += (held + exact) * group.exact_bytes
        else:
            total += (held - 1) * group.packed_bytes
            total += (exact + min(pages, in_chunk + 1)) * group.exact_bytes
            if not group.is_packed(1, has_image=True):
                total += min(images, held) * (group.exact_bytes - group.packed_bytes)
    return total


class CachedSequence:
    def __init__(self, pages: Pages, chain: Chain) -> None:
        self.chain = chain
        self.length = 0
        self.checkpoints: set[int] = set()
        self._pages = pages
        self._spec = pages.spec
        self._first = [0] * len(self._spec.groups)
        self._tables: list[list[Page]] = [[] for _ in self._spec.groups]
        self._slots: list[NDArray[np.int32]] | None = None  # the block tables, if they are current
        self._moves = 0  # the pools' count of moves when the block tables were built
        self.state: Page | None = None
        self._borrowed: dict[int, Page] = {}  # by part: stored pages to copy before writing
        self._kept: list[Page] = []  # for checkpoints, until a branch takes them over
        self._planned: list[int] = []  # checkpoints that are still to be taken
        self._wanted: Entries = {}  # the pages that the checkpoints need

    @property
    def remaining(self) -> int:
        return len(self.chain) - self.length

    def held(self) -> Iterator[Page]:
        for table in self._tables:
            yield from table
        yield from self._borrowed.values()
        yield from self._kept
        if self.state:
            yield self.state

    def release(self) -> None:
        self._pages.release(list(self.held()))
        self._tables = []
        self._borrowed = {}
        self._kept = []
        self.state = None

    def resume(self, hit: Hit, pages: Mapping[bytes, Page]) -> None:
        """Take over one reference to each of the hit's pages."""
        self.length = hit.position
        self._first = [group.oldest_page(hit.position) for group in self._spec.groups]
        for key, end in hit.entries.items():
            part = part_of(key)
            if part == STATE or end % PAGE or end > hit.position:
                self._borrowed[part] = pages[key]
            else:
                self._tables[part].append(pages[key])
        if hit.position and not self._spec.rewinds:
            self.checkpoints.add(hit.position if self._spec.state else _aligned(hit.position))

    def aim_for(self, positions: Sequence[int]) -> None:
        """Plan checkpoints at these positions.

        A recurrent model copies its state there. A model with sliding windows keeps their pages.
        """
        if self._spec.state:
            last = self.length or -CHECKPOINT_GAP
            for position in sorted(positions):
                if position - last > CHECKPOINT_GAP:
                    self._planned.append(position)
                    last = position
        else:
            aligned = set(map(_aligned, positions))
            self._planned = sorted(position for position in aligned if position > self.length)
        for position in {*self._planned, *self.checkpoints}:
            self._wanted |= self.chain.full_pages(self._spec, position)

    def next_chunk(self, size: int) -> int:
        """Return the length of the next prefill chunk, which no other sequence affects."""
        end = min(len(self.chain), _aligned(self.length) + size)
        if self._spec.state and self._planned:
            end = min(end, self._planned[0])
        return end - self.length

    def demand(self, count: int) -> Demand:
        """Return the free slots that computing `count` more tokens takes."""
        demand: Demand = collections.Counter()
        end = self.length + count
        for part, group in enumerate(self._spec.groups):
            have = self._first[part] + len(self._tables[part])
            demand[self._pages.exact[part]] = -(-end // PAGE) - have
            sealed = range(self.length // PAGE, end // PAGE)
            demand[self._pages.packed[part]] = sum(self._is_packed(group, n) for n in sealed)
        if self._spec.state:
            demand[self._pages.states] = 0 if self.state else 1
            if end in self._planned:
                demand.update(self._checkpoint_demand(end))
        return demand

    def prepare(self, count: int) -> None:
        """Get writable pages for `count` more tokens."""
        for part, table in enumerate(self._tables):
            while (self._first[part] + len(table)) * PAGE < self.length + count:
                table.append(self._writable(self._pages.exact[part], part))
                self._slots = None
        if self._spec.state and self.state is None:
            self.state = self._writable(self._pages.states, STATE)

    def block_tables(self, start: int) -> list[NDArray[np.int32]]:
        """Return each group's slots, as a `Span` from `start` has them."""
        if self._slots is None or self._moves != self._pages.moves:
            self._moves = self._pages.moves
            self._slots = [
                np.array([~p.slot if p.pool is exact else p.slot for p in table], np.int32)
                for table, exact in zip(self._tables, self._pages.exact, strict=True)
            ]
        tables = zip(self._spec.groups, self._first, self._slots, strict=True)
        return [slots[group.first_page(start) - first :] for group, first, slots in tables]

    def worth_prefilling(self, history: Tokens) -> bool:
        """Whether the next turn would compute more of `history` than the end of a reply."""
        common = common_length(history, self.chain.tokens[: self.length])
        if common < self.length:
            if self._spec.state:
                common = 0
            elif common // PAGE < self.length // PAGE:
                common = _aligned(common)
        peak = peak_bytes(self._spec, len(history), PAGE, images=image_pages(history))
        return peak <= self._pages.budget and len(history) - common > CHECKPOINT_GAP

    def advance(self, count: int) -> list[Seal]:
        """Keep `count` of the tokens that were fed. Any others leave no trace.

        Returns the pages that filled up. Pass them to `Pages.seal` before the next step.
        """
        filled = range(self.length // PAGE, (self.length + count) // PAGE)
        self.length += count
        for first, table in zip(self._first, self._tables, strict=True):
            while (first + len(table) - 1) * PAGE >= self.length:  # it holds only rejected tokens
                self._pages.release([table.pop()])
                self._slots = None
        seals = []
        if filled:
            for part in range(len(self._spec.groups)):
                seals += self._publish_full_pages(part, filled)
                self._slide_window(part)
            self._slots = None
        while self._planned and self._planned[0] <= self.length:
            position = self._planned.pop(0)
            with contextlib.suppress(*ALLOCATION_ERRORS):  # a reply matters more than a checkpoint
                if self._spec.state:
                    self._checkpoint()
                self.checkpoints.add(position)
        return seals

    def finish(self) -> None:
        """Publish the open pages and the state. Nothing more may be computed."""
        if self.length % PAGE:
            for part, table in enumerate(self._tables):
                if part not in self._borrowed:
                    index = self.length // PAGE - self._first[part]
                    key = self.chain.key(part, self.length)
                    table[index] = self._pages.publish(table[index], key)
        if self.state and self.length:
            # A backend may keep a running state in its batch. A copy onto itself writes it back.
            self.state.pool.storage.copy([self.state.slot], [self.state.slot])
            self.state = self._pages.publish(self.state, self.chain.key(STATE, self.length))

    def _publish_full_pages(self, part: int, numbers: range) -> list[Seal]:
        """Give these pages their keys, and return those that are to be quantized."""
        group = self._spec.groups[part]
        table = self._tables[part]
        seals = []
        for number in numbers:
            key = self.chain.key(part, (number + 1) * PAGE)
            if number < group.oldest_page(self.length) and key not in self._wanted:
                continue  # it has left the window already
            index = number - self._first[part]
            page = table[index]
            if self._is_packed(group, number):
                packed = self._pages.packed[part].take()
                seals.append(Seal(part, page, self._pages.hold(packed)))
                page = packed
            table[index] = self._pages.publish(page, key)
        return seals

    def _is_packed(self, group: GroupSpec, page: int) -> bool:
        return group.is_packed(page, has_image(self.chain.tokens[page * PAGE : (page + 1) * PAGE]))

    def _slide_window(self, part: int) -> None:
        """Let go of the pages before the window, except those that a checkpoint needs."""
        oldest = self._spec.groups[part].oldest_page(self.length)
        table = self._tables[part]
        count = oldest - self._first[part]
        for page in table[:count]:
            if page.key in self._wanted:
                self._kept.append(page)
            else:
                self._pages.release([page])
        self._tables[part] = table[count:]
        self._first[part] = oldest

    def _checkpoint_demand(self, position: int) -> list[Pool]:
        return [self._pages.states, *(self._pages.exact if position % PAGE else [])]

    def _checkpoint(self) -> None:
        assert self.state
        live = {STATE: self.state}
        if self.length % PAGE:
            live |= {part: table[-1] for part, table in enumerate(self._tables)}
        for part, page in live.items():
            key = self.chain.key(part, self.length)
            self._kept.append(self._pages.publish(_copy_of(page), key))

    def _writable(self, pool: Pool, part: int) -> Page:
        if part in self._borrowed:
            page = _copy_of(self._borrowed[part])  # which may fail, and be tried again
            self._pages.release([self._borrowed.pop(part)])
            return page
        return pool.take()


def _copy_of(page: Page) -> Page:
    copy = page.pool.take()
    try:
        page.pool.storage.copy([page.slot], [copy.slot])
    except BaseException:
        page.pool.give_back(copy)
        raise
    return copy


def _aligned(position: int) -> int:
    return position - position % PAGE
