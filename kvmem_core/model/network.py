"""Running a model's own code over any mix of decodes and prefill chunks."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache

from kvmem_core.backends.interface import (
    Array,
    Backend,
    DeviceLogits,
    Span,
    State,
    States,
    StateSpan,
)
from kvmem_core.backends.shared.pacing import Pacer
from kvmem_core.backends.shared.states import ArrayStates
from kvmem_core.cache.keys import Tokens
from kvmem_core.errors import summary
from kvmem_core.model.layer_map import AttentionLayer, LayerMap, RecurrentLayer
from kvmem_core.model.recurrent import RaggedCache, Recurrence, StockStates
from kvmem_core.model.seam import DenseCache, PagedCache
from kvmem_core.model.weights import Weights

log = logging.getLogger("kvmem")

T = TypeVar("T")


@dataclass(frozen=True)
class Route:
    """How much of the fast path a model can take. The probe decides."""

    paged_decode: bool = True  # else sequences decode one at a time, over dense caches
    paged_prefill: bool = True
    mixed: bool = True  # decodes and chunks share a pass, each token a row of its own
    latent: bool = False  # the caches are read as absorbed attention
    shortcuts: bool = False  # the backend's switch is on
    replays: bool = False  # short passes run from a recording


@dataclass(frozen=True)
class Part:
    """One sequence's share of a step. Logits come back for its last `logits` tokens."""

    tokens: Tokens
    start: int
    spans: Sequence[Span]  # one for each group
    state: int | None
    logits: int
    guesses: int = 0  # of its last tokens, which may prove wrong


@dataclass
class Output:
    """A step's lazy results. Evaluate `pending`, then call `keep`: until then nothing changes."""

    storage: States
    logits: Array | None = None
    pending: list[Array] = field(default_factory=list)
    # For each slot, its recurrent state by the number of right guesses. Some may be missing.
    states: dict[int, dict[int, State]] = field(default_factory=dict)

    def keep(self) -> None:
        """Commit the recurrent states that rest on no guess."""
        for slot in self.states:
            self.keep_guesses(slot, 0)

    def keep_guesses(self, slot: int, right: int) -> None:
        """Commit the state after a sequence's first `right` guesses, if there is one."""
        if right in self.states[slot]:
            self.storage.keep(slot, self.states[slot][right])


