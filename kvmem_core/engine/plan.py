"""What one step is to compute. It holds no tensors."""

from dataclasses import dataclass

from kvmem_core.cache.keys import Tokens
from kvmem_core.cache.pool import Demand
from kvmem_core.cache.sequence import CachedSequence
from kvmem_core.engine.generation import Generation


@dataclass(frozen=True)
class Feed:
    """One sequence's share of a step: feed `tokens`, and sample after each of the last `samples`.

    A prefill chunk samples none, or one. Tokens after the first sampled position are guesses, and
    commit keeps each only if it was sampled. `ahead` adds a guess of one more: the last sample.
    """

    sequence: CachedSequence
    tokens: Tokens
    samples: int = 0
    generation: Generation | None = None
    ahead: bool = False

    @property
    def demand(self) -> Demand:
        """The free slots that it needs in each pool."""
        return +self.sequence.demand(len(self.tokens))
