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
        self._kernels = kernels
        self._batch = batch
        self._spec = kernels.spec
        self._random = np.random.default_rng(0)
        self._layer = self._spec.layers - 1
        self._dtype = getattr(mx, self._spec.dtype)
        pages = [-(-(past + new) // PAGE) for past, new in batch]
        self._keys = [self._random_keys(count) for count in pages]
        self._values = [self._values_for(keys) for keys in self._keys]
        slots = self._random.permutation(sum(pages)).astype(np.int32)
        self._tables = np.split(~slots, np.cumsum(pages)[:-1])
        kernels.exact.resize(sum(pages))
        _fill_with_nan(kernels.exact, range(sum(pages)))
        cached = [(sequence, 0, past) for sequence, (past, _) in enumerate(batch) if past]
        mx.eval(self._append(cached).pending())
        self._seal_full_pages()

    def check_attention(
        self, heads: int, dtype: mx.Dtype | None = None, sinks: bool = False
    ) -> None:
        """Raise `FloatingPointError` unless the pass attends as float32 NumPy does."""
        spec = self._spec
        dtype = dtype or self._dtype
        scale = spec.key_dim**-0.5
        tokens = sum(new for _, new in self._batch)
        drawn = self._random.standard_normal((tokens, heads, spec.key_dim), np.float32)
        queries = mx.array(drawn).astype(dtype)
        sink_logits = mx.array(self._random.uniform(0, 4, heads)).astype(dtype) if sinks else None
        got = self._begin().attend(self._layer, queries, scale, sink_logits)

        rows = iter(to_numpy(queries).reshape(tokens, spec.kv_heads, -1, spec.key_dim) * scale)
        sink_weights = np.zeros(1)
        if sink_logits is not None:
            sink_weights = np.exp(to_numpy(sink_logits)).reshape(spec.kv_heads, -1, 1)
        expected = []
        for keys, values, (past, new) in zip(self._keys, self._values, self._batch, strict=True):
            for position in range(past, past + new):
                seen = slice(spec.first_position(position), position + 1)
                weights = np.exp(np.einsum("hgd,thd->hgt", next(rows), keys[seen]))
                weights /= weights.sum(-1, keepdims=True) + sink_weights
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

    def _random_keys(self, pages: int) -> np.ndarray:
        """Draw `[tokens, kv_heads, key_dim]`. A channel's 64 tokens in a page share a scale."""
        shape = self._spec.kv_heads, self._spec.key_dim
        by_page = _on_grid(self._random, (pages, *shape), PAGE)
        return by_page.transpose(0, 3, 1, 2).reshape(-1, *shape)

    def _values_for(self, keys: np.ndarray) -> np.ndarray:
        spec = self._spec
        if spec.latent:
            return keys[..., : spec.value_dim]
        widths = [min(PAGE, spec.value_dim - at) for at in range(0, spec.value_dim, PAGE)]
        groups = [_on_grid(self._random, keys.shape[:2], width) for width in widths]
        return np.concatenate(groups, axis=-1)

    def _seal_full_pages(self) -> None:
        full = [
            (table, page)
            for table, (past, _) in zip(self._tables, self._batch, strict=True)
            for page in range(past // PAGE)
            if self._spec.is_packed(page)
        ]
        if not full:
            return
        slots = len(full) + 1  # one stays NaN
        self._kernels.packed.resize(slots)
        _fill_with_nan(self._kernels.packed, range(slots))
        exact = [int(~table[page]) for table, page in full]
        packed = self._random.permutation(slots)[1:].tolist()
        self._kernels.seal(exact, packed)
        _fill_with_nan(self._kernels.exact, exact)
        for (table, page), slot in zip(full, packed, strict=True):
            table[page] = slot

    def _begin(self) -> Pass:
        return self._append([(sequence, *sizes) for sequence, sizes in enumerate(self._batch)])

    def _append(self, runs: Sequence[tuple[int, int, int]]) -> Pass:
        """Begin a pass, and store its keys and values. A run is (sequence, start, count)."""
        spans, keys, values = [], [], []
        for sequence, start, count in runs:
            end = start + count
            slots = self._tables[sequence][self._spec.first_page(start) : -(-end // PAGE)]
            spans.append(Span(start, count, slots))
            keys.append(self._keys[sequence][start:end])
            values.append(self._values[sequence][start:end])

        def joined(arrays: list[np.ndarray]) -> mx.array:
            return mx.array(np.concatenate(arrays)).astype(self._dtype)

        step = self._kernels.begin(spans)
        step.append(self._layer, joined(keys), None if self._spec.latent else joined(values))
        return step


def _fill_with_nan(storage: Storage, slots: Sequence[int]) -> None:
    storage.write(slots, np.full((len(slots), storage.row_bytes), 255, np.uint8))


def _on_grid(random: np.random.Generator, groups: tuple[int, ...], size: int) -> np.ndarray:
    """Draw groups of values that 4 bits hold exactly, each with a scale and a bias of its own."""
    codes = random.integers(0, 16, (*groups, size), np.int8)
    # The codec takes its range from the values, so each group needs the lowest and highest code.
    lowest = random.integers(0, size, (*groups, 1))
    np.put_along_axis(codes, lowest, 0, -1)
    np.put_along_axis(codes, (lowest + 1) % size, 15, -1)
    scales = random.choice(np.array([1, 2, 3], np.float32) / 8, (*groups, 1))
    return (codes - random.integers(4, 12, (*groups, 1), np.int8)) * scales


def _compare(got: np.ndarray, expected: np.ndarray) -> None:
    gaps = np.linalg.norm(got - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    if not gaps.max() <= _LIMIT:
        raise FloatingPointError(f"attention over packed pages is off by {gaps.max():.0%}")
