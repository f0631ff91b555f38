"""One step on the device: the forward pass, and sealing the pages that it filled."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvmem_core.cache.pages import Pages
from kvmem_core.cache.sequence import CachedSequence
from kvmem_core.cache.spec import PAGE
from kvmem_core.kernels.base import Array, Span
from kvmem_core.model.network import Network, Output, Part


@dataclass(frozen=True)
class Work:
    sequence: CachedSequence
    count: int
    logits: int  # wanted for this many of the last tokens


class Runner:
    def __init__(self, network: Network, budget: int) -> None:
        self._network = network
        self.pages = Pages(
            network.spec,
            [kernels.exact for kernels in network.kernels],
            [kernels.packed for kernels in network.kernels],
            network.states,
            budget,
        )

    def begin(self, batch: Sequence[Work]) -> Output:
        """The pools must have room for each sequence's `demand`. May be retried until `keep`."""
        for work in batch:
            work.sequence.prepare(work.count)
        return self._network.forward([self._part(work) for work in batch])

    def can_follow(self, batch: Sequence[Work]) -> bool:
        """Whether these are decodes whose next tokens need no other pages."""
        return self._network.route.paged_decode and all(
            work.count == 1 and (work.sequence.length + 1) % PAGE for work in batch
        )

    def follow(self, batch: Sequence[Work], before: Output, tokens: Array) -> Output:
        """The step after `before`, which is this batch's and has not been kept yet."""
        return self._network.follow(before, tokens, [self._part(work, 1) for work in batch])

    def keep(self, output: Output) -> None:
        """Once its `pending` arrays are evaluated."""
        self._network.keep(output)

    def advance(self, batch: Sequence[Work]) -> None:
        seals = [seal for work in batch for seal in work.sequence.advance(work.count)]
        for group, kernels in enumerate(self._network.kernels):
            if pairs := [(exact.slot, new.slot) for part, exact, new in seals if part == group]:
                kernels.seal([exact for exact, _ in pairs], [new for _, new in pairs])
        self.pages.release(page for _, *both in seals for page in both)

    def _part(self, work: Work, ahead: int = 0) -> Part:
        sequence, start = work.sequence, work.sequence.length + ahead
        groups = range(len(self._network.kernels))
        return Part(
            tokens=sequence.chain.tokens[sequence.length :][: work.count],
            start=start,
            spans=[Span(start, work.count, sequence.slots(group, start)) for group in groups],
            state=sequence.state.slot if sequence.state else None,
            logits=work.logits,
        )
