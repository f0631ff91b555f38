"""Running a plan on the device: one forward pass, and then sampling.

Building a pass takes the host about as long as running it takes a GPU. So when the plan allows,
the next decode is queued on tokens that are not yet known. Like any guess it writes only past the
end of each sequence, and it is dropped unless the next plan asks for just that.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import mlx.core as mx

from kvmem_core.backends.interface import Span
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.storage import Allocate, new_rows
from kvmem_core.engine.plan import Feed
from kvmem_core.model.network import Network, Output, Part
from kvmem_core.model.sampling import Draw, Row, Sample


class Runner:
    def __init__(
        self, network: Network, budget: int, lookahead: bool = False, allocate: Allocate = new_rows
    ) -> None:
        self.network = network
        self.lookahead = lookahead and network.route.paged_decode
        memory = budget, allocate, network.backend.spare_share
        self.pages = Pages(network.spec, network.kernels, network.states, *memory)
        self._queued: tuple[list[object], Output] | None = None

    def run(self, feeds: Sequence[Feed]) -> list[Iterable[Sample]]:
        """Return each feed's samples. After an error, the same feeds may be run again.

        Take a feed's next sample only once the one before has been accepted, and equals its guess.
        """
        return self.network.with_fallback(lambda: self._run(feeds))

    def _run(self, feeds: Sequence[Feed]) -> list[Iterable[Sample]]:
        queued, self._queued = self._queued, None
        output = queued[1] if queued and queued[0] == _places(feeds, 0) else self.forward(feeds)
        queued = None  # its states are free again
        # Masks and penalties need the token before, so a draw is never queued ahead.
        rows = _rows(feeds, Draw.runs_ahead(output.logits))
        draw = Draw(output.logits, rows) if rows else None
        pending = [*(draw.pending if draw else ()), *output.pending]
        if draw and self.lookahead and all(feed.ahead for feed in feeds):
            mx.async_eval(pending)
            # Should it fail, the step is run again in its turn, and the failure is judged there.
            with contextlib.suppress(Exception):
                following = self.network.follow(output, draw.inputs, [_part(f, 1) for f in feeds])
                mx.async_eval(following.pending)
                queued = _places(feeds, 1), following
        mx.eval(pending)
        drawn = {row.place: (draw, index) for index, row in enumerate(rows) if draw}
        if draw:
            draw.wait()
        output.keep()
        self._queued = queued
        firsts = itertools.accumulate((feed.samples for feed in feeds), initial=0)
        return [_samples(f, output, first, drawn) for f, first in zip(feeds, firsts, strict=False)]

    def forward(self, feeds: Sequence[Feed]) -> Output:
        """Build the pass. The pools must have room for each sequence's `demand`."""
        for feed in feeds:
            feed.sequence.prepare(len(feed.tokens))
        return self.network.forward([_part(feed, 0) for feed in feeds])


def _rows(feeds: Sequence[Feed], drafts_too: bool) -> list[Row]:
    """List the rows to draw at once. A draft's rows bet on the masks that its tokens will meet."""
    rows, first = list[Row](), 0
    for feed in feeds:
        if reply := feed.generation:
            masks, guesses = [reply.mask()], feed.samples - 1
            if guesses and drafts_too and not reply.sampler.penalises:
                if masks[0] is None or not masks[0].flags.writeable:  # such a mask seldom changes
                    masks *= feed.samples
                elif reply.constraint:
                    masks += reply.constraint.foresee(feed.tokens[-guesses:].tolist())
            rows += (Row(first + n, reply.sampler, mask, n) for n, mask in enumerate(masks))
        first += feed.samples
    return rows


def _samples(
    feed: Feed, output: Output, first: int, drawn: dict[int, tuple[Draw, int]]
) -> Iterator[Sample]:
    for ahead in range(feed.samples):
        assert feed.generation
        draw, index = drawn.get(first + ahead, (None, 0))
        if ahead:
            mask = feed.generation.mask()
            if not draw or draw.rows[index].mask is not mask:
                row = Row(first + ahead, feed.generation.sampler, mask)
                draw, index = Draw(output.logits, [row]).wait(), 0
            if feed.sequence.state:
                output.keep_guesses(feed.sequence.state.slot, ahead)
        assert draw
        yield draw.take(index)


def _part(feed: Feed, ahead: int) -> Part:
    sequence, start = feed.sequence, feed.sequence.length + ahead
    spans = [Span(start, len(feed.tokens), slots) for slots in sequence.block_tables(start)]
    state = sequence.state.slot if sequence.state else None
    guesses = feed.samples - 1 if feed.generation else 0
    return Part(feed.tokens, start, spans, state, feed.samples, guesses)


def _places(feeds: Sequence[Feed], ahead: int) -> list[object]:
    return [(feed.sequence, feed.sequence.length + ahead, len(feed.tokens)) for feed in feeds]
