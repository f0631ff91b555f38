"""The interface of the kernels for recurrent layers: a short convolution, and a linear scan.

A pass never changes a state. It makes new ones, so the engine can keep the state after the last
accepted draft token and drop the others.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from kvmem_core.backends.interface.attention import Array
from kvmem_core.cache.spec import Field
from kvmem_core.cache.storage import Storage

State = Any  # one sequence's state in every layer, in a form that only its storage knows


class StateSpan(NamedTuple):
    """One sequence's new tokens in a pass."""

    slot: int
    fresh: bool  # whether it starts from a state of zeros
    count: int  # type: ignore[assignment]
    guesses: int = 0  # drafted tokens: none, or all but the first


class Rule(NamedTuple):
    """A scan's constants, one for each head. The state `S` of a head is `[values, keys]`.

    With `step = clip(softplus(rate + step_bias), *limits)`, each token first multiplies `S` by
    `exp(-exp(log_decay) * step)`. The gated delta rule then adds `sigmoid(gate) * (v - S k) k'`
    and returns `S q`. Mamba-2, which has a `skip`, adds `step * v k'` and returns `S q + skip * v`.
    """

    log_decay: mx.array
    step_bias: mx.array
    skip: mx.array | None = None
    limits: tuple[float, float] = (0.0, 1e30)

    def table(self) -> mx.array:
        """Return a float32 row for each head: its rate of decay, its bias and its skip."""
        rate = -mx.exp(self.log_decay.astype(mx.float32))
        skip = mx.zeros_like(rate) if self.skip is None else self.skip
        return mx.stack([rate, self.step_bias, skip], axis=1)


def filter_table(weight: mx.array, bias: mx.array | None) -> mx.array:
    """Return a convolution as float32 rows: one for each tap, and then the bias."""
    last = mx.zeros(len(weight)) if bias is None else bias.astype(mx.float32)
    return mx.concatenate([weight[..., 0].T, last[None]])


class StatePass(Protocol):
    """The recurrent layers of one pass over `T` tokens. `field` indexes `CacheSpec.state`."""

    def convolve(self, field: int, x: Array, weight: mx.array, bias: mx.array | None) -> Array:
        """Apply a causal `[channels, taps, 1]` filter to `[T, channels]` inputs."""

    def scan(
        self, field: int, q: Array, k: Array, v: Array, rate: Array, gate: Array | None, rule: Rule
    ) -> Array:
        """Run a `Rule`: `q` and `k` are `[T, groups, keys]`, and `v` is `[T, heads, values]`."""

    def pending(self) -> list[Array]:
        """Return the lazy arrays that must be evaluated for the new states to be written."""

    def results(self) -> dict[int, list[State]]:
        """For each slot, its state before any draft token, and then after each."""


class States(Storage, Protocol):
    """The slots of recurrent states, with the kernels that advance them."""

    def begin(self, spans: Sequence[StateSpan], before: dict[int, State]) -> StatePass:
        """Start a pass. `before` has states to use in place of those in their slots."""

    def keep(self, slot: int, state: State) -> None: ...


def is_convolution(field: Field) -> bool:
    return len(field.shape) == 2
