"""Where mlx-lm's recurrent layers meet our states.

A layer keeps its own code, and sees each token as a sequence of its own. Its cache gives an empty
past to the convolution and a handle to the scan. Stand-ins for those two then run the kernels,
which know the sequence of each token. A layer that does more with its state fails the probe.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import gated_delta, ssm
from mlx_lm.models.cache import ArraysCache

from kvmem_core.backends.interface import Array, Rule, StatePass, StateSpan, is_convolution
from kvmem_core.backends.shared.rebind import mix_in, rebind
from kvmem_core.backends.shared.states import StateRow, gather
from kvmem_core.cache.spec import Field
from kvmem_core.model.layer_map import RecurrentLayer, dtype_name


class Recurrence:
    """One pass's kernels, and the fields that the model has yet to advance."""

    def __init__(self, step: StatePass, fields: Sequence[Field], batch: int) -> None:
        self.step, self.fields, self.batch = step, fields, batch
        self.left = set(range(len(fields)))


class _Handle(NamedTuple):
    recurrence: Recurrence
    field: int

    def claim(self, shape: tuple[int, ...]) -> StatePass:
        if self.recurrence.fields[self.field].shape != shape:
            raise TypeError("a recurrent layer's state does not fit its inputs")
        self.recurrence.left.remove(self.field)
        return self.recurrence.step


# A convolution is not told of the cache. It belongs to the state that its layer has just read.
_last_read: contextvars.ContextVar[_Handle | None] = contextvars.ContextVar("state", default=None)


class RaggedCache:
    """One layer's cache for one pass, with what mlx-lm's layers use of an `ArraysCache`."""

    lengths = left_padding = None

    def __init__(self, recurrence: Recurrence, fields: Sequence[int | None]) -> None:
        self._recurrence, self._fields = recurrence, fields

    def __getitem__(self, index: int) -> Any:
        if (place := self._fields[index]) is None:
            return None
        handle, field = _Handle(self._recurrence, place), self._recurrence.fields[place]
        if not is_convolution(field):
            return handle
        _last_read.set(handle)
        return mx.zeros((self._recurrence.batch, 0, field.shape[1]), getattr(mx, field.dtype))

    def __setitem__(self, index: int, value: Any) -> None:
        """Do nothing: the kernels write the states."""

    def advance(self, count: int) -> None: ...

    def make_mask(self, length: int, **_: Any) -> None: ...


def forget_read() -> None:
    """Drop a state that was read by a pass that failed before its convolution."""
    _last_read.set(None)


class _Convolution(dict[str, Any]):
    def __call__(self, x: Array) -> Array:
        if not (handle := _last_read.get()):
            return super().__call__(x)  # type: ignore[misc]
        forget_read()
        channels, taps, _ = self["weight"].shape
        step = handle.claim((taps - 1, channels))
        y = step.convolve(handle.field, _by_token(x), self["weight"], self.get("bias"))
        return y.reshape(x.shape)


def _by_token(x: Array) -> Array:
    return x.reshape(-1, *x.shape[2:])


def _scan(handle: _Handle, rule: Rule, *inputs: Array) -> tuple[Array, _Handle]:
    q, k, v, rate, gate = (None if x is None else _by_token(x) for x in inputs)
    assert k is not None and v is not None and rate is not None
    if rate.shape != v.shape[:2] or v.shape[1] % k.shape[1]:
        raise TypeError("a scan's decay is not one number for each head")
    step = handle.claim((*v.shape[1:], k.shape[2]))
    return step.scan(handle.field, q, k, v, rate, gate, rule).reshape(inputs[2].shape), handle


def _or_stock(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    def update(*args: Any, **options: Any) -> Any:
        ragged = any(isinstance(value, _Handle) for value in (*args, options.get("state")))
        return (ours if ragged else stock)(*args, **options)

    return update


# Their names are mlx-lm's, since models may pass any of them as a keyword.
def _delta(
    q: Array, k: Array, v: Array, a: Array, b: Array, A_log: Array, dt_bias: Array,
    state: _Handle, mask: None = None, *, use_kernel: bool = True,
) -> tuple[Array, _Handle]:  # fmt: skip
    return _scan(state, Rule(A_log, dt_bias), q, k, v, a, b)


def _mamba(
    hidden_states: Array, A_log: Array, B: Array, C: Array, D: Array, dt: Array, dt_bias: Array,
    state: _Handle, time_step_limit: tuple[float, float] = (0.001, 100.0), mask: None = None,
    lengths: None = None,
) -> tuple[Array, _Handle]:  # fmt: skip
    low, high = time_step_limit
    rule = Rule(A_log, dt_bias, D, (float(low), min(float(high), 1e30)))
    return _scan(state, rule, C, B, hidden_states, dt, None)


_UPDATES = {
    "gated_delta_update": _or_stock(gated_delta.gated_delta_update, _delta),
    "ssm_update": _or_stock(ssm.ssm_update, _mamba),
}


def attach(module: Any) -> None:
    """Put the stand-ins into one module. With stock caches it computes what it did before."""
    rebind(module, **_UPDATES)
    if isinstance(module, nn.Conv1d) and not isinstance(module, _Convolution):
        settings = module.stride, module.padding, module.dilation, module.groups
        if settings == (1, 0, 1, len(module.weight)) and module.weight.shape[2] == 1:
            mix_in(module, _Convolution)


class StockStates:
    """mlx-lm's own caches for a pass, for recurrent layers that our kernels do not cover."""

    def __init__(
        self, storage: Any, spans: Sequence[StateSpan], before: dict[int, StateRow]
    ) -> None:
        self._spans, self._fields, self._caches = spans, storage.fields, list[ArraysCache]()
        held = [before.get(s.slot) or storage.slots[s.slot] for s in spans if not s.fresh]
        self._arrays = gather(held) if held else None

    def cache(self, layer: RecurrentLayer) -> ArraysCache:
        self._caches.append(cache := ArraysCache(len(layer.fields)))
        if self._arrays:
            cache.cache = [None if at is None else self._arrays[at] for at in layer.fields]
        return cache

    def arrays(self) -> list[mx.array]:
        """Return what the model left in the caches."""
        arrays = [array for cache in self._caches for array in cache.cache if array is not None]
        expected = [((len(self._spans), *f.shape), f.dtype) for f in self._fields]
        if [(array.shape, dtype_name(array)) for array in arrays] != expected:
            raise TypeError("the model's recurrent state changes its shape or dtype")
        return arrays

    def results(self) -> dict[int, dict[int, StateRow]]:
        """Return each slot's only new state, under the number of guesses that it rests on."""
        arrays = self.arrays()
        return {s.slot: {s.guesses: StateRow(arrays, row)} for row, s in enumerate(self._spans)}
