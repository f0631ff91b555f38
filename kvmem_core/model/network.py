"""Running a model's own code over any mix of decodes and prefill chunks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache

from kvmem_core.cache.keys import Tokens
from kvmem_core.kernels.base import Array, GroupKernels, Span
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
        self, model: Any, head: Head, layout: Layout, route: Route, kernels: Sequence[GroupKernels]
    ) -> None:
        self._model = model
        self._head = head
        self._layout = layout
        self._route = route
        self.spec = layout.spec
        self.kernels = kernels
        self.states = StateStorage(layout.spec.state)

    def forward(self, parts: Sequence[Part]) -> Output:
        """The logits are `[rows, vocabulary]`, in the order of the parts."""
        output = Output()
        logits = []
        for batch in self._batches(parts):
            rows = self._pass(batch, output)
            if any(part.logits for part in batch):
                logits.append(rows)
        if logits:
            xp = np if isinstance(logits[0], np.ndarray) else mx
            output.logits = xp.concatenate(logits) if len(logits) > 1 else logits[0]
        return output

    def keep(self, output: Output) -> None:
        for slots, arrays in output.states:
            self.states.put(slots, arrays)

    def _batches(self, parts: Sequence[Part]) -> list[list[Part]]:
        def joins(part: Part) -> bool:
            decode = len(part.tokens) == 1 and part.start > 0
            return self._route.mixed or (self._route.paged_decode and decode)

        batches = [[parts[0]]]
        for part in parts[1:]:
            if joins(part) and joins(batches[-1][0]):
                batches[-1].append(part)
            else:
                batches.append([part])
        return batches

    def _pass(self, parts: list[Part], output: Output) -> Array:
        tokens = np.concatenate([part.tokens for part in parts])
        counts = [len(part.tokens) for part in parts]
        if len(parts) == 1:
            inputs, offset = mx.array(tokens[None]), parts[0].start
        else:
            positions = [np.arange(p.start, p.start + len(p.tokens), dtype=np.int32) for p in parts]
            inputs, offset = mx.array(tokens[:, None]), mx.array(np.concatenate(positions))
        paged = self._route.paged_decode if inputs.shape[1] == 1 else self._route.paged_prefill
        steps = [k.begin([part.spans[g] for part in parts]) for g, k in enumerate(self.kernels)]
        slots = [part.state for part in parts if part.state is not None]
        state = self.states.gather(slots) if slots and parts[0].start else None
        recurrent: list[ArraysCache] = []
        pacer = Pacer(len(tokens))

        def build(layer: AttentionLayer | RecurrentLayer) -> Any:
            if isinstance(layer, AttentionLayer):
                group = self.spec.groups[layer.group]
                kind = PagedCache if paged else DenseCache
                return kind(steps[layer.group], group, layer.layer, offset, pacer)
            cache = ArraysCache(len(layer.fields))
            if state:
                cache.cache = [None if place is None else state[place] for place in layer.fields]
            recurrent.append(cache)
            return cache

        ends = np.cumsum(counts)
        rows = [r for p, end in zip(parts, ends, strict=True) for r in range(end - p.logits, end)]
        self._head.rows = np.array(rows or [0], np.int32) if len(rows) < len(tokens) else None
        try:
            logits = self._head.pick(self._model(inputs, cache=self._layout.caches(build)))
        finally:
            self._head.rows = None
        for step in steps:
            output.pending += step.pending()
        if slots:
            arrays = [array for cache in recurrent for array in cache.cache if array is not None]
            self._check_state(arrays, len(parts))
            output.states.append((slots, arrays))
            output.pending += arrays
        return logits.reshape(-1, logits.shape[-1])

    def _check_state(self, arrays: list[mx.array], batch: int) -> None:
        for array, expected in zip(arrays, self.spec.state, strict=True):
            if array.shape != (batch, *expected.shape) or dtype_name(array) != expected.dtype:
                raise TypeError("the model's recurrent state changes its shape or dtype")