class Network:
    """A model with page pools and recurrent states: the forward pass of one engine."""

    def __init__(self, weights: Weights, layers: LayerMap, route: Route, backend: Backend) -> None:
        self._weights, self._layers, self.route, self.spec = weights, layers, route, layers.spec
        self.kernels = [backend.kernels(group) for group in self.spec.groups]
        self._ragged = route.mixed and bool(self.spec.state)
        make_states = backend.states if self._ragged and route.shortcuts else ArrayStates
        self.states: States = make_states(self.spec.state)
        self.backend, self.starts_early = backend, backend.starts_early
        recorded = [*self.kernels, *[self.states] * self._ragged]
        self.replayer = backend.replayer(recorded) if route.replays else None
        self._refusals: set[str] = set()  # each is logged once

    def forward(self, parts: Sequence[Part]) -> Output:
        """Build one step. The logits are `[rows, vocabulary]`, in the order of the parts."""
        output, logits = Output(self.states), []
        for batch in self._batches(parts):
            if output.pending and not self.backend.overlaps_passes:
                mx.eval(output.pending)
            tokens = np.concatenate([part.tokens for part in batch])
            rows = self._pass(batch, tokens, {}, output, self.starts_early)
            if any(part.logits for part in batch):
                logits.append(rows)
        if logits:
            xp = np if isinstance(logits[0], np.ndarray) else mx
            output.logits = xp.concatenate(logits) if len(logits) > 1 else logits[0]
        return output

    def follow(self, before: Output, tokens: Array, parts: Sequence[Part]) -> Output:
        """Build the decode after `before` while that runs. `tokens` stand in for the parts'."""
        output, states = Output(self.states), {slot: s[0] for slot, s in before.states.items()}
        output.logits = self._pass(parts, tokens, states, output, early=False)  # the device is busy
        output.pending += [] if isinstance(output.logits, DeviceLogits) else [output.logits]
        return output

    def with_fallback(self, step: Callable[[], T]) -> T:
        """Run a step. If the device refuses it, run it again in MLX's own operations."""
        try:
            return self._discarding(step)
        except RuntimeError as error:
            plain_attention = self.backend.plain_attention(self.kernels)
            if plain_attention is None:
                raise
            cause = summary(error)
        route, replayer = self.route, self.replayer
        self.route = replace(route, shortcuts=False, replays=False)
        self.replayer = None
        try:
            with plain_attention:
                result = self._discarding(step)
        finally:
            self.route, self.replayer = route, replayer
        if cause not in self._refusals:
            self._refusals.add(cause)
            log.warning("A step failed in kvmem's kernels, and ran in MLX's slower ones: %s", cause)
        return result

    def _discarding(self, step: Callable[[], T]) -> T:
        try:
            return step()
        except Exception:
            self.backend.discard_pass([*self.kernels, self.states])
            raise

    def _batches(self, parts: Sequence[Part]) -> list[list[Part]]:
        def joins(part: Part) -> bool:
            decode = len(part.tokens) == 1 and part.start > 0
            return self.route.mixed or (self.route.paged_decode and decode)

        batches = [[parts[0]]]
        for part in parts[1:]:
            if joins(part) and joins(batches[-1][0]):
                batches[-1].append(part)
            else:
                batches.append([part])
        return batches

    def _pass(
        self, parts: Sequence[Part], tokens: Array, before: Any, output: Output, early: bool
    ) -> Array:
        steps: list[Any] = [
            k.begin([p.spans[g] for p in parts]) for g, k in enumerate(self.kernels)
        ]
        places, rows = list[int](), list[int]()
        for part in parts:
            places += range(part.start, part.start + len(part.tokens))
            rows += range(len(places) - part.logits, len(places))
        positions = np.array(places, np.int32)
        spans = [
            StateSpan(part.state, not part.start, len(part.tokens), part.guesses)
            for part in parts
            if part.state is not None
        ]
        stock = None
        if self._ragged:
            steps.append(self.states.begin(spans, before))
            output.states |= {slot: dict(enumerate(s)) for slot, s in steps[-1].results().items()}
        elif spans:
            stock = StockStates(self.states, spans, before)
        if self.replayer:
            logits = self.replayer.replay(self._run, tokens, positions, steps, rows)
            if logits is not None:
                return logits
        # A decode's position is an array, or MLX would make one for each use of the number.
        # Latent attention is absorbed only where each token is a row of its own.
        whole = len(tokens) > 1 and not (self.route.latent and self.route.mixed)
        if len(parts) == 1 and (whole or not self.route.paged_decode):
            inputs, offset = mx.array(tokens[None]), parts[0].start
        else:
            inputs, offset = mx.array(tokens[:, None]), mx.array(positions)
        logits = self._run(
            inputs, offset, steps, rows if len(rows) < len(places) else None, early, stock
        )
        output.pending += [array for step in steps for array in step.pending()]
        if stock:
            output.states |= stock.results()
            output.pending += stock.arrays()
        return logits

    def _run(
        self,
        inputs: Array,
        offset: Any,
        steps: Sequence[Any],
        rows: list[int] | None = None,
        early: bool = False,
        stock: StockStates | None = None,
    ) -> Array:
        paged = self.route.paged_decode if inputs.shape[1] == 1 else self.route.paged_prefill
        kind, pacer = PagedCache if paged else DenseCache, Pacer(math.prod(inputs.shape), early)
        ragged = Recurrence(steps[-1], self.spec.state, inputs.shape[0]) if self._ragged else None

        def build(layer: AttentionLayer | RecurrentLayer) -> Any:
            if isinstance(layer, AttentionLayer):
                step, group = steps[layer.group], self.spec.groups[layer.group]
                return kind(step, group, layer.layer, offset, pacer, self.backend.takes_rows)
            if ragged:
                return RaggedCache(ragged, layer.fields)
            return stock.cache(layer) if stock else ArraysCache(len(layer.fields))

        logits = self._weights(inputs, self._layers.caches(build), self.route.shortcuts, rows)
        if ragged and ragged.left:
            raise TypeError("the model updates a recurrent state by code of its own")
        return logits.reshape(-1, logits.shape[-1])
