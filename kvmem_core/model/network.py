"""Running a model's own code over any mix of decodes and prefill chunks."""

import contextlib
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
from kvmem_core.cache.spec import PAGE, GroupSpec
from kvmem_core.errors import summary
from kvmem_core.model.images import ImageInput, ImageRows, image_rows
from kvmem_core.model.layer_map import AttentionLayer, LayerMap, RecurrentLayer
from kvmem_core.model.recurrent import RaggedCache, Recurrence, StockStates
from kvmem_core.model.seam import CachesFilled, DenseCache, PagedCache
from kvmem_core.model.weights import Weights
from kvmem_core.prompt import BothWays

log = logging.getLogger("kvmem")

T = TypeVar("T")


@dataclass(frozen=True)
class Route:
    """How much of the fast path a model can take. The probe decides."""

    paged_decode: bool = True  # if not, sequences decode one at a time, over dense caches
    paged_prefill: bool = True  # if not, a prefill chunk attends over a dense cache
    mixed: bool = True  # decodes and chunks share a pass, in which each token is a row
    latent: bool = False  # the caches are read as absorbed latent attention
    shortcuts: bool = False  # the backend's kernels also replace operations other than attention
    replays: bool = False  # short passes run from a recording


@dataclass(frozen=True)
class SequenceInput:
    """The tokens that one sequence feeds in a step: a decode, a draft or a prefill chunk."""

    tokens: Tokens
    start: int  # the index of the first token in its sequence
    spans: Sequence[Span]  # where its keys and values go, for each group of layers
    state: int | None  # the slot of its recurrent state
    logits: int  # how many of its last tokens need logits
    guesses: int = 0  # how many of its last tokens are drafted, and so may be rejected
    shift: int = 0  # each token's position minus its index
    images: Sequence[ImageInput] = ()  # the tiles among its tokens

    @property
    def both_ways(self) -> BothWays:
        """The layers in which its tokens all see each other, since they are one image's."""
        for image in self.images:
            run = image.placeholder
            if run.start <= self.start < run.end:
                return run.both_ways
        return None


@dataclass
class Output:
    """A step's lazy results. Evaluate `pending`, then call `keep`: until then nothing changes."""

    storage: States
    logits: Array | None = None
    pending: list[Array] = field(default_factory=list)
    # Each slot's new recurrent state, by the number of accepted draft tokens. Some may be missing.
    states: dict[int, dict[int, State]] = field(default_factory=dict)

    def keep(self) -> None:
        """Commit the recurrent states that depend on no draft token."""
        for slot in self.states:
            self.keep_guesses(slot, 0)

    def keep_guesses(self, slot: int, accepted: int) -> None:
        """Commit a sequence's state after this many draft tokens, if the pass kept one."""
        if accepted in self.states[slot]:
            self.storage.keep(slot, self.states[slot][accepted])


