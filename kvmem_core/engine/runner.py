"""Running a plan on the device: one forward pass, and then sampling.

Building a pass takes the host about as long as running it takes a GPU. So when the plan allows,
the next decode is queued before this step's tokens have been read. That pass writes only past the
end of each sequence, so it can be dropped if the next plan asks for anything else.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx

from kvmem_core.backends.interface import Span
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.storage import Allocate, new_rows
from kvmem_core.engine.plan import Feed
from kvmem_core.model.network import Network, Output, SequenceInput
from kvmem_core.model.sampling import Draw, Row, Sample


class _Queued(NamedTuple):
    """A decode that was queued ahead, and the feeds that it is good for."""

    places: list[object]
    output: Output


class Runner:
    def __init__(
        self, network: Network, budget: int, lookahead: bool = False, allocate: Allocate = new_rows
    ) -> None:
        self.network = network
        self.lookahead = lookahead and network.route.paged_decode
        spare = network.backend.spare_share(network.spec, budget)
        self.pages = Pages(network.spec, network.kernels, network.states, budget, allocate, spare)
        self._queued: _Queued | None = None
        self.on_launch: Callable[[], None] = lambda: None  # called before it waits for the device

    def run(self, feeds: Sequence[Feed]) -> list[Iterable[Sample]]:
        """Return each feed's samples. After an error, the same feeds may be run again.

        The samples are lazy. Take the next only after accepting one that equals the draft.
        """
        return self.network.with_fallback(lambda: self._run(feeds))

    def _run(self, feeds: Sequence[Feed]) -> list[Iterable[Sample]]:
        output = self._queued_or_new(feeds)
        # Masks and penalties depend on the token before, so sampling is never queued ahead.
        rows = _rows(feeds, Draw.runs_ahead(output.logits))
        draw = Draw(output.logits, rows) if rows else None
        pending = [*(draw.pending if draw else ()), *output.pending]
        queued = None
        if draw and self.lookahead and all(feed.ahead for feed in feeds):
            mx.async_eval(pending)
            queued = self._queue_next(feeds, output, draw)
        self.on_launch()
        mx.eval(pending)
        drawn = {}
        if draw:
            draw.wait()
            drawn = {row.place: (draw, index) for index, row in enumerate(rows)}
        output.keep()
        self._queued = queued
        samples: list[Iterable[Sample]] = []
        first = 0
        for feed in feeds:
            samples.append(_samples(feed, output, first, drawn))
            first += feed.samples
        return samples

    def forward(self, feeds: Sequence[Feed]) -> Output:
        """Build the pass. The pools must have room for each sequence's `demand`."""
        for feed in feeds:
            feed.sequence.prepare(len(feed.tokens))
        return self.network.forward([_sequence_input(feed, 0) for feed in feeds])

    def _queued_or_new(self, feeds: Sequence[Feed]) -> Output:
        queued = self._queued  # an unused one keeps its recurrent states until this returns
        self._queued = None
        if queued and queued.places == _places(feeds, 0):
            return queued.output
        return self.forward(feeds)

    def _queue_next(self, feeds: Sequence[Feed], output: Output, draw: Draw) -> _Queued | None:
        try:
            following = self.network.follow(
                output, draw.inputs, [_sequence_input(f, 1) for f in feeds]
            )
            mx.async_eval(following.pending)
        except Exception:  # noqa: BLE001  the step is built again in its turn, and fails there
            return None
        return _Queued(_places(feeds, 1), following)


def _rows(feeds: Sequence[Feed], drafts_too: bool) -> list[Row]:
    """List the positions to sample in one draw.

    Draft positions get predicted masks. `_samples` samples one again if its real mask differs.
    """
    rows: list[Row] = []
    first = 0
    for feed in feeds:
        if generation := feed.generation:
            mask = generation.mask()
            masks = [mask]
            if feed.drafted and drafts_too and not generation.sampler.penalises:
                if mask is None or not mask.flags.writeable:  # a shared mask seldom changes
                    masks *= feed.samples
                elif generation.constraint:
                    masks += generation.constraint.foresee(feed.tokens[-feed.drafted :].tolist())
            rows += (Row(first + n, generation.sampler, each, n) for n, each in enumerate(masks))
        first += feed.samples
    return rows


def _samples(
    feed: Feed, output: Output, first: int, drawn: dict[int, tuple[Draw, int]]
) -> Iterator[Sample]:
    """Yield a feed's samples. `first` is its first row of logits, and `drawn` is keyed by row."""
    for accepted in range(feed.samples):
        assert feed.generation
        draw, index = drawn.get(first + accepted, (None, 0))
        if accepted:
            mask = feed.generation.mask()
            if not draw or draw.rows[index].mask is not mask:
                row = Row(first + accepted, feed.generation.sampler, mask)
                draw = Draw(output.logits, [row]).wait()
                index = 0
            if feed.sequence.state:
                output.keep_guesses(feed.sequence.state.slot, accepted)
        assert draw
        yield draw.take(index)


def _sequence_input(feed: Feed, ahead: int) -> SequenceInput:
    sequence = feed.sequence
    start = sequence.length + ahead
    spans = [Span(start, len(feed.tokens), slots) for slots in sequence.block_tables(start)]
    state = sequence.state.slot if sequence.state else None
    return SequenceInput(
        feed.tokens, start, spans, state, feed.samples, feed.drafted, feed.shift, feed.images
    )


def _places(feeds: Sequence[Feed], ahead: int) -> list[object]:
    return [(feed.sequence, feed.sequence.length + ahead, len(feed.tokens)) for feed in feeds]
