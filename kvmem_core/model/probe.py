"""Checking a route through a model against mlx-lm's own cache, before any request takes it."""

from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map
from mlx_lm.models.cache import make_prompt_cache

from kvmem_core.backends.check import AttentionCheck
from kvmem_core.backends.interface import Array, Span, to_numpy
from kvmem_core.backends.shared.weights import has_experts
from kvmem_core.model.layer_map import flat_caches, windows_from_masks
from kvmem_core.model.network import Network, SequenceInput
from kvmem_core.model.weights import Weights

_Steps = list[list[tuple[int, int, int]]]
# Each step lists (sequence, start, end). In order: two lone chunks, a decode beside a chunk, and
# two decodes at different positions.
_STEPS = [[(0, 0, 4)], [(1, 0, 2)], [(0, 4, 5), (1, 2, 7)], [(0, 5, 6), (1, 7, 8)]]
_LENGTH = 8
_MOST_SEQUENCES = 5  # copies of the two, for a pass that takes the kernels of a chunk
_LONG_STEPS = [[(sequence, 0, _LENGTH) for sequence in range(_MOST_SEQUENCES)]]
# Each row is (cached tokens, new tokens): decodes beside a chunk, and then a decode alone.
_PACKED_BATCHES = [(150, 1), (140, 1), (130, 12)], [(150, 1)]
_SAMPLED_LOGITS = 32
_TOLERANCE = 0.06
_FLOAT32_TOLERANCE = 0.01
_WIDEST_TOLERANCE = 0.2  # for a model that amplifies rounding
_EXPERT_DRAWS = 8


class _Reference(NamedTuple):
    """Two short sequences, and mlx-lm's own logits for them."""

    tokens: np.ndarray
    logits: np.ndarray


class Probe:
    """Compares routes with mlx-lm's own logits. `caches` are mlx-lm's, after a pass."""

    def __init__(self, weights: Weights, vocabulary: int) -> None:
        self._weights = weights
        self._vocabulary = vocabulary
        self.caches = make_prompt_cache(weights.module)
        with windows_from_masks(self.caches):
            self._references = [self._run_stock(0, self.caches)]
        self._expected = self._references[0].logits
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
        self._check_logits(network, _STEPS)
        if network.replayer:  # its pages have been checked on the same route without replay
            if network.replayer.problem:
                raise TypeError(network.replayer.problem)
            if network.replayer.takes_chunks:
                self._check_logits(network, _LONG_STEPS)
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

    def _run_stock(self, draw: int, caches: list[Any]) -> _Reference:
        numbers = np.arange(1, 2 * _LENGTH + 1, dtype=np.int32) + 2 * _LENGTH * draw
        tokens = (numbers * 7919 % self._vocabulary).reshape(2, _LENGTH)
        return _Reference(tokens, _centered(to_numpy(self._weights(mx.array(tokens), caches))))

    def _reference(self, draw: int) -> _Reference:
        if draw == len(self._references):
            self._references.append(self._run_stock(draw, make_prompt_cache(self._weights.module)))
        return self._references[draw]

    def _check_logits(self, network: Network, steps: _Steps) -> None:
        for kernels in network.kernels:
            kernels.exact.resize(_MOST_SEQUENCES)
        dtypes = {group.dtype for group in network.spec.groups}
        tolerance = _FLOAT32_TOLERANCE if dtypes == {"float32"} else _TOLERANCE
        # Rounding can tip a token to another expert, which moves its logits as a fault would. A
        # fault shows again with other tokens, and such chance does not. So each row keeps its best.
        errors = np.array(np.inf)
        for draw in range(_EXPERT_DRAWS if has_experts(self._weights.module) else 1):
            errors = np.minimum(errors, self._errors(network, steps, self._reference(draw)))
            error = np.max([np.median(errors), np.max(errors) / 4])  # one row gets more slack
            if error <= tolerance:
                return
        precision = max((mx.finfo(getattr(mx, dtype)).eps for dtype in dtypes), default=0)
        if not (error <= _WIDEST_TOLERANCE and error <= 2 * self._sensitivity(precision)):
            raise FloatingPointError(f"its logits differ from mlx-lm's by {np.max(errors):.0%}")

    def _errors(self, network: Network, steps: _Steps, reference: _Reference) -> list[float]:
        """Run the steps, and return how far each part's logits are from mlx-lm's."""
        errors = []
        for step in steps:
            output = network.forward(
                [_sequence_input(network, reference.tokens, *part) for part in step]
            )
            mx.eval(output.pending)
            output.keep()
            expected = [reference.logits[sequence % 2, end - 1] for sequence, _, end in step]
            errors += _distances(output.logits, np.stack(expected))
        return errors

    def _sensitivity(self, precision: float) -> float:
        """Measure how far mlx-lm's own logits move when its cache is off by a rounding error.

        A deep model with sharp attention can amplify that to a tenth.
        """
        caches = make_prompt_cache(self._weights.module)
        random = np.random.default_rng(0)

        def nudged(x: Any) -> Any:
            if not (isinstance(x, mx.array) and mx.issubdtype(x.dtype, mx.floating)):
                return x
            factors = 1 + random.uniform(-precision / 2, precision / 2, x.shape)
            return (x * mx.array(factors, mx.float32)).astype(x.dtype)

        errors = []
        for at in range(_LENGTH):
            logits = self._weights(mx.array(self._references[0].tokens[:, at : at + 1]), caches)
            errors += _distances(logits[:, 0], self._expected[:, at])
            for cache in flat_caches(caches):
                vars(cache).update(tree_map(nudged, vars(cache)))
        return float(np.median(errors))


def _sequence_input(
    network: Network, tokens: np.ndarray, sequence: int, start: int, end: int
) -> SequenceInput:
    page_table = np.array([~sequence], np.int32)  # a negative entry names an exact page
    spans = [Span(start, end - start, page_table)] * len(network.kernels)
    state = sequence if network.spec.state else None
    return SequenceInput(tokens[sequence % 2, start:end], start, spans, state, logits=1)


def _distances(logits: Array, expected: np.ndarray) -> list[float]:
    """Return each row's relative error."""
    gaps = np.linalg.norm(_centered(to_numpy(logits)) - expected, axis=-1)
    return list(gaps / (np.linalg.norm(expected, axis=-1) + 1e-30))


def _centered(logits: np.ndarray) -> np.ndarray:
    return logits - logits.mean(-1, keepdims=True)
