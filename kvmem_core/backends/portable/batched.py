"""Attention for many short spans at once, in a fixed number of MLX operations.

The pages of all sequences lie in one list, packed ones first. One product scores each page against
its sequence's queries, another weighs its values, and each sequence then sums its own pages.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import mlx.core as mx
import numpy as np

from kvmem_core.backends import device
from kvmem_core.backends.portable.arrays import Place
from kvmem_core.backends.portable.pools import Pools, Queries
from kvmem_core.backends.shared.compiled import compiled
from kvmem_core.backends.shared.tables import SpanTable
from kvmem_core.cache.spec import PAGE, GroupSpec

# How packed pages are read: by dequantizing the layer, or in place with `gather_qmm`, where the
# query heads of one key head are the rows of one product, or a product each.
Strategy = Literal["dequantize", "grouped", "rows"]

_GAIN = 256  # on the weights, which in float16 would otherwise vanish in a long context
_HIDDEN = -1e30  # finite, so that a page of which a query sees nothing gives no NaN
# On CUDA, each taller tile of `gather_qmm` compiles for a minute, and its grid has a limit.
_CUDA_ROWS, _CUDA_PRODUCTS = 16, 65535


class _Shape(NamedTuple):
    """All that a layer's graph depends on, besides its arrays."""

    spec: GroupSpec
    strategy: Strategy
    packed: int  # pages
    pages: int
    sequences: int
    tokens: int  # of the longest span


