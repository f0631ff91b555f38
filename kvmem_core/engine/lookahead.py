"""Sampling a step, with the next decode already queued behind it.

Building a step's graph takes the host about as long as running it takes a GPU. So while a batch
only decodes, its next step is built on tokens that are not yet known. That step is a guess. It
writes only past the end of each open page, and is dropped if the batch turns out to change.
"""

import contextlib
from collections.abc import Sequence

import mlx.core as mx

from kvmem_core.cache.sequence import CachedSequence
from kvmem_core.engine.generation import Generation
from kvmem_core.engine.runner import Runner, Work
from kvmem_core.model.network import Output
from kvmem_core.model.sampling import Draw, Sample


class Lookahead:
    def __init__(self, runner: Runner, enabled: bool) -> None:
        self._runner = runner
        self.enabled = enabled
        self._guess: tuple[list[tuple[CachedSequence, int, int]], Output] | None = None

    def run(self, batch: Sequence[Work], speakers: Sequence[Generation]) -> list[Sample]:
        """A sample for each speaker: those of the batch that want logits. May be retried."""
        guess, self._guess = self._guess, None
        output = guess[1] if guess and guess[0] == _places(batch, 0) else self._runner.begin(batch)
        guess = None
        # Masks and penalties need the token before, so a draw is never part of a guess.
        masks = [s.constraint.mask() if s.constraint else None for s in speakers]
        draw = Draw(output.logits, [s.sampler for s in speakers], masks) if speakers else None
        pending = [*(draw.pending if draw else ()), *output.pending]
        if draw and self._repeats(batch, speakers):
            mx.async_eval(pending)
            # Should it fail, the step is run again in its turn, and the failure is judged there.
            with contextlib.suppress(Exception):
                following = self._runner.follow(batch, output, draw.inputs)
                mx.async_eval(following.logits, following.pending)
                guess = _places(batch, 1), following
        mx.eval(pending)
        samples = draw.take() if draw else []
        self._runner.keep(output)
        self._guess = guess
        return samples

    def _repeats(self, batch: Sequence[Work], speakers: Sequence[Generation]) -> bool:
        return (
            self.enabled
            and len(speakers) == len(batch)
            and self._runner.can_follow(batch)
            # A first token must not wait for this.
            and all(0 < s.count < s.max_tokens - 1 for s in speakers)
        )


def _places(batch: Sequence[Work], ahead: int) -> list[tuple[CachedSequence, int, int]]:
    return [(work.sequence, work.sequence.length + ahead, work.count) for work in batch]
