"""Running a model's own code over any mix of decodes and prefill chunks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache

from kvmem_core.cache.keys import Tokens
from kvmem_core.kernels.base import Array, GroupKernels, Pass, Span
from kvmem_core.model.layout import AttentionLayer, Layout, RecurrentLayer, dtype_name
from kvmem_core.model.pacing import Pacer
from kvmem_core.model.seam import DenseCache, PagedCache
from kvmem_core.model.states import StateStorage


@dataclass(frozen=True)
class Route:
    """How much of the fast path a model can take. The probe decides."""

    paged_decode: bool = True  # else sequences decode one at a time, over dense caches
    paged_prefill: bool = True
    mixed: bool = True  # decodes and chunks share a pass, each token a row of its own


@dataclass(frozen=True)
class Part:
    """One sequence's share of a step. Logits come back for its last `logits` tokens."""

    tokens: Tokens
    start: int
    spans: Sequence[Span]  # one for each group
    state: int | None
    logits: int


@dataclass
class Output:
    """Lazy. Evaluate `pending`, then `keep` the states: a failed step then changes nothing."""

    logits: Array | None = None
    pending: list[Array] = field(default_factory=list)
    states: list[tuple[list[int], list[mx.array]]] = field(default_factory=list)


class Head:
    """Picks rows before the vocabulary projection, which would otherwise dominate a prefill."""

    def __init__(self, model: Any) -> None:
        self.rows: np.ndarray | None = None
        blocks = model.layers
        owners = (
            module
            for module in model.modules()
            for child in module.values()
            if isinstance(child, list) and child and child[0] is blocks[0]
        )
        trunk = next(owners, model)
        base, head = type(trunk), self

        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            return head.pick(base.__call__(module, *args, **kwargs))

        trunk.__class__ = type(base.__name__, (base,), {"__call__": call})

    def pick(self, hidden: Any) -> Any:
        if self.rows is None or getattr(hidden, "ndim", 0) != 3:
            return hidden
        rows, self.rows = self.rows, None
        flat = hidden.reshape(-1, 1, hidden.shape[-1])
        return flat[rows if isinstance(hidden, np.ndarray) else mx.array(rows)]


class Network:
    def __init__(
        self,
        model: Any,
        head: Head,
        layout: Layout,
        route: Route,
        kernels: Sequence[GroupKernels],
        *,
        taped: bool,
        starts_early: bool,
    ) -> None:
        self._model = model
        self._head = head
        self._layout = layout
        self.route = route
        self.spec = layout.spec
        self.kernels = kernels
        self.states = StateStorage(layout.spec.state)
        self.starts_early = starts_early
        self._replayer = None
        if taped:
            from kvmem_core.model.replay import Replayer  # which needs Numba

            self._replayer = Replayer(kernels)

    def forward(self, parts: Sequence[Part]) -> Output:
        """The logits are `[rows, vocabulary]`, in the order of the parts."""
        output = Output()
        logits = []
        for batch in self._batches(parts):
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
        """The decode after `before`, built while that runs. `tokens` stand in for the parts'."""
        output = Output()
        state = before.states[0][1] if before.states else None
        output.logits = self._pass(parts, tokens, state, output, early=False)  # the device is busy
        return output

    def keep(self, output: Output) -> None:
        for slots, arrays in output.states:
            self.states.put(slots, arrays)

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
        self,
        parts: Sequence[Part],
        tokens: Array,
        state: list[mx.array] | None,
        output: Output,
        early: bool,
    ) -> Array:
        steps = [k.begin([part.spans[g] for part in parts]) for g, k in enumerate(self.kernels)]
        positions = np.concatenate([np.arange(p.start, p.start + len(p.tokens)) for p in parts])
        ends = np.cumsum([len(part.tokens) for part in parts])
        rows = [r for p, end in zip(parts, ends, strict=True) for r in range(end - p.logits, end)]
        if self._replayer and len(parts) == len(tokens) == len(rows):
            logits = self._replayer.decode(self._run, tokens, positions, steps)
            if logits is not None:
                return logits
        # A decode's position is an array, or MLX would make one for each use of the number.
        if len(parts) == 1 and (len(tokens) > 1 or not self.route.paged_decode):
            inputs, offset = mx.array(tokens[None]), parts[0].start
        else:
            inputs, offset = mx.array(tokens[:, None]), mx.array(positions.astype(np.int32))
        recurrent: list[ArraysCache] = []

        def resume(layer: RecurrentLayer) -> ArraysCache:
            cache = ArraysCache(len(layer.fields))
            if state:
                cache.cache = [None if place is None else state[place] for place in layer.fields]
            recurrent.append(cache)
            return cache

        self._head.rows = np.array(rows or [0], np.int32) if len(rows) < len(tokens) else None
        try:
            logits = self._run(inputs, offset, steps, resume, early)
        finally:
            self._head.rows = None
        for step in steps:
            output.pending += step.pending()
        if slots := [part.state for part in parts if part.state is not None]:
            arrays = [array for cache in recurrent for array in cache.cache if array is not None]
            self._check_state(arrays, len(parts))
            output.states.append((slots, arrays))
            output.pending += arrays
        return logits

    def _run(
        self,
        inputs: Array,
        offset: Any,
        steps: Sequence[Pass],
        resume: Callable[[RecurrentLayer], ArraysCache] | None = None,
        early: bool = False,
    ) -> Array:
        paged = self.route.paged_decode if inputs.shape[1] == 1 else self.route.paged_prefill
        kind, pacer = PagedCache if paged else DenseCache, Pacer(math.prod(inputs.shape), early)

        def build(layer: AttentionLayer | RecurrentLayer) -> Any:
            if isinstance(layer, RecurrentLayer):
                assert resume
                return resume(layer)
            group = self.spec.groups[layer.group]
            return kind(steps[layer.group], group, layer.layer, offset, pacer)

        logits = self._head.pick(self._model(inputs, cache=self._layout.caches(build)))
        return logits.reshape(-1, logits.shape[-1])

    def _check_state(self, arrays: list[mx.array], batch: int) -> None:
        for array, expected in zip(arrays, self.spec.state, strict=True):
            if array.shape != (batch, *expected.shape) or dtype_name(array) != expected.dtype:
                raise TypeError("the model's recurrent state changes its shape or dtype")
