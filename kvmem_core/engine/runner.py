"""Running a plan on the device: one forward pass, and then sampling.

Building a pass takes the host about as long as running it takes a GPU. So when the plan allows,
the next decode is queued on tokens that are not yet known. Like any guess it writes only past the
end of each sequence, and it is dropped unless the next plan asks for just that.
"""

import contextlib
from collections.abc import Sequence

import mlx.core as mx

from kvmem_core.backends.base import Span
from kvmem_core.cache.pages import Pages
from kvmem_core.engine.plan import Feed
from kvmem_core.model.network import Network, Output, Part
from kvmem_core.model.sampling import Draw, Sample


class Runner:
    def __init__(self, network: Network, budget: int, lookahead: bool = False) -> None:
        self.network = network
        self.lookahead = lookahead and network.route.paged_decode
        self.pages = Pages(network.spec, network.kernels, network.states, budget)
        self._queued: tuple[list[object], Output] | None = None

    def run(self, feeds: Sequence[Feed]) -> list[list[Sample]]:
        """Return each feed's samples. After an error, the same feeds may be run again."""
        queued, self._queued = self._queued, None
        output = queued[1] if queued and queued[0] == _places(feeds, 0) else self.forward(feeds)
        queued = None
        # Masks and penalties need the token before, so a draw is never queued ahead.
        replies = [feed.generation for feed in feeds if feed.generation]
        masks = [reply.constraint.mask() if reply.constraint else None for reply in replies]
        draw = Draw(output.logits, [reply.sampler for reply in replies], masks) if replies else None
        pending = [*(draw.pending if draw else ()), *output.pending]
        if draw and self.lookahead and all(feed.ahead for feed in feeds):
            mx.async_eval(pending)
            # Should it fail, the step is run again in its turn, and the failure is judged there.
            with contextlib.suppress(Exception):
                following = self.network.follow(output, draw.inputs, [_part(f, 1) for f in feeds])
                mx.async_eval(following.logits, following.pending)
                queued = _places(feeds, 1), following
        mx.eval(pending)
        samples = iter(draw.take() if draw else ())
        self.network.keep(output)
        self._queued = queued
        return [[next(samples)] if feed.generation else [] for feed in feeds]

    def forward(self, feeds: Sequence[Feed]) -> Output:
        """Build the pass. The pools must have room for each sequence's `demand`."""
        for feed in feeds:
            feed.sequence.prepare(len(feed.tokens))
        return self.network.forward([_part(feed, 0) for feed in feeds])


def _part(feed: Feed, ahead: int) -> Part:
    sequence, start = feed.sequence, feed.sequence.length + ahead
    spans = [Span(start, len(feed.tokens), slots) for slots in sequence.block_tables(start)]
    state = sequence.state.slot if sequence.state else None
    return Part(feed.tokens, start, spans, state, feed.samples)


def _places(feeds: Sequence[Feed], ahead: int) -> list[object]:
    return [(feed.sequence, feed.sequence.length + ahead, len(feed.tokens)) for feed in feeds]
