"""One step on the device: the forward pass, and sealing the pages that it filled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import mlx.core as mx

from kvmem_core.cache.pages import Pages
from kvmem_core.cache.sequence import CachedSequence
from kvmem_core.kernels.base import Array, Span
from kvmem_core.model.network import Network, Part

T = TypeVar("T")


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

    def run(self, batch: Sequence[Work], use: Callable[[Array, list[Array]], T]) -> T | None:
        """The pools must have room for each sequence's `demand`. May be retried if it raises.

        If any logits are wanted, `use` gets them, and must evaluate the arrays beside them.
        """
        for work in batch:
            work.sequence.prepare(work.count)
        output = self._network.forward([self._part(work) for work in batch])
        result = None
        if output.logits is None:
            mx.eval(output.pending)
        else:
            result = use(output.logits, output.pending)
        self._network.keep(output)
        return result

    def advance(self, batch: Sequence[Work]) -> None:
        seals = [seal for work in batch for seal in work.sequence.advance(work.count)]
        for group, kernels in enumerate(self._network.kernels):
            if pairs := [(exact.slot, new.slot) for part, exact, new in seals if part == group]:
                kernels.seal([exact for exact, _ in pairs], [new for _, new in pairs])
        self.pages.release(page for _, *both in seals for page in both)

    def _part(self, work: Work) -> Part:
        sequence, start = work.sequence, work.sequence.length
        groups = range(len(self._network.kernels))
        return Part(
            tokens=sequence.chain.tokens[start : start + work.count],
            start=start,
            spans=[Span(start, work.count, sequence.slots(group)) for group in groups],
            state=sequence.state.slot if sequence.state else None,
            logits=work.logits,
        )
