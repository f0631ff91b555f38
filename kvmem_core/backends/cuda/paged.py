"""Cuts a ragged batch into blocks for the kernel that reads pages in place (`src/paged.cu`)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from kvmem_core.backends.cuda.driver import Device
from kvmem_core.backends.cuda.jit import Kernel, Launch, page_constants
from kvmem_core.backends.shared.tables import SpanTable
from kvmem_core.cache.spec import PAGE, GroupSpec

_ROWS = 16
_ITEM_INTS = 12
_RESERVED_SHARED = 1024  # what CUDA keeps of a processor's shared memory for each block
_FEW_TURNS = 3  # pages for each warp
_WAVES = 4  # where one wave cannot hold a batch, enough of them that the last matters little


def supports(spec: GroupSpec, device: Device) -> bool:
    widths = all(width % 16 == 0 and width <= 256 for width in (spec.key_dim, spec.value_dim))
    return widths and spec.dtype != "float32" and not spec.latent and device.mma


class _Cuts(NamedTuple):
    """How some tiles are split over blocks. It holds until one of them gains a page."""

    items: np.ndarray  # less what each gets from its tile
    tiles: np.ndarray  # of each item, but for the padding
    parts: int


@dataclass(frozen=True)
class BlockPlan:
    inputs: tuple[mx.array, ...]  # the table, the scratch and the counters
    size: tuple[int, int]  # its blocks, and the length of its table


@lru_cache(maxsize=64)
def _cut(pages: tuple[int, ...], wave: int, warps: int, padded: bool) -> _Cuts:
    most = _split_size(pages, wave, warps)
    items, tiles, parts = [], [], 0
    # Long blocks first, so that short ones fill the end.
    for tile, count in sorted(enumerate(pages), key=lambda pair: pair[1] / (-pair[1] // most)):
        splits = -(-count // most)
        for split in range(splits):
            low, high = count * split // splits, count * (split + 1) // splits
            items.append((0, 0, 0, 0, low, high, 0, parts, split, splits, 0, 0))
        tiles += [tile] * splits
        parts += splits if splits > 1 else 0
    size = wave << ((len(items) - 1) // wave).bit_length() if padded else len(items)
    table = np.zeros((size, _ITEM_INTS), np.int32)
    table[: len(items)] = items
    table[:, 6] = table.size  # where the slots begin
    return _Cuts(table, np.array(tiles), parts)


def _split_size(pages: Sequence[int], wave: int, warps: int) -> int:
    """The most pages for one block: as few as keep all blocks resident at once."""
    if 2 * len(pages) > wave:
        return max(4 * warps, -(-sum(pages) // (_WAVES * wave)))
    size = max(warps, -(-sum(pages) // wave))
    while sum(-(-count // size) for count in pages) > wave:
        size += 1 + size // 16
    return size


def _launch(
    kernel: Kernel, spec: GroupSpec, group: int, size: tuple[int, int], rows: int, *scalars: float
) -> Launch:
    shape = rows, spec.kv_heads * group, spec.value_dim
    return kernel.prepared((size[0], 1, 1), [shape], getattr(mx, spec.dtype), scalars)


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
        fits = query_bytes + 4 * warp_bytes + _RESERVED_SHARED <= device.shared_bytes
        self._warps = 4 if fits else 2 if device.shared_bytes > 3 * warp_bytes else 1
        shared = query_bytes + self._warps * warp_bytes
        by_registers = {64: 4, 128: 3}.get(spec.padded_value_dim, 2)
        resident = min(by_registers, device.shared_bytes // (shared + _RESERVED_SHARED))
        self._wave = max(1, device.processors * resident // spec.kv_heads)
        self.kernel = Kernel(
            device,
            "paged",
            {**page_constants(spec), "GROUP": group, "WARPS": self._warps},
            threads=32 * self._warps,
            resident=resident,
            shared=shared,
        )
        self._reserve(self._wave)
        self.launch = lru_cache(maxsize=32)(partial(_launch, self.kernel, spec, group))

    def plan(self, tables: Sequence[SpanTable]) -> BlockPlan:
        table, blocks = self.table(tables)
        return BlockPlan((mx.array(table), *self.workspace), (blocks, len(table)))

    def table(self, tables: Sequence[SpanTable], padded: bool = False) -> tuple[np.ndarray, int]:
        """Return the kernel's table, and its blocks. With `padded` there are few such numbers."""
        tiles, pages = self._tiles(tables)
        items, owners, parts = _cut(pages, self._wave, self._warps, padded)
        if parts > self.parts:
            self._reserve(2 * parts)
        rows = items.copy()
        rows[: len(owners), :7] += np.array(tiles, np.int32).take(owners, axis=0)
        table = np.concatenate([rows.ravel(), *[table.slots for table in tables]], dtype=np.int32)
        return table, len(rows) * self._spec.kv_heads

    def _tiles(self, tables: Sequence[SpanTable]) -> tuple[list[tuple[int, ...]], tuple[int, ...]]:
        """Cut spans by query rows. Returns the first fields of `Item`, and the pages seen."""
        # One block merges a tile's splits, so while blocks are to spare, half a tile is quicker.
        halves = sum(-(-2 * table.count * self._group // _ROWS) * table.pages for table in tables)
        height = _ROWS // 2 if halves <= _FEW_TURNS * self._warps * self._wave else _ROWS
        tiles: list[tuple[int, ...]] = []
        pages, slots = [], 0
        for table in tables:
            total = table.count * self._group
            for row in range(0, total, height):
                rows = min(height, total - row)
                first = self._spec.first_page(table.start + row // self._group)
                pages.append((table.start + (row + rows - 1) // self._group) // PAGE + 1 - first)
                tiles.append((table.row, table.start, row, rows, first, first, slots))
            slots += len(table.slots)
        return tiles, tuple(pages)

    def _reserve(self, parts: int) -> None:
        self.parts = parts
        scratch = mx.zeros((parts, self._spec.kv_heads, self._partial_floats))
        self.workspace = scratch, mx.zeros((parts, self._spec.kv_heads), mx.int32)  # and counters