class BatchedAttention:
    def __init__(
        self, pools: Pools, tables: Sequence[SpanTable], form: Queries, strategy: Strategy
    ) -> None:
        self._pools, spec = pools, pools.spec
        row, start, count, pages = np.array(
            [(t.row, t.start, t.count, len(t.slots)) for t in tables], np.int32
        ).T
        slots = np.concatenate([table.slots for table in tables])
        order = np.argsort(slots < 0, kind="stable")
        owner = np.repeat(np.arange(len(tables)), pages)[order]
        first = (order - (np.cumsum(pages) - pages)[owner]) * PAGE  # each page's first position
        slots, packed, width = slots[order], int((slots >= 0).sum()), int(count.max())
        tall = width * form.heads > _CUDA_ROWS * spec.kv_heads
        beyond_cuda = tall or packed * spec.kv_heads > _CUDA_PRODUCTS
        if spec.latent or (beyond_cuda and device.kind() == "cuda"):
            strategy = "dequantize"
        self._shape = _Shape(spec, strategy, packed, len(slots), len(tables), width)
        # What the layers at one place in a slab share, and what those of one slab do.
        self._slots, self._rows = slots[:packed], dict[Place, mx.array]()
        self._views: dict[int, list[mx.array]] = {}

        # A span shorter than the longest repeats its last query. Rows go by head, then by token.
        token = np.minimum(np.arange(width), count[:, None] - 1)
        heads = mx.arange(form.heads).reshape(spec.kv_heads, -1, 1)
        queries = _ints((row[:, None] + token)[owner, None, None] * form.heads) + heads
        distance = _ints((start[:, None] + token)[owner] - first[:, None])[..., None]
        distance = distance - mx.arange(PAGE)
        seen = (distance >= 0) & (distance < spec.window) if spec.window else distance >= 0
        mask = mx.where(seen, 0.0, _HIDDEN)[:, None]
        if width > 1:
            mask = mx.tile(mask, (1, 1, form.heads // spec.kv_heads, 1))
        # Past its end an open page may hold NaN, so its last token is read in those places.
        last = _ints((start + count - 1)[owner] - first)[packed:, None, None]
        exact = (
            _ints(~slots[packed:, None, None]) * spec.kv_heads + mx.arange(spec.kv_heads)[:, None]
        )
        self._exact_rows = exact * PAGE + mx.minimum(mx.arange(PAGE), last)
        owners = _ints(owner)
        owns = (owners == mx.arange(len(tables))[:, None])[:, None]
        sums = [_segments(kind, len(tables), form.dtype) for kind in np.split(owner, [packed])]
        self._tables = queries.flatten(2), mask, owners, owns, sums
        self._scales = functools.cache(mx.array)  # a number would be compiled into a kernel
        real = np.flatnonzero(np.arange(width) < count[:, None])
        self._real = _ints(real) if len(real) < token.size else None

    def __call__(
        self, layer: int, queries: mx.array, scale: float, sinks: mx.array | None
    ) -> mx.array:
        pools, place = self._pools, self._pools.packed.place(layer)
        if place not in self._rows:
            self._rows[place] = _page_rows(self._shape, self._slots * place.stride + place.offset)
        if (slab := layer - place.offset) not in self._views:
            self._views[slab] = _views(self._shape, pools.packed.layer(layer))
        # Otherwise MLX may dequantize later layers early, and hold several at once.
        rows = mx.depends([self._rows[place], self._exact_rows], [queries])
        arrays = pools.exact.layer(layer), self._views[slab], *rows, *self._tables
        output = compiled(_attend, self._shape)(queries, self._scales(scale), sinks, *arrays)
        return output if self._real is None else output[self._real]


def _ints(values: np.ndarray) -> mx.array:
    return mx.array(values.astype(np.int32))


def _page_rows(shape: _Shape, rows: np.ndarray) -> mx.array:
    """Index the `_views`: by page to dequantize, and else by page and head."""
    if shape.strategy != "dequantize":
        rows = rows[:, None] * shape.spec.kv_heads + np.arange(shape.spec.kv_heads)
    return mx.array((rows[..., None] if shape.strategy == "rows" else rows).astype(np.uint32))


def _views(shape: _Shape, fields: list[mx.array]) -> list[mx.array]:
    if shape.strategy != "dequantize":
        return [field.flatten(0, 1) for field in fields]
    # A GPU gathers item by item.
    return [field.view(mx.uint64) if field.dtype == mx.uint32 else field for field in fields]


def _segments(owners: np.ndarray, sequences: int, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    """Make the operands with which `segmented_mm` sums each sequence's run of pages."""
    bounds = np.searchsorted(owners, np.arange(sequences + 1)).astype(np.uint32)
    runs = mx.array(np.stack([bounds[:-1], bounds[1:]], axis=1))
    return mx.full((1, len(owners)), 1 / _GAIN, dtype), runs


def _attend(
    shape: _Shape,
    queries: mx.array,
    scale: mx.array,
    sinks: mx.array | None,
    exact: list[mx.array],
    packed: list[mx.array],
    packed_rows: mx.array,
    exact_rows: mx.array,
    query_rows: mx.array,
    mask: mx.array,
    owners: mx.array,
    owns: mx.array,
    sums: list[tuple[mx.array, mx.array]],
) -> mx.array:
    spec, count, dtype = shape.spec, shape.packed, queries.dtype
    # Scores are [pages, kv heads, query rows, tokens]. In 16 bits, large keys would drown them.
    q = (queries.astype(mx.float32) * scale).flatten(0, 2)[query_rows]
    keys, *rest = (array.flatten(0, 2)[exact_rows] for array in exact)
    values = rest[0] if rest else keys[..., : spec.value_dim]
    scores = q[count:] @ keys.swapaxes(-1, -2)
    if count:
        times_keys, times_values = _products(shape, packed, packed_rows, dtype)
        scores = mx.concatenate([times_keys(q[:count]), scores])
    scores = scores + mask
    by_page = mx.logsumexp(scores, axis=-1, keepdims=True).reshape(shape.pages, -1).T
    totals = mx.logsumexp(mx.where(owns, by_page, -mx.inf), axis=-1, keepdims=True)
    if sinks is not None:
        totals = mx.logaddexp(totals, mx.repeat(sinks, shape.tokens)[:, None])
    totals = totals.reshape(shape.sequences, spec.kv_heads, -1, 1)
    weights = _GAIN * mx.exp(scores - (totals[owners] if shape.sequences > 1 else totals))
    weights = weights.astype(dtype)

    def summed(outputs: mx.array, ones: mx.array, runs: mx.array) -> mx.array:
        # Not a product with a matrix of zeros and ones, which would spread one sequence's NaN.
        return mx.segmented_mm(ones, outputs.astype(dtype).flatten(1), runs)

    output = summed(weights[count:] @ values, *sums[1])
    if count:
        output += summed(times_values(weights[:count])[..., : spec.value_dim], *sums[0])
    output = output.reshape(shape.sequences, -1, shape.tokens, spec.value_dim)
    if shape.tokens > 1:
        output = output.swapaxes(1, 2).reshape(-1, output.shape[1], 1, spec.value_dim)
    return output


def _products(
    shape: _Shape, fields: list[mx.array], rows: mx.array, dtype: mx.Dtype
) -> tuple[Callable[[mx.array], mx.array], ...]:
    """Return two functions: a product with each packed page's keys, and one with its values."""
    spec = shape.spec

    def dequantized(fields: list[mx.array], dtype: mx.Dtype) -> mx.array:
        codes, scales, biases = (field[rows] for field in fields)
        scales, biases = scales.astype(dtype), biases.astype(dtype)
        return mx.dequantize(codes.view(mx.uint32), scales, biases, PAGE, spec.bits)

    if shape.strategy == "dequantize":
        keys = dequantized(fields[:3], mx.float32)
        values = keys.swapaxes(-1, -2) if spec.latent else dequantized(fields[3:], dtype)
        return (lambda x: x @ keys), (lambda x: x @ values)

    apart = shape.strategy == "rows"

    def in_place(fields: list[mx.array], x: mx.array) -> mx.array:
        # In the pages' dtype: a wider input would make MLX cast every scale in the pool.
        x = x.astype(fields[1].dtype)
        product = mx.gather_qmm(
            x[..., None, :] if apart else x,
            *fields,
            rhs_indices=rows,
            transpose=False,
            group_size=PAGE,
            bits=spec.bits,
        )
        return product.squeeze(-2) if apart else product

    return functools.partial(in_place, fields[:3]), functools.partial(in_place, fields[3:])
