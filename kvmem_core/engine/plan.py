"""What one step is to compute. It holds no tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvmem_core.cache.keys import Tokens
from kvmem_core.cache.pool import Demand
from kvmem_core.cache.sequence import CachedSequence
from kvmem_core.engine.generation import Generation


@dataclass(frozen=True)
class Feed:
    """One sequence's share of a step: feed `tokens`, and sample after each of the last `samples`.

    A decode feeds one token and samples one. A prefill chunk samples one if it ends the prompt.
    Tokens after the first sampled position are a draft, which is kept as far as it was sampled.
    With `ahead`, the runner may queue the next decode before this token is read.
    """

    sequence: CachedSequence
    tokens: Tokens  # as the model reads them
    samples: int = 0
    generation: Generation | None = None
    ahead: bool = False
    shift: int = 0  # each token's position minus its index
    images: Sequence[Any] = ()  # an `ImageInput` for each tile among the tokens

    @property
    def drafted(self) -> int:
        """How many of its last tokens are a draft."""
        return self.samples - 1 if self.generation else 0

    @property
    def demand(self) -> Demand:
        """The free slots that it needs in each pool."""
        return +self.sequence.demand(len(self.tokens))
