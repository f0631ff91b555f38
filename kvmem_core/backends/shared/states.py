"""Recurrent states as MLX arrays, advanced by mlx-lm's own functions."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models.gated_delta import gated_delta_update
from mlx_lm.models.ssm import ssm_update

from kvmem_core.backends.interface import Rule, StateSpan
from kvmem_core.backends.shared.rows import from_bytes, to_bytes
from kvmem_core.cache.spec import Field
from kvmem_core.cache.storage import Rows


class StateRow(NamedTuple):
    """One sequence's state: a row of a batch's arrays. Those are not split, to save copies."""

    arrays: list[mx.array]
    row: int


def gather(states: Sequence[StateRow]) -> list[mx.array]:
    """Return the fields of these states as one batch, without a copy if they are one already."""
    first = states[0].arrays
    in_order = all(arrays is first and row == index for index, (arrays, row) in enumerate(states))
    if in_order and len(first[0]) == len(states):
        return first
    return [
        mx.contiguous(mx.concatenate([arrays[field][row : row + 1] for arrays, row in states]))
        for field in range(len(first))
    ]


class ArrayStates:
    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = fields
        self.slots: dict[int, StateRow] = {}
        self.row_bytes = sum(field.nbytes for field in fields)

    def begin(self, spans: Sequence[StateSpan], before: dict[int, StateRow]) -> "_Pass":
        zeros = StateRow([mx.zeros((1, *f.shape), getattr(mx, f.dtype)) for f in self.fields], 0)
        sources = [zeros if s.fresh else before.get(s.slot) or self.slots[s.slot] for s in spans]
        return _Pass(self.fields, spans, sources)

    def keep(self, slot: int, state: StateRow) -> None:
        self.slots[slot] = state

    def resize(self, capacity: int) -> None:
        self.slots = {slot: held for slot, held in self.slots.items() if slot < capacity}

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            if source in self.slots:  # a sequence that has not run yet has no state
                # `contiguous` lets go of the larger buffer that a state may be a view of.
                arrays = [mx.contiguous(array) for array in gather([self.slots[source]])]
                mx.eval(arrays)
                self.keep(target, StateRow(arrays, 0))

    def read(self, slots: Sequence[int]) -> Rows:
        arrays = gather([self.slots[slot] for slot in slots])
        return np.array(mx.concatenate([to_bytes(array, len(slots)) for array in arrays], 1))

    def write(self, slots: Sequence[int], rows: Rows) -> None:
        for slot, row in zip(slots, rows, strict=True):
            arrays = from_bytes(row[None], self.fields)
            mx.eval(arrays)
            self.keep(slot, StateRow(arrays, 0))


class _Round:
    """One batched call: the tokens of one chunk, or one token of each of several sequences."""

    def __init__(self, rows: np.ndarray, start: "list[mx.array] | _Round") -> None:
        self.rows = rows  # `[sequences, tokens]` indices into the pass
        self.start = start  # the states before it, or the round that makes them
        self.arrays: list[mx.array] = []
        self._span = slice(rows[0, 0].item(), rows[-1, -1].item() + 1)
        self._index = None if (np.diff(rows.ravel()) == 1).all() else mx.array(rows.ravel())

    def take(self, x: mx.array) -> mx.array:
        part = x[self._span] if self._index is None else x[self._index]
        return part.reshape(*self.rows.shape, *x.shape[1:])

    def state(self, field: int) -> mx.array:
        if isinstance(self.start, _Round):
            return self.start.arrays[field][: len(self.rows)]
        return self.start[field]


class _Pass:
    def __init__(
        self, fields: Sequence[Field], spans: Sequence[StateSpan], sources: Sequence[StateRow]
    ) -> None:
        self._fields = fields
        self._rounds: list[_Round] = []
        self._results: dict[int, list[StateRow]] = {span.slot: [] for span in spans}
        firsts = np.cumsum([0, *(span.count for span in spans)], dtype=np.int32)
        decodes = []
        for span, first, source in zip(spans, firsts, sources, strict=False):
            if span.count == 1 + span.guesses:
                decodes.append((span, first, source))
            else:
                rows = first + np.arange(span.count, dtype=np.int32)[None]
                self._add(_Round(rows, gather([source])), [span])
        # Drafts advance one token a round, to keep the state after each. With the longest first,
        # each round's sequences are the first ones of the round before.
        decodes.sort(key=lambda decode: -decode[0].count)
        for place in range(decodes[0][0].count if decodes else 0):
            unfinished = [decode for decode in decodes if decode[0].count > place]
            live, starts, held = zip(*unfinished, strict=True)
            start = self._rounds[-1] if place else gather(held)
            self._add(_Round(np.array(starts)[:, None] + place, start), live)
        rows = np.concatenate([each.rows.ravel() for each in self._rounds])
        in_order = (np.diff(rows) == 1).all()
        self._order = None if in_order else mx.array(np.argsort(rows).astype(np.int32))

    def convolve(
        self, field: int, x: mx.array, weight: mx.array, bias: mx.array | None
    ) -> mx.array:
        def step(state: mx.array, x: mx.array) -> tuple[mx.array, mx.array]:
            padded = mx.concatenate([state, x], axis=1)
            y = mx.conv1d(padded, weight, groups=len(weight))
            return y if bias is None else y + bias, mx.contiguous(padded[:, x.shape[1] :])

        return self._run(field, step, x)

    def scan(
        self,
        field: int,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        rate: mx.array,
        gate: mx.array | None,
        rule: Rule,
    ) -> mx.array:
        if gate is None:
            return self._run(field, functools.partial(_mamba, rule), q, k, v, rate)
        return self._run(field, functools.partial(_delta, rule), q, k, v, rate, gate)

    def pending(self) -> list[mx.array]:
        return [array for each in self._rounds for array in each.arrays]

    def results(self) -> dict[int, list[StateRow]]:
        return self._results

    def _add(self, new: _Round, spans: Sequence[StateSpan]) -> None:
        new.arrays += [None] * len(self._fields)
        self._rounds.append(new)
        for row, span in enumerate(spans):
            self._results[span.slot].append(StateRow(new.arrays, row))

    def _run(
        self, field: int, step: Callable[..., tuple[mx.array, ...]], *xs: mx.array
    ) -> mx.array:
        outputs = []
        for each in self._rounds:
            y, state = step(each.state(field), *map(each.take, xs))
            each.arrays[field] = state.astype(getattr(mx, self._fields[field].dtype))
            outputs.append(y.flatten(0, 1))
        output = outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)
        return output if self._order is None else output[self._order]


def _delta(rule: Rule, state: mx.array, *inputs: mx.array) -> tuple[mx.array, mx.array]:
    return gated_delta_update(*inputs, rule.log_decay, rule.step_bias, state)


def _mamba(rule: Rule, state: mx.array, *inputs: mx.array) -> tuple[mx.array, mx.array]:
    q, k, v, rate = inputs
    return ssm_update(v, rule.log_decay, k, q, rule.skip, rate, rule.step_bias, state, rule.limits)
