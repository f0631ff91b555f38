"""Launching the Metal kernels: two launches a layer, whatever the batch."""

import functools
import itertools
from collections.abc import Callable, Sequence
from importlib import resources
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from kvmem_core.backends.portable.pools import Pools, Queries
from kvmem_core.backends.shared.tables import SpanTable
from kvmem_core.cache.spec import PAGE, GroupSpec

_SIMDS = 4  # 128 threads, which every Apple GPU allows at any use of registers
_AHEAD = 4  # loads of codes that a lane keeps in flight
_MOST_ROW_CHANNELS = 1024  # rows times their width, which keeps a threadgroup's memory near 20 KB
# A simdgroup takes more than one page only where that leaves this many of them busy.
_BUSY_SIMDGROUPS, _MOST_PAGES = 2048, 8
# MLX passes a smaller input in another address space, which would be another kernel to compile.
_SMALLEST_INPUT = 8
_POOLS = "keys values key_codes key_scales key_biases value_codes value_scales value_biases"

Launch = Callable[..., list[mx.array]]


class Sources(NamedTuple):
    header: str
    attend: str
    merge: str


@functools.cache
def sources() -> Sources:
    folder = resources.files(__package__)
    return Sources(*((folder / f"{name}.metal").read_text() for name in Sources._fields))


@functools.cache
def _kernels(text: Sources) -> tuple[Launch, Launch]:
    attend = mx.fast.metal_kernel(
        name="kvmem_attend",
        input_names=["queries", "numbers", "items", "slots", "place", *_POOLS.split()],
        output_names=["parts"],
        source=text.attend,
        header=text.header,
    )
    merge = mx.fast.metal_kernel(
        name="kvmem_merge",
        input_names=["parts", "numbers", "tokens", "sinks"],
        output_names=["out"],
        source=text.merge,
        header=text.header,
    )
    return attend, merge


def supports(spec: GroupSpec) -> bool:
    """Whether the kernels can read this group's pages."""
    widths = all(width % 16 == 0 and width <= 256 for width in (spec.key_dim, spec.value_dim))
    return widths and spec.dtype != "float32" and not spec.latent


def tile_rows(spec: GroupSpec, heads: int, most: int) -> int:
    """Choose how many query rows share each load: a key head's queries, in even tiles."""
    most = min(most, _MOST_ROW_CHANNELS // max(spec.key_dim, spec.padded_value_dim))
    group = heads // spec.kv_heads
    return -(-group // -(-group // most))


class FusedAttention:
    """Reads pages in place through the block table, with `rows` query rows to a threadgroup."""

    def __init__(self, pools: Pools, tables: Sequence[SpanTable], form: Queries, rows: int) -> None:
        self._pools, spec = pools, pools.spec
        group, dtype = form.heads // spec.kv_heads, getattr(mx, spec.dtype)
        work = sum(len(t.slots) * -(-t.count * group // rows) for t in tables) * spec.kv_heads
        run = _SIMDS * min(max(work // _BUSY_SIMDGROUPS, 1), _MOST_PAGES)
        items: list[tuple[int, ...]] = []
        tokens, at = [], 0
        for table in tables:
            runs, total = -(-table.pages // run), table.count * group
            bounds = [table.pages * number // runs for number in range(runs + 1)]
            tokens += [(len(items), runs, token) for token in range(table.count)]
            for row in range(0, total, rows):
                tile = table.row, row, min(rows, total - row)
                items += [
                    (*tile, table.start - first * PAGE, at + first, end - first, 0, 0)
                    for first, end in itertools.pairwise(bounds)
                ]
            at += len(table.slots)
        self._items, self._tokens = _table(items), _table(tokens)
        self._slots = _table(np.concatenate([table.slots for table in tables]))
        # A kernel must be given buffers for a pool that has no pages yet.
        self._no_pages = [mx.zeros(_SMALLEST_INPUT, kind) for kind in (mx.uint32, dtype, dtype)] * 2
        self._numbers = functools.cache(lambda *values: mx.array(values, mx.float32))
        self._places = functools.cache(lambda place: mx.array(list(place), mx.int32))

        attend, merge = _kernels(sources())
        shape = [("KV_HEADS", spec.kv_heads), ("GROUP", group), ("ROWS", rows)]
        shape += [("DV", spec.value_dim)]
        pages = [("T", dtype), ("DK", spec.key_dim), ("WINDOW", spec.window or 0)]
        pages += [("PACKS", spec.bits < 16), ("BITS", min(spec.bits, 8)), ("SIMDS", _SIMDS)]
        pages += [("AHEAD", _AHEAD)]
        self._attend = functools.partial(
            attend,
            template=shape + pages,
            grid=(len(items) * _SIMDS * 32, spec.kv_heads, 1),
            threadgroup=(_SIMDS * 32, 1, 1),
            output_shapes=[(len(items), spec.kv_heads, rows, spec.value_dim + 2)],
            output_dtypes=[mx.float32],
        )
        self._merge = functools.partial(
            merge,
            template=[*shape, ("Q", form.dtype)],
            grid=(-(-spec.value_dim // 32) * 32, form.heads, len(tokens)),
            threadgroup=(32, 1, 1),
            output_shapes=[(len(tokens), form.heads, 1, spec.value_dim)],
            output_dtypes=[form.dtype],
        )
        self._no_sinks = mx.zeros(form.heads, form.dtype)

    def __call__(
        self, layer: int, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        exact, packed = self._pools.exact, self._pools.packed
        numbers = self._numbers(scale, float(sinks is not None))
        tables = self._items, self._slots, self._places(packed.place(layer))
        pools = exact.layer(layer) + (packed.layer(layer) if packed.capacity else self._no_pages)
        (parts,) = self._attend(inputs=[queries, numbers, *tables, *pools])
        sinks = self._no_sinks if sinks is None else sinks.astype(queries.dtype)
        return self._merge(inputs=[parts, numbers, self._tokens, sinks])[0]


def _table(numbers: Sequence[tuple[int, ...]] | np.ndarray) -> mx.array:
    flat = np.ravel(numbers).astype(np.int32)
    return mx.array(np.pad(flat, (0, max(0, _SMALLEST_INPUT - len(flat)))))
