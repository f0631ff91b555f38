"""Checking a route through a model against mlx-lm's own cache, before any request takes it."""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models.cache import make_prompt_cache

from kvmem_core.backends.check import AttentionCheck
from kvmem_core.backends.interface import Array, Span, to_numpy
from kvmem_core.model.network import Network, Part
from kvmem_core.model.weights import Weights

# Each step lists (sequence, start, end): lone chunks, a decode beside a chunk, a ragged decode.
_STEPS = [[(0, 0, 4)], [(1, 0, 2)], [(0, 4, 5), (1, 2, 7)], [(0, 5, 6), (1, 7, 8)]]
_LENGTH = 8
# Cached and new tokens: decodes beside a chunk, and a decode alone.
_PACKED_BATCHES = [(150, 1), (140, 1), (130, 12)], [(150, 1)]
_SAMPLED_LOGITS = 32
_TOLERANCE, _FLOAT32_TOLERANCE, _WIDEST_TOLERANCE = 0.06, 0.01, 0.2


class Probe:
    """Holds mlx-lm's own logits and caches for two short sequences."""

    def __init__(self, weights: Weights, vocabulary: int) -> None:
        tokens = np.arange(1, 2 * _LENGTH + 1, dtype=np.int32) * 7919 % vocabulary
        self._weights, self._tokens = weights, tokens.reshape(2, _LENGTH)
        self.caches = make_prompt_cache(weights.module)
        self._expected = _centered(to_numpy(weights(mx.array(self._tokens), self.caches)))
        if not np.isfinite(self._expected).all():
            raise FloatingPointError("its logits are not finite")
        self.vocab_size: int = self._expected.shape[-1]

    @property
    def signature(self) -> list[float]:
        """A sample of the stock logits, which changes if the model's arithmetic does."""
        stride = max(1, self.vocab_size // _SAMPLED_LOGITS)
        return [float(f"{x:.4g}") for x in self._expected[:, 1::2, ::stride].ravel()]

    def check(self, network: Network, heads: int) -> None:
        """Raise unless a network with empty pools gives the stock logits, but for rounding."""
        self._check_logits(network)
        if network.replayer:  # its pages have been checked on the same route without replay
            if network.replayer.problem:
                raise TypeError(network.replayer.problem)
            return
        # Eight tokens never reach a packed page, and on real keys the codec's error would hide a
        # small fault. So those pages are checked apart from the model.
        for kernels in (kernels for kernels in network.kernels if kernels.spec.bits < 16):
            for batch in _PACKED_BATCHES:
                trial, kv_heads = AttentionCheck(kernels, batch), kernels.spec.kv_heads
                if network.route.paged_decode:
                    trial.check_attention(max(heads // kv_heads, 1) * kv_heads)
                if not network.route.paged_prefill:
                    trial.check_fetch()

    def _check_logits(self, network: Network) -> None:
        for kernels in network.kernels:
            kernels.exact.resize(2)
        errors: list[float] = []
        for step in _STEPS:
            output = network.forward([self._part(network, *part) for part in step])
            mx.eval(output.pending)
            output.keep()
            expected = np.stack([self._expected[sequence, end - 1] for sequence, _, end in step])
            errors += _distances(output.logits, expected)
        dtypes = {group.dtype for group in network.spec.groups}
        # Rounding can tip one token to another expert, so a single row gets more slack.
        error = np.max([np.median(errors), np.max(errors) / 4])
        if error <= (_FLOAT32_TOLERANCE if dtypes == {"float32"} else _TOLERANCE):
            return
        precision = max((mx.finfo(getattr(mx, dtype)).eps for dtype in dtypes), default=0)
        if not (error <= _WIDEST_TOLERANCE and error <= 2 * self._sensitivity(precision)):
            raise FloatingPointError(f"its logits differ from mlx-lm's by {np.max(errors):.0%}")

    def _sensitivity(self, precision: float) -> float:
        """Measure how far mlx-lm's own logits move when its cache is off by a rounding error.

        A deep model with sharp attention can amplify that to a tenth.
        """
        caches, random = make_prompt_cache(self._weights.module), np.random.default_rng(0)

        def nudged(x: Any) -> Any:
            if not (isinstance(x, mx.array) and mx.issubdtype(x.dtype, mx.floating)):
                return x
            factors = 1 + random.uniform(-precision / 2, precision / 2, x.shape)
            return (x * mx.array(factors, mx.float32)).astype(x.dtype)

        errors = []
        for at in range(_LENGTH):
            logits = self._weights(mx.array(self._tokens[:, at : at + 1]), caches)
            errors += _distances(logits[:, 0], self._expected[:, at])
            for cache in caches:
                for part in getattr(cache, "caches", [cache]):
                    vars(part).update(tree_map(nudged, vars(part)))
        return float(np.median(errors))

    def _part(self, network: Network, sequence: int, start: int, end: int) -> Part:
        span = Span(start, end - start, np.array([~sequence], np.int32))
        tokens, state = self._tokens[sequence, start:end], sequence if network.spec.state else None
        return Part(tokens, start, [span] * len(network.kernels), state, 1)


def _distances(logits: Array, expected: np.ndarray) -> list[float]:
    gaps = np.linalg.norm(_centered(to_numpy(logits)) - expected, axis=-1)
    return list(gaps / (np.linalg.norm(expected, axis=-1) + 1e-30))


def _centered(logits: np.ndarray) -> np.ndarray:
    return logits - logits.mean(-1, keepdims=True)
