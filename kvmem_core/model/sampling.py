"""Sampling a batch in which each request has its own settings and its own random stream."""

import collections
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


class Sampler:
    """One request's sampling state. `prompt` counts towards `repetition_penalty` only."""

    def __init__(self, options: Options, prompt: Sequence[int] | np.ndarray = ()) -> None:
        self.options = options
        self._prompt = np.unique(np.asarray(prompt if options.repetition_penalty != 1 else (), int))
        self.greedy = options.temperature < _GREEDY_BELOW
        self.filters = not self.greedy and bool(options.top_k or options.top_p < 1)
        self.random = np.random.default_rng(None if options.seed is None else options.seed % 2**64)
        self.counts: collections.Counter[int] = collections.Counter()
        self.penalises = options.repetition_penalty != 1 or any(
            (options.presence_penalty, options.frequency_penalty)
        )
        self._keys: collections.deque[np.ndarray] = collections.deque()
        # Rows that stay on the device: building and uploading them would slow every step.
        self._factors: Array | None = None
        self._bias: tuple[np.ndarray | None, Array] | None = None  # and the mask that it holds

    def key(self, ahead: int = 0) -> np.ndarray:
        """Return MLX's random key for the next token, or a later one. Asking never changes it."""
        while len(self._keys) <= ahead:
            self._keys.append(self.random.integers(2**32, size=2, dtype=np.uint32))
        return self._keys[ahead]

    def choice(self, row: int, ahead: int, mask: np.ndarray | None) -> Choice:
        """Describe a draw, for a backend that makes it itself."""
        o, edits = self.options, None
        if self.penalises or o.logit_bias:
            given = o.logit_bias or {}
            said = np.fromiter(self.counts if self.penalises else (), int)
            seen = np.union1d(self._prompt, said)
            tokens = np.union1d(seen, np.fromiter(given, int))
            edits = np.zeros((len(tokens), 3), np.float32)
            edits[:, 0], edits[:, 1] = (
                tokens,
                np.where(np.isin(tokens, seen), o.repetition_penalty, 1),
            )
            counts = np.fromiter(self.counts.values(), int, len(said))
            edits[tokens.searchsorted(said), 2] = -o.presence_penalty - o.frequency_penalty * counts
            edits[tokens.searchsorted(list(given)), 2] += list(given.values())
        temperature = 0 if self.greedy else o.temperature
        return Choice(
            row, temperature, o.top_k or 0, o.top_p, o.min_p, self.key(ahead), mask, edits
        )

    def note(self, token: int) -> None:
        """Record a sampled token."""
        if self._factors is not None and token not in self.counts:
            self._factors[token] = self.options.repetition_penalty
        self.counts[token] += 1
        if self._keys:
            self._keys.popleft()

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


class Row(NamedTuple):
    """A row of logits to sample, for the token that is `ahead` places after the sampler's next."""

    place: int
    sampler: Sampler
    mask: np.ndarray | None = None
    ahead: int = 0


class Draw:
    """A token for some rows of logits. On a GPU it is lazy, and may be dropped without a trace."""

    def __init__(self, logits: Array, rows: Sequence[Row]) -> None:
        self.rows = rows
        self.pending: list[Array] = []
        if isinstance(logits, DeviceLogits):
            self.inputs = logits  # the device keeps the tokens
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
            total = xp.sum(xp.maximum(scores, -1e30) * 1e-6, axis=-1)
            scores = _adjusted(xp, scores, rows)
            if not all(row.sampler.greedy for row in rows):
                scores = _perturbed(xp, scores, rows)
            tokens = xp.argmax(scores, axis=-1)
        # For the next step. It is a copy, since MLX moves an array that the host reads.
        self.inputs = tokens.astype(xp.int32)
        self.pending = [] if xp is np else [tokens, self.inputs, total]
        self._wait = lambda: list(
            zip(tokens.tolist(), map(math.isfinite, total.tolist()), strict=True)
        )

    @staticmethod
    def runs_ahead(logits: Array) -> bool:
        """Whether to draw for drafts at once. On a CPU, each draw costs as much as any other."""
        return isinstance(logits, DeviceLogits) or device.array_library() is mx

    def wait(self) -> "Draw":
        """Read the tokens from the device."""
        self._drawn = self._wait()
        return self

    def take(self, index: int) -> Sample:
        """Give one row's token to its sampler, and return it."""
        sampler, (token, finite) = self.rows[index].sampler, self._drawn[index]
        sampler.note(token)
        top = sampler.options.top_logprobs
        wanted = top is not None and finite
        return Sample(
            token, finite, _logprob(self._raw[index], token, top or 0) if wanted else None
        )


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
    """Return scores whose maximum is a sample. With Gumbel noise, rounding tips only ties."""
    samplers = [row.sampler for row in rows]

    def column(values: list[Any], dtype: type = np.float32) -> Array:
        return xp.array(np.array(values, dtype)[:, None])

    options, size = [sampler.options for sampler in samplers], scores.shape[-1]
    scores = scores / column([1 if s.greedy else s.options.temperature for s in samplers])
    scores = scores - xp.max(scores, axis=-1, keepdims=True)
    floor = column([math.log(o.min_p) if o.min_p else -math.inf for o in options])
    if any(sampler.filters for sampler in samplers):
        # With top-k, only the best k need sorting.
        most = max(min(s.options.top_k or size, size) for s in samplers if s.filters)
        best = -scores if most == size else xp.partition(-scores, most, axis=-1)[:, :most]
        ranked = -xp.sort(best, axis=-1)
        top_k = column([min(o.top_k or most, most) for o in options], np.int32)
        mass = xp.cumsum(xp.exp(ranked) * (xp.arange(most) < top_k), axis=-1)
        top_p = column([o.top_p if o.top_p < 1 else 2 for o in options])
        inside = xp.sum(mass < top_p * mass[:, -1:], axis=-1, keepdims=True)
        last = xp.take_along_axis(ranked, xp.minimum(inside, top_k - 1), axis=-1)
        floor = xp.where(
            column([s.filters for s in samplers], bool), xp.maximum(floor, last), floor
        )
    if xp is np:
        uniform = np.stack([s.random.random(size, np.float32) for s in samplers])
    else:
        keys = mx.array(np.stack([row.sampler.key(row.ahead) for row in rows]))
        uniform = mx.vmap(lambda key: mx.random.uniform(shape=(size,), key=key))(keys)
    noise = -xp.log(-xp.log(xp.maximum(uniform, 1e-20)))
    noise = noise * column([not sampler.greedy for sampler in samplers])
    return xp.where(scores >= floor, scores + noise, -math.inf)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _logprob(logits: Array, token: int, top: int) -> TokenLogprob:
    logprobs = log_softmax(np.asarray(logits))
    best = np.argpartition(-logprobs, min(top, len(logprobs) - 1))[:top]
    best = best[np.lexsort((best, -logprobs[best]))]
    ranked = dict(zip(best.tolist(), logprobs[best].tolist(), strict=True))
    return TokenLogprob(token, float(logprobs[token]), ranked)
