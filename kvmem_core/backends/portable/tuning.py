"""Choosing how the portable kernels decode, by a short trial on the user's own machine."""

import dataclasses
import time

import mlx.core as mx
import numpy as np

from kvmem_core.backends.base import Span
from kvmem_core.backends.portable.group import STRATEGIES, PortableKernels, Strategy
from kvmem_core.cache.spec import PAGE, GroupSpec

_CALLS = 8


def time_strategies(spec: GroupSpec, heads: int, pages: int = 64) -> dict[Strategy, float]:
    """Seconds for one layer's decode. A strategy that fails or disagrees here is left out."""
    spec = dataclasses.replace(spec, layers=1)
    kernels = PortableKernels(spec)
    kernels.exact.resize(pages + 1)
    kernels.packed.resize(pages)
    dtype = getattr(mx, spec.dtype)

    def noise(*shape: int) -> mx.array:
        return mx.random.normal(shape, key=mx.random.key(sum(shape))).astype(dtype)

    slots = ~np.arange(pages + 1, dtype=np.int32)
    tokens = pages * PAGE + 1
    fill = kernels.begin([Span(0, tokens, slots)])
    keys = noise(tokens, spec.kv_heads, spec.key_dim)
    fill.append(0, keys, noise(tokens, spec.kv_heads, spec.value_dim))
    kernels.seal(range(pages), range(pages))
    slots[:pages] = range(pages)
    span = Span(tokens - 1, 1, slots[spec.first_page(tokens - 1) :])
    queries = noise(1, heads, spec.key_dim)

    def decode() -> mx.array:
        return kernels.begin([span]).attend(0, queries, spec.key_dim**-0.5).astype(mx.float32)

    expected = np.array(decode())
    seconds = {}
    for strategy in STRATEGIES:
        kernels.strategy = strategy
        try:
            error = np.linalg.norm(np.array(decode()) - expected)
        except (RuntimeError, ValueError):
            continue
        if error <= 0.05 * np.linalg.norm(expected):
            start = time.perf_counter()
            mx.eval([decode() for _ in range(_CALLS)])
            seconds[strategy] = (time.perf_counter() - start) / _CALLS
    return seconds
