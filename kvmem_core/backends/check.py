"""Checking attention kernels against NumPy, on pages made for the purpose.

The keys and values lie on the codec's own grid, so packing loses nothing and the limit can be
tight. Slots are shuffled, and whatever a kernel must not read is NaN.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from kvmem_core.backends.interface import GroupKernels, Pass, Span, to_numpy
from kvmem_core.cache.spec import PAGE
from kvmem_core.cache.storage import Storage

_LIMIT = 0.05  # for the worst head. Rounding to bfloat16 at every step comes to 0.02.

Batch = Sequence[tuple[int, int]]  # each sequence's cached tokens, and its new ones


class AttentionCheck:
    """One ragged pass over a group's last layer. It overwrites the kernels' pools."""

    def __init__(self, kernels: GroupKernels, batch: Batch) -> None:
        self._kernels, self._batch, self._spec = kernels, batch, (spec := kernels.spec)
        self._random = random = np.random.default_rng(0)
        self._layer, self._dtype = spec.layers - 1, getattr(mx, spec.dtype)
        pages = [-(-(past + new) // PAGE) for past, new in batch]
        self._keys = [_grid(random, (n, spec.kv_heads, spec.key_dim), PAGE) for n in pages]
        self._keys = [k.transpose(0, 3, 1, 2).reshape(-1, *k.shape[1:3]) for k in self._keys]
        self._values = [self._values_for(keys) for keys in self._keys]
        tables = np.split(~random.permutation(sum(pages)).astype(np.int32), np.cumsum(pages)[:-1])
        kernels.exact.resize(sum(pages))
        self._spoil(kernels.exact, range(sum(pages)))
        cached = [(i, 0, past) for i, (past, _) in enumerate(batch) if past]
        mx.eval(self._append(cached, tables).pending())
        full = [
            (table, page)
            for table, (past, _) in zip(tables, batch, strict=True)
            for page in range(past // PAGE)
            if spec.is_packed(page)
        ]
        if full:
            kernels.packed.resize(len(full) + 1)
            self._spoil(kernels.packed, range(len(full) + 1))
            exact = [int(~table[page]) for table, page in full]
            packed = random.permutation(len(full) + 1)[1:].tolist()
            kernels.seal(exact, packed)
            self._spoil(kernels.exact, exact)
            for (table, page), slot in zip(full, packed, strict=True):
                table[page] = slot
        self._tables = tables

    def check_attention(
        self, heads: int, dtype: mx.Dtype | None = None, sinks: bool = False
    ) -> None:
        """Raise `FloatingPointError` unless the pass attends as float32 NumPy does."""
        spec, tokens = self._spec, sum(new for _, new in self._batch)
        queries = mx.array(self._random.standard_normal((tokens, heads, spec.key_dim), np.float32))
        dtype = dtype or self._dtype
        queries, scale = queries.astype(dtype), spec.key_dim**-0.5
        logits = mx.array(self._random.uniform(0, 4, heads)).astype(dtype) if sinks else None
        got = self._begin().attend(self._layer, queries, scale, logits)
        rows = iter(to_numpy(queries).reshape(tokens, spec.kv_heads, -1, spec.key_dim) * scale)
        extra = 0 if logits is None else np.exp(to_numpy(logits)).reshape(spec.kv_heads, -1, 1)
        expected = []
        for keys, values, (past, new) in zip(self._keys, self._values, self._batch, strict=True):
            for position in range(past, past + new):
                seen = slice(spec.first_position(position), position + 1)
                weights = np.exp(np.einsum("hgd,thd->hgt", next(rows), keys[seen]))
                weights /= weights.sum(-1, keepdims=True) + extra
                expected.append(np.einsum("hgt,thd->hgd", weights, values[seen]))
        _compare(to_numpy(got), np.reshape(expected, got.shape))

    def check_fetch(self) -> None:
        """Raise `FloatingPointError` unless the pass gives back the keys and values stored."""
        step = self._begin()
        for span, (past, new) in enumerate(self._batch):
            seen = slice(self._spec.first_position(past), past + new)
            stored = self._keys[span], self._values[span]
            for got, expected in zip(step.fetch(self._layer, span), stored, strict=True):
                if got is not None:
                    _compare(to_numpy(got), expected[seen].swapaxes(0, 1))

    def _values_for(self, keys: np.ndarray) -> np.ndarray:
        spec = self._spec
        if spec.latent:
            return keys[..., : spec.value_dim]
        widths = [min(PAGE, spec.value_dim - at) for at in range(0, spec.value_dim, PAGE)]
        return np.concatenate([_grid(self._random, keys.shape[:2], n) for n in widths], axis=-1)

    def _begin(self) -> Pass:
        return self._append([(i, *shape) for i, shape in enumerate(self._batch)], self._tables)

    def _append(self, parts: Sequence[tuple[int, int, int]], tables: list[np.ndarray]) -> Pass:
        spec = self._spec
        step = self._kernels.begin(
            [
                Span(start, count, tables[i][spec.first_page(start) : -(-(start + count) // PAGE)])
                for i, start, count in parts
            ]
        )
        keys, values = (
            mx.array(np.concatenate([x[i][start : start + n] for i, start, n in parts]))
            for x in (self._keys, self._values)
        )
        values = None if spec.latent else values.astype(self._dtype)
        step.append(self._layer, keys.astype(self._dtype), values)
        return step

    @staticmethod
    def _spoil(storage: Storage, slots: Sequence[int]) -> None:
        storage.write(slots, np.full((len(slots), storage.row_bytes), 255, np.uint8))


def _grid(random: np.random.Generator, groups: tuple[int, ...], size: int) -> np.ndarray:
    """Draw groups of values that 4 bits hold exactly, each with a scale and a bias of its own."""
    codes = random.integers(0, 16, (*groups, size), np.int8)
    lowest = random.integers(0, size, (*groups, 1))
    np.put_along_axis(codes, lowest, 0, -1)
    np.put_along_axis(codes, (lowest + 1) % size, 15, -1)
    scales = random.choice(np.array([1, 2, 3], np.float32) / 8, (*groups, 1))
    return (codes - random.integers(4, 12, (*groups, 1), np.int8)) * scales


def _compare(got: np.ndarray, expected: np.ndarray) -> None:
    gaps = np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    if not gaps.max() <= _LIMIT:
        raise FloatingPointError(f"attention over packed pages is off by {gaps.max():.0%}")
