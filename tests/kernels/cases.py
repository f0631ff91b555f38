"""Ragged passes that any kernels must get right, judged by the portable ones in float32."""

import mlx.core as mx
import numpy as np

from kvmem_core.backends.interface import Span
from kvmem_core.backends.portable.group import PortableKernels
from kvmem_core.cache.spec import PAGE, GroupSpec

LLAMA = GroupSpec(2, 8, 128, 128, "bfloat16", 4)
SLOTS = 96

# A spec, and the query heads of each key head.
CASES = {
    "llama": (LLAMA, 4),
    "8 bits": (GroupSpec(1, 2, 128, 128, "bfloat16", 8), 7),
    "16 bits": (GroupSpec(1, 2, 128, 128, "float16", 16), 16),
    "window": (GroupSpec(1, 4, 64, 64, "float16", 4, window=200), 8),
    "wide": (GroupSpec(1, 4, 256, 256, "bfloat16", 4, window=1024), 2),
    "unequal": (GroupSpec(1, 8, 192, 128, "float16", 8), 1),
    "odd": (GroupSpec(1, 1, 80, 96, "bfloat16", 4), 20),
    "narrow": (GroupSpec(1, 2, 16, 16, "bfloat16", 8, window=8), 2),
    "latent": (GroupSpec(1, 1, 576, 512, "bfloat16", 4, latent=True), 4),
    "float32": (GroupSpec(1, 3, 20, 36, "float32", 16, window=100), 2),
}

# The new tokens of each sequence in each pass.
PASSES = [(900, 64, 0, 1), (1, 1, 130, 1), (37, 0, 1, 63), (0, 750), (0, 0, 9), (1, 1, 1, 1)]


class Batch:
    """Sequences that grow as the engine grows them, in shuffled slots that start as NaN."""

    def __init__(self, kernels, seed=0):
        self.kernels, self.spec = kernels, kernels.spec
        rng = np.random.default_rng(seed)
        self.exact, self.packed = (rng.permutation(SLOTS).tolist() for _ in range(2))
        for storage in (kernels.exact, kernels.packed)[: 1 + (self.spec.bits < 16)]:
            storage.resize(SLOTS)
            storage.write(range(SLOTS), np.full((SLOTS, storage.row_bytes), 255, np.uint8))
        self.lengths, self.tables = [0] * 4, [[] for _ in range(4)]

    def begin(self, counts):
        spans = []
        for index, count in enumerate(counts):
            start, table = self.lengths[index], self.tables[index]
            self.lengths[index] += count
            while len(table) * PAGE < start + count:
                table.append(~self.exact.pop())
            if count:
                slots = np.array(table[self.spec.first_page(start) :], np.int32)
                spans.append(Span(start, count, slots))
        return self.kernels.begin(spans)

    def seal(self):
        """The exact slots that this frees are the next to be used."""
        exact, packed = [], []
        for index, (length, table) in enumerate(zip(self.lengths, self.tables, strict=True)):
            for page in range(length // PAGE):
                has_image = index == 1 and page in (3, 4, 7)  # exact pages among packed ones
                if table[page] < 0 and self.spec.is_packed(page, has_image):
                    exact.append(~table[page])
                    table[page] = self.packed.pop()
                    packed.append(table[page])
        if exact:
            self.kernels.seal(exact, packed)
            self.exact += exact


def random(rng, spec, tokens, heads, width, shift=0.0):
    """A view with heads outermost, as RoPE leaves it."""
    values = rng.standard_normal((heads, tokens, width), np.float32) + shift * np.sin(range(width))
    return mx.array(values.astype(np.float32)).astype(getattr(mx, spec.dtype)).swapaxes(0, 1)


def run(kernels, group, *, dtype=None, seed=0, passes=PASSES, longest=np.inf):
    """Every output of every pass. Nothing is evaluated here before the last pass is built.

    A pass with a span above `longest` only fills its pages.
    """
    spec, batch, rng = kernels.spec, Batch(kernels, seed), np.random.default_rng(1)
    heads, outputs = spec.kv_heads * group, []
    for counts in passes:
        step, tokens = batch.begin(counts), sum(counts)
        for layer in range(spec.layers):
            keys = random(rng, spec, tokens, spec.kv_heads, spec.key_dim, shift=2)
            values = random(rng, spec, tokens, spec.kv_heads, spec.value_dim, shift=0.1)
            step.append(layer, keys, None if spec.latent else values)
            if max(counts) > longest:
                continue
            for sinks in (None, random(rng, spec, 1, heads, 1, shift=4).flatten()):
                queries = random(rng, spec, tokens, heads, spec.key_dim)
                queries = queries.astype(dtype or queries.dtype)
                outputs.append(step.attend(layer, queries, spec.key_dim**-0.5, sinks))
        outputs += [
            part.swapaxes(0, 1)
            for part in step.fetch(0, np.count_nonzero(counts) - 1)
            if part is not None
        ]
        batch.seal()
    return [np.array(output.astype(mx.float32)) for output in outputs]


def assert_matches_portable(kernels, group, *, dtype=None, **options):
    got = run(kernels, group, dtype=dtype, **options)
    expected = run(PortableKernels(kernels.spec), group, dtype=mx.float32, **options)
    limit = 0.03 if kernels.spec.dtype == "bfloat16" else 0.005
    errors = []
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.shape == theirs.shape
        # By token, so that one wrong row cannot hide among a thousand.
        error = np.linalg.norm(ours - theirs, axis=(1, 2)) / np.linalg.norm(theirs, axis=(1, 2))
        errors.append(round(float(error.max()), 4))
    assert np.max(errors) < limit, errors
