"""Measuring what a quantized cache costs, on the engine's own pools and kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from kvmem_core.backends.interface import to_numpy
from kvmem_core.cache.keys import Chain, Tokens
from kvmem_core.cache.sequence import CachedSequence, peak_bytes
from kvmem_core.cache.spec import PAGE
from kvmem_core.engine.plan import Feed
from kvmem_core.engine.runner import Runner
from kvmem_core.model.model import Model
from kvmem_core.model.sampling import log_softmax


@dataclass(frozen=True)
class Loss:
    kl: float  # mean, in nats, from the exact cache's distribution
    perplexity: float
    agreement: float  # how often the likeliest token is the exact cache's


def measure(model: Model, windows: Sequence[Tokens], bits: Sequence[int]) -> dict[int, Loss]:
    """Score the second half of each window. The result also has the exact cache, under 16."""
    widths = [16, *(width for width in bits if width != 16)]
    scores: dict[int, list[np.ndarray]] = {width: [] for width in widths}
    for tokens in windows:
        runs = (_predictions(model, tokens, width) for width in widths)
        for pages in zip(*runs, strict=True):
            exact = pages[0][0]
            for width, (logprobs, targets) in zip(widths, pages, strict=True):
                kl = (np.exp(exact) * (exact - logprobs)).sum(-1)
                surprise = -logprobs[np.arange(len(targets)), targets]
                same = logprobs.argmax(-1) == exact.argmax(-1)
                scores[width].append(np.stack([kl, surprise, same], axis=1))
    means = {width: np.concatenate(rows).mean(0, np.float64) for width, rows in scores.items()}
    return {w: Loss(float(m[0]), float(np.exp(m[1])), float(m[2])) for w, m in means.items()}


def _predictions(model: Model, tokens: Tokens, bits: int) -> Iterator[tuple[np.ndarray, Tokens]]:
    """One page at a time: a larger chunk reads its own keys exactly, and would hide the loss."""
    network = model.network(bits)
    runner = Runner(network, peak_bytes(network.spec, len(tokens), PAGE))
    sequence = CachedSequence(runner.pages, Chain(b"", tokens[:-1]))
    while count := sequence.next_chunk(PAGE):
        start = sequence.length
        scored = max(0, min(count, start + count - len(tokens) // 2))
        runner.pages.provide(sequence.demand(count))
        output = runner.forward([Feed(sequence, tokens[start : start + count], scored)])
        mx.eval(output.pending)
        logprobs = None if output.logits is None else log_softmax(to_numpy(output.logits))
        output.keep()
        runner.pages.seal(sequence.advance(count))
        if logprobs is not None:
            yield logprobs, tokens[start + 1 : start + count + 1][-len(logprobs) :]
