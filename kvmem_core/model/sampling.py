"""Sampling a batch in which each request has its own settings and its own random stream."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from kvmem_core.backends import device
from kvmem_core.backends.interface import Array, Choice, DeviceLogits, to_numpy
from kvmem_core.options import Options
from kvmem_core.types import TokenLogprob

_GREEDY_BELOW = 1e-5
_NONE = np.zeros(0, int)
_NO_KEY = np.zeros(2, np.uint32)


class Sampler:
    """One request's sampling state. `prompt` counts towards `repetition_penalty` only."""

    def __init__(self, options: Options, prompt: Sequence[int] | np.ndarray = ()) -> None:
        self.options = options
        self._prompt = np.unique(prompt).astype(int) if options.repetition_penalty != 1 else _NONE
        self.greedy = options.temperature < _GREEDY_BELOW
        self.filters = not self.greedy and bool(options.top_k or options.top_p < 1)
        self.counts: collections.Counter[int] = collections.Counter()
        self.penalises = options.repetition_penalty != 1 or any(
            (options.presence_penalty, options.frequency_penalty)
        )
        self._keys: collections.deque[np.ndarray] = collections.deque()
        # Rows that stay on the device: building and uploading them would slow every step.
        self._factors: Array | None = None
        self._bias: Array | None = None
        self._bias_mask: np.ndarray | None = None  # the mask that `_bias` includes

    @functools.cached_property
    def random(self) -> np.random.Generator:
        seed = self.options.seed
        return np.random.default_rng(None if seed is None else seed % 2**64)

    def key(self, ahead: int = 0) -> np.ndarray:
        """Return MLX's random key for the next token, or a later one. It is the same each time."""
        while len(self._keys) <= ahead:
            self._keys.append(self.random.integers(2**32, size=2, dtype=np.uint32))
        return self._keys[ahead]

    def choice(self, row: int, ahead: int, mask: np.ndarray | None) -> Choice:
        """Describe a draw, for a backend that makes it itself."""
        options = self.options
        return Choice(
            row,
            0 if self.greedy else options.temperature,
            options.top_k or 0,
            options.top_p,
            options.min_p,
            _NO_KEY if self.greedy else self.key(ahead),
            mask,
            self._edits() if self.penalises or options.logit_bias else None,
        )

    def _edits(self) -> np.ndarray:
        """Return a row for each token whose logit changes: its id, its factor and its bias."""
        options = self.options
        biases = options.logit_bias or {}
        generated = np.fromiter(self.counts if self.penalises else (), int)
        counts = np.fromiter(self.counts.values(), int, len(generated))
        seen = np.union1d(self._prompt, generated)
        tokens = np.union1d(seen, np.fromiter(biases, int))
        edits = np.zeros((len(tokens), 3), np.float32)
        edits[:, 0] = tokens
        edits[:, 1] = np.where(np.isin(tokens, seen), options.repetition_penalty, 1)
        edits[tokens.searchsorted(generated), 2] = self._additive_penalties(counts)
        edits[tokens.searchsorted(list(biases)), 2] += list(biases.values())
        return edits

    def _additive_penalties(self, counts: np.ndarray) -> np.ndarray:
        return -self.options.presence_penalty - self.options.frequency_penalty * counts

    def note(self, token: int) -> None:
        """Record a sampled token."""
        if self._factors is not None and token not in self.counts:
            self._factors[token] = self.options.repetition_penalty
        self.counts[token] += 1
        if self._keys:
            self._keys.popleft()

    def bias(self, xp: Any, mask: np.ndarray | None, size: int) -> Array | None:
        """What to add to the logits: `logit_bias`, the two additive penalties, and the mask."""
        options = self.options
        biases = options.logit_bias
        penalised = bool(self.counts and (options.presence_penalty or options.frequency_penalty))
        if mask is None and not penalised and not biases:
            return None
        if self._bias is not None and self._bias_mask is mask and not penalised:
            return self._bias
        bias = np.zeros(size, np.float32)
        if penalised:
            counts = np.array(list(self.counts.values()))
            bias[list(self.counts)] = self._additive_penalties(counts)
        if biases:
            bias[list(biases)] += list(biases.values())
        row = xp.array(bias if mask is None else np.where(mask, bias, np.float32(-np.inf)))
        if mask is None or not mask.flags.writeable:  # a read-only mask comes again and again
            self._bias = row
            self._bias_mask = mask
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


class Row(NamedTuple):
    """A row of logits to sample from."""

    place: int  # its index in the step's logits
    sampler: Sampler
    mask: np.ndarray | None = None
    ahead: int = 0  # the draft tokens between the last accepted token and this one