class Network:
    """A model with page pools and recurrent states: the forward pass of one engine."""

    def __init__(self, weights: Weights, layers: LayerMap, route: Route, backend: Backend) -> None:
        self._weights = weights
        self._layers = layers
        self.route = route
        self.backend = backend
        self.spec = layers.spec
        self.starts_early = backend.starts_early
        self.kernels = [backend.kernels(group) for group in self.spec.groups]
        # Whether recurrent layers run our kernels, which take sequences of unequal lengths.
        self._ragged = route.mixed and bool(self.spec.state)
        make_states = backend.states if self._ragged and route.shortcuts else ArrayStates
        self.states: States = make_states(self.spec.state)
        recorded = [*self.kernels, self.states] if self._ragged else [*self.kernels]
        self.replayer = backend.replayer(recorded) if route.replays else None
        # Gemma's E-models end in layers that read other layers' keys, and store none.
        cached_layers = len(layers.caches(lambda layer: layer))
        self._ends_uncached = not self.spec.state and cached_layers < len(weights.module.layers)
        self._refusals: set[str] = set()  # each is logged once
        if self.replayer:
            self.replayer.prepare(self._run)

    def forward(self, sequences: Sequence[SequenceInput]) -> Output:
        """Build one step. The logits are `[rows, vocabulary]`, in the order of the sequences."""
        output = Output(self.states)
        logits = []
        fills, sequences = self._split_off_fills(sequences)
        for batch in [*self._batches(fills), *self._batches(sequences)]:
            if output.pending and not self.backend.overlaps_passes:
                mx.eval(output.pending)
            tokens = np.concatenate([sequence.tokens for sequence in batch])
            rows = self._pass(batch, tokens, {}, output, self.starts_early)
            if any(sequence.logits for sequence in batch):
                logits.append(rows)
        if logits:
            xp = np if isinstance(logits[0], np.ndarray) else mx
            output.logits = xp.concatenate(logits) if len(logits) > 1 else logits[0]
        return output

    def follow(self, before: Output, tokens: Array, sequences: Sequence[SequenceInput]) -> Output:
        """Build the next decode while `before` still runs.

        `tokens` are the ones that it will sample, which the host has not read yet.
        """
        output = Output(self.states)
        states = {slot: by_accepted[0] for slot, by_accepted in before.states.items()}
        # The device is busy, so starting this pass early would gain nothing.
        output.logits = self._pass(sequences, tokens, states, output, early=False)
        if not isinstance(output.logits, DeviceLogits):
            output.pending.append(output.logits)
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
        route = self.route
        replayer = self.replayer
        self.route = replace(route, shortcuts=False, replays=False)
        self.replayer = None
        try:
            with plain_attention:
                result = self._discarding(step)
        finally:
            self.route = route
            self.replayer = replayer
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

    def _split_off_fills(
        self, sequences: Sequence[SequenceInput]
    ) -> tuple[list[SequenceInput], list[SequenceInput]]:
        """Separate long runs of tokens that only fill the cache from those that need logits.

        The first kind can then skip the layers that store no keys.
        """
        fills, rest = [], []
        for sequence in sequences:
            cut = len(sequence.tokens) - sequence.logits
            if not self._ends_uncached or cut <= PAGE:
                rest.append(sequence)
                continue
            fills.append(self._slice(sequence, 0, cut, logits=0))
            if sequence.logits:
                rest.append(self._slice(sequence, cut, len(sequence.tokens), sequence.logits))
        return fills, rest

    def _slice(self, sequence: SequenceInput, low: int, high: int, logits: int) -> SequenceInput:
        start = sequence.start + low
        last_page = (sequence.start + high - 1) // PAGE
        spans = []
        for spec, span in zip(self.spec.groups, sequence.spans, strict=True):
            base = spec.first_page(sequence.start)
            slots = span.slots[spec.first_page(start) - base : last_page + 1 - base]
            spans.append(Span(start, high - low, slots))
        return replace(
            sequence, tokens=sequence.tokens[low:high], start=start, spans=spans, logits=logits
        )

    def _batches(self, sequences: Sequence[SequenceInput]) -> list[list[SequenceInput]]:
        """Group the sequences into passes. On a mixed route there is usually one."""

        def joins(sequence: SequenceInput) -> bool:
            if sequence.both_ways:  # on a GPU, its pass cannot use our attention kernels
                return False
            decode = len(sequence.tokens) == 1 and sequence.start > 0
            return self.route.mixed or (self.route.paged_decode and decode)

        batches: list[list[SequenceInput]] = []
        for sequence in sequences:
            if batches and joins(sequence) and joins(batches[-1][0]):
                batches[-1].append(sequence)
            else:
                batches.append([sequence])
        return batches

    def _pass(
        self,
        sequences: Sequence[SequenceInput],
        tokens: Array,
        uncommitted: dict[int, Any],
        output: Output,
        early: bool,
    ) -> Array:
        """Build one pass. `uncommitted` are the recurrent states of a step that still runs."""
        # One for each group of attention layers, and then one for the recurrent layers.
        passes: list[Any] = [
            kernels.begin([_span(sequence, group, kernels.spec) for sequence in sequences])
            for group, kernels in enumerate(self.kernels)
        ]
        state_spans = [
            StateSpan(sequence.state, sequence.start == 0, len(sequence.tokens), sequence.guesses)
            for sequence in sequences
            if sequence.state is not None
        ]
        stock = None
        if self._ragged:
            state_pass = self.states.begin(state_spans, uncommitted)
            passes.append(state_pass)
            for slot, states in state_pass.results().items():
                output.states[slot] = dict(enumerate(states))
        elif state_spans:
            stock = StockStates(self.states, state_spans, uncommitted)

        positions, rows = _positions_and_rows(sequences)
        stops_early = self._ends_uncached and not rows and len(positions) > PAGE
        images = image_rows(sequences)
        # A recording runs every layer, and looks up every embedding.
        if self.replayer and not stops_early and not images:
            logits = self.replayer.replay(self._run, tokens, positions, passes, rows)
            if logits is not None:
                return logits
        if self._is_one_row(sequences):
            inputs = mx.array(tokens[None])
            shift = sequences[0].shift
            offset: Any = sequences[0].start + shift
        else:
            inputs = mx.array(tokens[:, None])
            shift = 0  # only a dense cache needs it, and that has one row
            offset = mx.array(positions)
        wanted = rows if len(rows) < len(positions) else None
        logits = None
        with contextlib.suppress(CachesFilled):
            logits = self._run(inputs, offset, passes, wanted, early, stock, shift, images)
        output.pending += [array for each in passes for array in each.pending()]
        if stock:
            output.states |= stock.results()
            output.pending += stock.arrays()
        return logits

    def _is_one_row(self, sequences: Sequence[SequenceInput]) -> bool:
        """Whether the model sees one sequence with an offset, or else each token as a row."""
        if len(sequences) > 1:
            return False
        if not self.route.paged_decode:
            return True
        if self.route.latent and self.route.mixed:
            return False  # mlx-lm absorbs latent attention only for rows of one token
        # A decode is faster with its position in an array, which MLX would make for each use.
        return len(sequences[0].tokens) > 1

    def _run(
        self,
        inputs: Array,
        offset: Any,
        passes: Sequence[Any],
        rows: list[int] | None = None,
        early: bool = False,
        stock: StockStates | None = None,
        shift: int = 0,
        images: Sequence[ImageRows] = (),
    ) -> Array:
        """Call the model with a cache of ours for each layer, and return the logits of `rows`."""
        paged = self.route.paged_decode if inputs.shape[1] == 1 else self.route.paged_prefill
        cache_class = PagedCache if paged else DenseCache
        pacer = Pacer(math.prod(inputs.shape) >= self.backend.paced_tokens, early)
        unfilled: set[PagedCache] = set()
        recurrence = None
        if self._ragged:
            recurrence = Recurrence(passes[-1], self.spec.state, inputs.shape[0])

        def build(layer: AttentionLayer | RecurrentLayer) -> Any:
            if isinstance(layer, AttentionLayer):
                spec = self.spec.groups[layer.group]
                takes_rows = self.backend.takes_rows
                cache = cache_class(
                    passes[layer.group], spec, layer.layer, offset, pacer, takes_rows, shift
                )
                if images:
                    cache.both_ways = _sees_ahead(images[0].image.placeholder.both_ways, spec)
                if self._ends_uncached and rows == []:
                    unfilled.add(cache)
                    cache.unfilled = unfilled
                return cache
            if recurrence:
                return RaggedCache(recurrence, layer.fields)
            return stock.cache(layer) if stock else ArraysCache(len(layer.fields))

        caches = self._layers.caches(build)
        logits = self._weights(inputs, caches, self.route.shortcuts, rows, images)
        if recurrence and recurrence.unclaimed:
            raise TypeError("the model updates a recurrent state by code of its own")
        return logits.reshape(-1, logits.shape[-1])


def _span(sequence: SequenceInput, group: int, spec: GroupSpec) -> Span:
    span = sequence.spans[group]
    return replace(span, both_ways=True) if _sees_ahead(sequence.both_ways, spec) else span


def _sees_ahead(layers: BothWays, spec: GroupSpec) -> bool:
    return layers == "all" or (layers == "windowed" and spec.window is not None)


def _positions_and_rows(sequences: Sequence[SequenceInput]) -> tuple[np.ndarray, list[int]]:
    """Return each token's position, and the indices of the tokens that need logits."""
    positions: list[int] = []
    rows: list[int] = []
    for sequence in sequences:
        first = sequence.start + sequence.shift
        positions += range(first, first + len(sequence.tokens))
        rows += range(len(positions) - sequence.logits, len(positions))
    return np.array(positions, np.int32), rows
