"""Cuts a ragged batch into blocks for the kernel that reads pages in place (`src/paged.cu`)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.jit import Kernel, Launch, page_constants
from kvmem_core.backends.cuda.ordering import TOKEN_SHAPE
from kvmem_core.backends.shared.tables import SpanTable
from kvmem_core.cache.spec import PAGE, GroupSpec

_ROWS = 16
_ITEM_INTS = 12
_WAVES = 4  # where one wave cannot hold a batch, enough of them that the last matters little


def supports(spec: GroupSpec, device: Device) -> bool:
    widths = all(width % 16 == 0 and width <= 256 for width in (spec.key_dim, spec.value_dim))
    return widths and spec.dtype != "float32" and not spec.latent and device.mma


class _Cuts(NamedTuple):
    """How some tiles are split over blocks. It holds until one of them gains a page."""

    items: np.ndarray  # less what each gets from its tile
    tiles: np.ndarray  # of each item, but for the padding


@dataclass(frozen=True)
class BlockPlan:
    inputs: tuple[mx.array, mx.array]  # the table and the partials
    size: tuple[int, int]  # its blocks, and the length of its table


@lru_cache(maxsize=256)
def _cut(pages: tuple[int, ...], wave: int, warps: int, padded: bool) -> _Cuts:
    most = _split_size(pages, wave, warps)
    splits = [-(-count // most) for count in pages]
    # Long blocks first, so that short ones fill the end.
    order = sorted(range(len(pages)), key=lambda tile: -pages[tile] / splits[tile])
    items = sum(splits)
    size = wave << ((items - 1) // wave).bit_length() if padded else items
    table = np.zeros((size, _ITEM_INTS), np.int32)
    np.concatenate([_splits(pages[tile], splits[tile]) for tile in order], out=table[:items])
    table[:, 6] = table.size  # where the slots begin
    return _Cuts(table, np.repeat(order, [splits[tile] for tile in order]))


@lru_cache(maxsize=1024)
def _splits(pages: int, count: int) -> np.ndarray:
    """Return the items that share one tile's pages evenly."""
    edges = [pages * split // count for split in range(count + 1)]
    items = [(0, 0, 0, 0, *edges[n : n + 2], 0, n, count, 0, 0, 0) for n in range(count)]
    return np.array(items, np.int32)


def _split_size(pages: Sequence[int], wave: int, warps: int) -> int:
    """The most pages for one block: as few as fit all blocks in one wave, or else in `_WAVES`."""
    waves = 1 if 2 * len(pages) <= wave else _WAVES
    size = max(waves * warps, -(-sum(pages) // (waves * wave)))
    if 2 * len(pages) <= waves * wave:
        while sum([-(-count // size) for count in pages]) > waves * wave:
            size += 1 + size // 16
    return size


class Scalars(NamedTuple):
    scale: float
    has_sinks: int
    head_tokens: int


def _launches(
    kernel: Kernel,
    merge: Kernel,
    spec: GroupSpec,
    group: int,
    size: tuple[int, int],
    rows: int,
    scalars: Scalars,
    appends: bool,
) -> tuple[Launch, Launch]:
    blocks = size[0], 1, 1
    shape = rows, spec.kv_heads * group, spec.value_dim
    own = scalars.scale, scalars.head_tokens, int(appends)
    return (
        kernel.prepared(blocks, [TOKEN_SHAPE], mx.float32, own),
        merge.prepared(blocks, [shape], getattr(mx, spec.dtype), [scalars.has_sinks]),
    )


class PagedAttention:
    """For `group` query heads to each key head."""

    def __init__(self, spec: GroupSpec, device: Device, group: int) -> None:
        self._spec, self._group = spec, group
        self._partial_floats = _ROWS * (spec.padded_value_dim + 4)
        # These follow `Shared` in the source, which asserts that they are enough.
        group_bytes = (64 if spec.bits == 8 else 32) + 4
        staged = (spec.key_dim + spec.padded_value_dim) * group_bytes
        warp_bytes = -(-max(staged, 4 * self._partial_floats) // 128) * 128
        query_bytes = _ROWS * spec.key_dim * 2
        fits = device.blocks_in(query_bytes + 4 * warp_bytes)
        self._warps = 4 if fits else 2 if device.shared_bytes > 3 * warp_bytes else 1
        shared = query_bytes + self._warps * warp_bytes
        by_registers = {64: 4, 128: 3}.get(spec.padded_value_dim, 2)
        resident = min(by_registers, device.blocks_in(shared))
        self._wave = max(1, device.processors * resident // spec.kv_heads)
        self.kernel = Kernel(
            device,
            "paged",
            {**page_constants(spec), "GROUP": group, "WARPS": self._warps},
            threads=32 * self._warps,
            resident=resident,
            shared=shared,
        )
        self.merge = Kernel(device, "merge", {**page_constants(spec), "GROUP": group}, threads=128)
        self._reserve(2 * _WAVES * self._wave)
        self.launches = lru_cache(maxsize=32)(
            partial(_launches, self.kernel, self.merge, spec, group)
        )

    def plan(self, tables: Sequence[SpanTable]) -> BlockPlan:
        table, blocks = self.table(tables)
        return BlockPlan((mx.array(table), self.partials), (blocks, len(table)))

    def table(self, tables: Sequence[SpanTable], padded: bool = False) -> tuple[np.ndarray, int]:
        """Return the kernel's table, and its blocks. With `padded` there are few such numbers."""
        tiles, pages = self._tiles(tables)
        items, owners = _cut(pages, self._wave, self._warps, padded)
        if len(items) > len(self.partials):
            self._reserve(2 * len(items))
        rows = items.copy()
        rows[: len(owners), :7] += np.array(tiles, np.int32).take(owners, axis=0)
        table = np.concatenate([rows.ravel(), *[table.slots for table in tables]], dtype=np.int32)
        return table, len(rows) * self._spec.kv_heads

    def _tiles(self, tables: Sequence[SpanTable]) -> tuple[list[tuple[int, ...]], tuple[int, ...]]:
        """Cut spans by query rows. Returns the first fields of `Item`, and the pages seen."""
        tiles: list[tuple[int, ...]] = []
        pages, slots = [], 0
        for table in tables:
            total = table.count * self._group
            for row in range(0, total, _ROWS):
                rows = min(_ROWS, total - row)
                first = self._spec.first_page(table.start + row // self._group)
                pages.append((table.start + (row + rows - 1) // self._group) // PAGE + 1 - first)
                tiles.append((table.row, table.start, row, rows, first, first, slots))
            slots += len(table.slots)
        return tiles, tuple(pages)

    def _reserve(self, items: int) -> None:
        self.partials = mx.zeros((items, self._spec.kv_heads, self._partial_floats))