class Draw:
    """One sampled token for each of some rows. No sampler changes until `take` is called."""

    def __init__(self, logits: Array, rows: Sequence[Row]) -> None:
        self.rows = rows
        self.pending: list[Array] = []
        if isinstance(logits, DeviceLogits):
            self.inputs = logits  # the next step reads its tokens on the device
            self._raw: Any = [
                None if row.sampler.options.top_logprobs is None else logits[row.place]
                for row in rows
            ]
            self._wait = logits.choose([r.sampler.choice(r.place, r.ahead, r.mask) for r in rows])
            return
        # The same code runs in NumPy and in MLX.
        xp: Any = device.array_library()
        scores = to_numpy(logits) if xp is np else logits.astype(mx.float32)
        if len(rows) < len(scores):
            scores = scores[xp.array([row.place for row in rows])]
        self._raw = scores
        with np.errstate(invalid="ignore", over="ignore"):
            # Finite unless a logit is NaN or +inf. Models may use -inf to bar a token.
            total = xp.sum(xp.maximum(scores, -1e30) * 1e-6, axis=-1)
            scores = _adjusted(xp, scores, rows)
            if not all(row.sampler.greedy for row in rows):
                scores = _perturbed(xp, scores, rows)
            tokens = xp.argmax(scores, axis=-1)
        # The next step's tokens. They are a copy, since MLX moves an array that the host reads.
        self.inputs = tokens.astype(xp.int32)
        self.pending = [] if xp is np else [tokens, self.inputs, total]
        self._wait = lambda: list(
            zip(tokens.tolist(), map(math.isfinite, total.tolist()), strict=True)
        )

    @staticmethod
    def runs_ahead(logits: Array) -> bool:
        """Whether to sample all of a draft's rows at once. On a CPU that would save nothing."""
        return isinstance(logits, DeviceLogits) or device.array_library() is mx

    def wait(self) -> "Draw":
        """Read the tokens from the device."""
        self._drawn = self._wait()
        return self

    def take(self, index: int) -> Sample:
        """Give one row's token to its sampler, and return it."""
        token, finite = self._drawn[index]
        sampler = self.rows[index].sampler
        sampler.note(token)
        top = sampler.options.top_logprobs
        if top is None or not finite:
            return Sample(token, finite, None)
        return Sample(token, finite, _logprob(self._raw[index], token, top))


def _adjusted(xp: Any, scores: Array, rows: Sequence[Row]) -> Array:
    """Apply penalties, biases and masks."""
    size = scores.shape[-1]
    if any(row.sampler.options.repetition_penalty != 1 for row in rows):
        factors = xp.stack([row.sampler.repetition(xp, size) for row in rows])
        scores = xp.where(scores > 0, scores / factors, scores * factors)
    biases = [row.sampler.bias(xp, row.mask, size) for row in rows]
    if all(bias is None for bias in biases):
        return scores
    return scores + xp.stack([xp.zeros(size, xp.float32) if b is None else b for b in biases])


def _perturbed(xp: Any, scores: Array, rows: Sequence[Row]) -> Array:
    """Add Gumbel noise, so that each row's maximum is a sample from its distribution.

    Unlike a search of the cumulative sum, this lets rounding change the token only in a near tie.
    """
    samplers = [row.sampler for row in rows]
    size = scores.shape[-1]
    scores = scores / _column(xp, [1 if s.greedy else s.options.temperature for s in samplers])
    scores = scores - xp.max(scores, axis=-1, keepdims=True)
    min_ps = [sampler.options.min_p for sampler in samplers]
    floor = _column(xp, [math.log(min_p) if min_p else -math.inf for min_p in min_ps])
    if any(sampler.filters for sampler in samplers):
        filters = _column(xp, [sampler.filters for sampler in samplers], bool)
        floor = xp.where(filters, xp.maximum(floor, _lowest_kept(xp, scores, samplers)), floor)
    if xp is np:
        uniform = np.stack([sampler.random.random(size, np.float32) for sampler in samplers])
    else:
        keys = mx.array(np.stack([row.sampler.key(row.ahead) for row in rows]))
        uniform = mx.vmap(lambda key: mx.random.uniform(shape=(size,), key=key))(keys)
    noise = -xp.log(-xp.log(xp.maximum(uniform, 1e-20)))
    noise = noise * _column(xp, [0 if sampler.greedy else 1 for sampler in samplers])
    return xp.where(scores >= floor, scores + noise, -math.inf)


def _lowest_kept(xp: Any, scores: Array, samplers: list[Sampler]) -> Array:
    """Return each row's lowest score that passes its `top_k` and then its `top_p`."""
    size = scores.shape[-1]
    options = [sampler.options for sampler in samplers]
    # With top-k, only the best k need sorting.
    largest_k = max(min(s.options.top_k or size, size) for s in samplers if s.filters)
    negated = -scores
    if largest_k < size:
        negated = xp.partition(negated, largest_k, axis=-1)[:, :largest_k]
    ranked = -xp.sort(negated, axis=-1)
    top_k = _column(xp, [min(each.top_k or size, largest_k) for each in options], np.int32)
    mass = xp.cumsum(xp.exp(ranked) * (xp.arange(largest_k) < top_k), axis=-1)
    # A top_p of 1 becomes 2, so that rounding in the sum drops no token.
    top_p = _column(xp, [each.top_p if each.top_p < 1 else 2 for each in options])
    last_rank = xp.sum(mass < top_p * mass[:, -1:], axis=-1, keepdims=True)
    return xp.take_along_axis(ranked, xp.minimum(last_rank, top_k - 1), axis=-1)


def _column(xp: Any, values: list[Any], dtype: type = np.float32) -> Array:
    """One value for each row, in a shape that broadcasts over the vocabulary."""
    return xp.array(np.array(values, dtype)[:, None])


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _logprob(logits: Array, token: int, top: int) -> TokenLogprob:
    logprobs = log_softmax(np.asarray(logits))
    best = np.argpartition(-logprobs, min(top, len(logprobs) - 1))[:top]
    best = best[np.lexsort((best, -logprobs[best]))]
    ranked = dict(zip(best.tolist(), logprobs[best].tolist(), strict=True))
    return TokenLogprob(token, float(logprobs[token]), ranked)
