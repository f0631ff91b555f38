"""Ragged passes that any recurrent kernels must get right, judged by NumPy in float64."""

import mlx.core as mx
import numpy as np

from kvmem_core.backends.interface import Rule, StateSpan, to_numpy
from kvmem_core.cache.spec import Field

CHANNELS, TAPS, HEADS, GROUPS, VALUES, KEYS = 272, 4, 4, 2, 48, 64
# For each pass, each sequence's tokens, its guesses, and how many of those prove right.
PASSES = [
    [(37, 0, 0), (1, 0, 0), (2, 0, 0)],
    [(1, 0, 0), (16, 0, 0), (5, 4, 2)],
    [(3, 2, 0), (4, 3, 3), (17, 0, 0)],
    [(1, 0, 0), (1, 0, 0), (1, 0, 0)],
]


def fields(dtype):
    return Field("a", (TAPS - 1, CHANNELS), dtype), Field("b", (HEADS, VALUES, KEYS), "float32")


def _advance(state, x, q, k, v, rate, gate, weight, bias, rule):
    window = np.vstack([state[0], x])
    log_decay, step_bias, skip = (None if a is None else to_numpy(a) for a in rule[:3])
    step = np.clip(np.logaddexp(0, rate + step_bias), *rule.limits)
    memory = state[1] * np.exp(-np.exp(log_decay) * step)[:, None, None]
    q, k = (np.repeat(a, HEADS // GROUPS, axis=0)[..., None] for a in (q, k))
    change = step[:, None] * v
    if skip is None:
        change = (v - (memory @ k)[..., 0]) / (1 + np.exp(-gate))[:, None]
    memory = memory + change[..., None] * k.swapaxes(1, 2)
    y = (memory @ q)[..., 0] + (0 if skip is None else skip[:, None] * v)
    return (window[1:], memory), (window * weight[..., 0].T).sum(0) + bias, y


def assert_matches_numpy(make_states, delta, dtype, limit):
    """Between passes the states go through their stored bytes into new slots, as in a restart."""
    rng = np.random.default_rng(0)

    def draw(*shape, scale=1.0):
        return mx.array(rng.standard_normal(shape, np.float32) * scale).astype(getattr(mx, dtype))

    weight, bias = draw(CHANNELS, TAPS, 1), draw(CHANNELS)
    rule = Rule(draw(HEADS).astype(mx.float32) - 2, draw(HEADS))
    rule = rule if delta else rule._replace(skip=draw(HEADS), limits=(0.25, 1.5))
    states = make_states(fields(dtype))
    known = [tuple(np.zeros(field.shape) for field in fields(dtype))] * 3
    for number, counts in enumerate(PASSES):
        spans = [StateSpan(s, not number, n, guesses) for s, (n, guesses, _) in enumerate(counts)]
        total, step = sum(span.count for span in spans), states.begin(spans, {})
        x, q, k = draw(total, CHANNELS), *(draw(total, GROUPS, KEYS, scale=0.12) for _ in "qk")
        v, rate, gate = draw(total, HEADS, VALUES), draw(total, HEADS), draw(total, HEADS)
        filtered = step.convolve(0, x, weight, bias)
        scanned = step.scan(1, q, k, v, rate, gate if delta else None, rule)
        mx.eval(step.pending())
        rows = zip(*map(to_numpy, (filtered, scanned, x, q, k, v, rate, gate)), strict=True)
        for slot, (count, guesses, right) in enumerate(counts):
            state = known[slot]
            for place in range(count):
                *got, inputs = *(row := next(rows))[:2], row[2:]
                state, *expected = _advance(state, *inputs, to_numpy(weight), to_numpy(bias), rule)
                for ours, theirs in zip(got, expected, strict=True):
                    assert np.linalg.norm(ours - theirs) < limit * np.linalg.norm(theirs)
                if place == count - 1 - guesses + right:
                    known[slot] = state
            states.keep(slot, step.results()[slot][right])
        stored, states = states.read([2, 0, 1]), make_states(fields(dtype))
        states.write([2, 0, 1], stored)
        last = stored[0, fields(dtype)[0].nbytes :].copy().view(np.float32)
        assert np.linalg.norm(last - known[2][1].ravel()) < limit * np.linalg.norm(last)
