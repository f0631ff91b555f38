"""Sampling a batch in which each request has its own settings and its own random stream."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from kvmem_core.backends import device
from kvmem_core.backends.base import Array, to_numpy
from kvmem_core.options import Options
from kvmem_core.types import TokenLogprob

_GREEDY_BELOW = 1e-5


class Sampler:
    """One request's sampling state. `prompt` counts towards `repetition_penalty` only."""

    def __init__(self, options: Options, prompt: Sequence[int] | np.ndarray = ()) -> None:
        self.options = options
        self._prompt = np.unique(np.asarray(prompt if options.repetition_penalty != 1 else (), int))
        self.greedy = options.temperature < _GREEDY_BELOW
        self.filters = not self.greedy and bool(options.top_k or options.top_p < 1)
        self.random = np.random.default_rng(None if options.seed is None else options.seed % 2**64)
        self.counts: collections.Counter[int] = collections.Counter()
        self._key: np.ndarray | None = None
        # Rows that stay on the device: building and uploading them would slow every step.
        self._factors: Array | None = None
        self._bias: tuple[np.ndarray | None, Array] | None = None  # and the mask that it holds

    def key(self) -> np.ndarray:
        """MLX's random key for the next token. It stays the same until that token is noted."""
        if self._key is None:
            self._key = self.random.integers(2**32, size=2, dtype=np.uint32)
        return self._key

    def note(self, token: int) -> None:
        """Record a sampled token."""
        if self._factors is not None and token not in self.counts:
            self._factors[token] = self.options.repetition_penalty
        self.counts[token] += 1
        self._key = None

    def bias(self, xp: Any, mask: np.ndarray | None, size: int) -> Array | None:
        """What to add to the logits: `logit_bias`, the two additive penalties, and the mask."""
        presence, frequency = self.options.presence_penalty, self.options.frequency_penalty
        penalised, given = bool((presence or frequency) and self.counts), self.options.logit_bias
        if mask is None and not penalised and not given:
            return None
        if self._bias and self._bias[0] is mask and not penalised:
            return self._bias[1]
        bias = np.zeros(size, np.float32)
        if penalised:
            bias[list(self.counts)] = -presence - frequency * np.array(list(self.counts.values()))
        if given:
            bias[list(given)] += list(given.values())
        row = xp.array(bias if mask is None else np.where(mask, bias, np.float32(-np.inf)))
        if mask is None or not mask.flags.writeable:
            self._bias = mask, row
        return row

    def repetition(self, xp: Any, size: int) -> Array:
        """`repetition_penalty` for each token of the prompt and the reply, and 1 for the others."""
        if self.options.repetition_penalty == 1:
            return xp.ones(size, xp.float32)
        if self._factors is None:
            factors = np.ones(size, np.float32)
            factors[self._prompt] = self.options.repetition_penalty
            self._factors = xp.array(factors)
        return self._factors


class Sample(NamedTuple):
    token: int
    finite: bool  # False if the model's output was NaN or infinite
    logprob: TokenLogprob | None


class Draw:
    """A token for each row of logits. On a GPU it is lazy, and may be dropped without a trace."""

    def __init__(
        self, logits: Array, samplers: Sequence[Sampler], masks: Sequence[np.ndarray | None]
    ) -> None:
        # The same code runs in NumPy and in MLX.
        xp: Any = device.array_library()
        self._samplers = samplers
        self._raw = scores = to_numpy(logits) if xp is np else logits.astype(mx.float32)
        size = scores.shape[-1]
        if any(sampler.options.repetition_penalty != 1 for sampler in samplers):
            factors = xp.stack([sampler.repetition(xp, size) for sampler in samplers])
            scores = xp.where(scores > 0, scores / factors, scores * factors)
        biases = [one.bias(xp, mask, size) for one, mask in zip(samplers, masks, strict=True)]
        if any(bias is not None for bias in biases):
            rows = [xp.zeros(size, xp.float32) if bias is None else bias for bias in biases]
            scores = scores + xp.stack(rows)
        with np.errstate(invalid="ignore", over="ignore"):
            if not all(sampler.greedy for sampler in samplers):
                scores = _perturbed(xp, scores, samplers)
            self._tokens = xp.argmax(scores, axis=-1)
            self._total = xp.sum(xp.maximum(self._raw, -1e30) * 1e-6, axis=-1)
        # For the next step. It is a copy, since MLX moves an array that the host reads.
        self.inputs = self._tokens.astype(xp.int32)
        self.pending: list[Array] = [] if xp is np else [self._tokens, self.inputs, self._total]

    def take(self) -> list[Sample]:
        samples = []
        for row, (sampler, token, check) in enumerate(
            zip(self._samplers, self._tokens.tolist(), self._total.tolist(), strict=True)
        ):
            sampler.note(token)
            top, finite = sampler.options.top_logprobs, math.isfinite(check)
            logprob = None
            if top is not None and finite:
                logprob = _logprob(np.asarray(self._raw[row]), token, top)
            samples.append(Sample(token, finite, logprob))
        return samples


def _perturbed(xp: Any, scores: Array, samplers: Sequence[Sampler]) -> Array:
    """Scores whose maximum is a sample. Gumbel noise lets rounding change only a near tie."""

    def column(values: list[Any], dtype: type = np.float32) -> Array:
        return xp.array(np.array(values, dtype)[:, None])

    options, size = [sampler.options for sampler in samplers], scores.shape[-1]
    scores = scores / column([1 if s.greedy else s.options.temperature for s in samplers])
    scores = scores - xp.max(scores, axis=-1, keepdims=True)
    floor = column([math.log(o.min_p) if o.min_p else -math.inf for o in options])
    if any(sampler.filters for sampler in samplers):
        ranked = -xp.sort(-scores, axis=-1)
        top_k = column([min(o.top_k or size, size) for o in options], np.int32)
        weights = xp.exp(ranked) * (xp.arange(size) < top_k)
        mass = xp.cumsum(weights, axis=-1)
        top_p = column([o.top_p if o.top_p < 1 else 2 for o in options])
        inside = xp.sum(mass < top_p * mass[:, -1:], axis=-1, keepdims=True)
        last = xp.take_along_axis(ranked, xp.minimum(inside, top_k - 1), axis=-1)
        floor = xp.maximum(floor, last)
    if xp is np:
        uniform = np.stack([s.random.random(size, np.float32) for s in samplers])
    else:
        keys = mx.array(np.stack([sampler.key() for sampler in samplers]))
        uniform = mx.vmap(lambda key: mx.random.uniform(shape=(size,), key=key))(keys)
    noise = -xp.log(-xp.log(xp.maximum(uniform, 1e-20)))
    noise = noise * column([not sampler.greedy for sampler in samplers])
    return xp.where(scores >= floor, scores + noise, -math.inf)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _logprob(logits: np.ndarray, token: int, top: int) -> TokenLogprob:
    logprobs = log_softmax(logits)
    best = np.argpartition(-logprobs, min(top, len(logprobs) - 1))[:top]
    best = best[np.lexsort((best, -logprobs[best]))]
    ranked = dict(zip(best.tolist(), logprobs[best].tolist(), strict=True))
    return TokenLogprob(token, float(logprobs[token]), ranked)
