"""Running a model's own code over any mix of decodes and prefill chunks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache

from kvmem_core.backends.backend import Backend
from kvmem_core.backends.base import Array, Pass, Span
from kvmem_core.backends.pacing import Pacer
from kvmem_core.backends.states import StateStorage
from kvmem_core.cache.keys import Tokens
from kvmem_core.model.layer_map import AttentionLayer, LayerMap, RecurrentLayer, dtype_name
from kvmem_core.model.seam import DenseCache, PagedCache
from kvmem_core.model.weights import Weights


@dataclass(frozen=True)
class Route:
    """How much of the fast path a model can take. The probe decides."""

    paged_decode: bool = True  # else sequences decode one at a time, over dense caches
    paged_prefill: bool = True
    mixed: bool = True  # decodes and chunks share a pass, each token a row of its own
    latent: bool = False  # the caches are read as absorbed attention
    shortcuts: bool = False  # the backend's switch is on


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

    storage: StateStorage
    logits: Array | None = None
    pending: list[Array] = field(default_factory=list)
    states: list[tuple[list[int], list[mx.array]]] = field(default_factory=list)
    guesses: dict[int, int] = field(default_factory=dict)  # by the slot of the state

    def keep(self) -> None:
        """Commit the recurrent states that rest on no guess."""
        for slots, arrays in self.states:
            self.storage.put(slots, arrays, set(slots) - self.guesses.keys())

    def keep_guesses(self, slot: int, right: int) -> None:
        """Commit a state whose first `right` guesses stand, if it has seen no others."""
        if right == self.guesses[slot]:
            for slots, arrays in self.states:
                self.storage.put(slots, arrays, {slot})


class Network:
    """A model with page pools and recurrent states: the forward pass of one engine."""

    def __init__(self, weights: Weights, layers: LayerMap, route: Route, backend: Backend) -> None:
        self._weights, self._layers, self.route, self.spec = weights, layers, route, layers.spec
        self.kernels = [backend.kernels(group) for group in self.spec.groups]
        self.states = StateStorage(self.spec.state)
        self.starts_early, self._overlaps = backend.starts_early, backend.overlaps_passes
        self._replayer = backend.replayer(self.kernels) if route.shortcuts else None

    def forward(self, parts: Sequence[Part]) -> Output:
        """Build one step. The logits are `[rows, vocabulary]`, in the order of the parts."""
        guesses = {p.state: p.guesses for p in parts if p.state is not None and p.guesses}
        output, logits = Output(self.states, guesses=guesses), []
        for batch in self._batches(parts):
            if output.pending and not self._overlaps:
                mx.eval(output.pending)
            tokens = np.concatenate([part.tokens for part in batch])
            slots = [part.state for part in batch if part.state is not None]
            state = self.states.gather(slots) if slots and batch[0].start else None
            rows = self._pass(batch, tokens, state, output, self.starts_early)
            if any(part.logits for part in batch):
                logits.append(rows)
        if logits:
            xp = np if isinstance(logits[0], np.ndarray) else mx
            output.logits = xp.concatenate(logits) if len(logits) > 1 else logits[0]
        return output

    def follow(self, before: Output, tokens: Array, parts: Sequence[Part]) -> Output:
        """Build the decode after `before` while that runs. `tokens` stand in for the parts'."""
        output = Output(self.states)
        state = before.states[0][1] if before.states else None
        output.logits = self._pass(parts, tokens, state, output, early=False)  # the device is busy
        output.pending.append(output.logits)
        return output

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
        self, parts: Sequence[Part], tokens: Array, state: Any, output: Output, early: bool
    ) -> Array:
        steps = [k.begin([part.spans[g] for part in parts]) for g, k in enumerate(self.kernels)]
        positions = np.concatenate([np.arange(p.start, p.start + len(p.tokens)) for p in parts])
        ends = np.cumsum([len(part.tokens) for part in parts])
        rows = [r for p, end in zip(parts, ends, strict=True) for r in range(end - p.logits, end)]
        recurrent: list[ArraysCache] = []

        def run(inputs: Array, offset: Any, steps: Sequence[Pass]) -> Array:
            paged = self.route.paged_decode if inputs.shape[1] == 1 else self.route.paged_prefill
            kind, pacer = PagedCache if paged else DenseCache, Pacer(math.prod(inputs.shape), early)

            def build(layer: AttentionLayer | RecurrentLayer) -> Any:
                if isinstance(layer, AttentionLayer):
                    group = self.spec.groups[layer.group]
                    return kind(steps[layer.group], group, layer.layer, offset, pacer)
                recurrent.append(cache := ArraysCache(len(layer.fields)))
                if state:
                    cache.cache = [None if at is None else state[at] for at in layer.fields]
                return cache

            picked = rows if len(rows) < len(tokens) else None
            logits = self._weights(inputs, self._layers.caches(build), self.route.shortcuts, picked)
            return logits.reshape(-1, logits.shape[-1])

        if self._replayer and len(tokens) == len(rows):
            logits = self._replayer.decode(run, tokens, positions, steps)
            if logits is not None:
                return logits
        # A decode's position is an array, or MLX would make one for each use of the number.
        if len(parts) == 1 and (len(tokens) > 1 or not self.route.paged_decode):
            logits = run(mx.array(tokens[None]), parts[0].start, steps)
        else:
            logits = run(mx.array(tokens[:, None]), mx.array(positions.astype(np.int32)), steps)
        output.pending += [array for step in steps for array in step.pending()]
        if slots := [part.state for part in parts if part.state is not None]:
            arrays = [array for cache in recurrent for array in cache.cache if array is not None]
            expected = [((len(parts), *f.shape), f.dtype) for f in self.spec.state]
            if [(array.shape, dtype_name(array)) for array in arrays] != expected:
                raise TypeError("the model's recurrent state changes its shape or dtype")
            output.states.append((slots, arrays))
            output.pending += arrays
        return logits
