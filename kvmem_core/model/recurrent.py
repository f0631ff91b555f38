"""Where mlx-lm's recurrent layers meet our states.

A layer runs its own code, with each token as a sequence of its own. Its cache hands it an empty
past for the convolution, and a handle in the place of the scan's state. We replace the convolution
and the scan with our kernels, which know the sequence that each token belongs to. A layer that
does anything else with its state fails the probe, and gets mlx-lm's caches.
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
        self.step = step
        self.fields = fields
        self.batch = batch
        self.unclaimed = set(range(len(fields)))


class _Handle(NamedTuple):
    """Stands in for one array of a layer's state."""

    recurrence: Recurrence
    field: int

    def claim(self, shape: tuple[int, ...]) -> StatePass:
        """Note that a kernel is about to advance this array, and return the kernels."""
        if self.recurrence.fields[self.field].shape != shape:
            raise TypeError("a recurrent layer's state does not fit its inputs")
        self.recurrence.unclaimed.remove(self.field)
        return self.recurrence.step


# A convolution is given no cache, so it takes the state that its layer has just read.
_last_read: contextvars.ContextVar[_Handle | None] = contextvars.ContextVar("state", default=None)


class RaggedCache:
    """One layer's cache for one pass, with what mlx-lm's layers use of an `ArraysCache`."""

    lengths = left_padding = None

    def __init__(self, recurrence: Recurrence, fields: Sequence[int | None]) -> None:
        self._recurrence = recurrence
        self._fields = fields

    def __getitem__(self, index: int) -> Any:
        field_index = self._fields[index]
        if field_index is None:
            return None
        handle = _Handle(self._recurrence, field_index)
        field = self._recurrence.fields[field_index]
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
    """Mixed into a depthwise `Conv1d`."""

    def __call__(self, x: Array) -> Array:
        handle = _last_read.get()
        if handle is None:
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
    """Make a function that runs ours when the state is a handle, and mlx-lm's otherwise."""

    def update(*args: Any, **options: Any) -> Any:
        ragged = any(isinstance(value, _Handle) for value in (*args, options.get("state")))
        return (ours if ragged else stock)(*args, **options)

    return update


# The parameters have mlx-lm's names, since models may pass any of them as a keyword.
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
        channels, _, inputs_per_group = module.weight.shape
        depthwise = module.groups == channels and inputs_per_group == 1
        if depthwise and (module.stride, module.padding, module.dilation) == (1, 0, 1):
            mix_in(module, _Convolution)


class StockStates:
    """mlx-lm's own caches for a pass, for recurrent layers that our kernels do not cover."""

    def __init__(
        self, storage: Any, spans: Sequence[StateSpan], uncommitted: dict[int, StateRow]
    ) -> None:
        self._spans = spans
        self._fields = storage.fields
        self._caches: list[ArraysCache] = []
        slots = [span.slot for span in spans if not span.fresh]
        rows = [uncommitted.get(slot) or storage.slots[slot] for slot in slots]
        self._arrays = gather(rows) if rows else None

    def cache(self, layer: RecurrentLayer) -> ArraysCache:
        """Make one layer's cache, filled with the states of this pass's sequences."""
        cache = ArraysCache(len(layer.fields))
        if self._arrays:
            cache.cache = [None if at is None else self._arrays[at] for at in layer.fields]
        self._caches.append(cache)
        return cache

    def arrays(self) -> list[mx.array]:
        """Return what the model left in the caches."""
        arrays = [array for cache in self._caches for array in cache.cache if array is not None]
        expected = [((len(self._spans), *field.shape), field.dtype) for field in self._fields]
        if [(array.shape, dtype_name(array)) for array in arrays] != expected:
            raise TypeError("the model's recurrent state changes its shape or dtype")
        return arrays

    def results(self) -> dict[int, dict[int, StateRow]]:
        """Return `Output.states`. mlx-lm keeps only the state after a sequence's last token."""
        arrays = self.arrays()
        return {
            span.slot: {span.guesses: StateRow(arrays, row)} for row, span in enumerate(self._spans)
        }
