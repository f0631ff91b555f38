"""A request as the tiers see it: a prompt, and the cache that it is given."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvmem_core.cache.branch import Name
from kvmem_core.cache.keys import Chain, Fences, Tokens
from kvmem_core.cache.sequence import CachedSequence
from kvmem_core.remote.download import Fetch
from kvmem_core.tiers.agent import Agent, Lookup
from kvmem_core.types import CacheInfo


@dataclass(frozen=True)
class Conversation:
    """A rendered prompt, with what its branch will keep."""

    name: Name
    tokens: Tokens
    stem: Callable[[], int]  # see `Branch`; it takes more rendering, which can wait for the reply
    marks: tuple[int, ...]  # where to take checkpoints
    messages: list[dict[str, Any]]
    rendering: dict[str, Any]
    fences: Fences = ()


@dataclass(eq=False)
class Turn:
    """Only the tiers write to it. The scheduler reads it, and advances its sequence."""

    prompt: Conversation
    generates: bool = False
    background: bool = False  # the engine's own prefill, which is no use of the agent
    created: float = field(default_factory=time.monotonic)

    # From the first `admit`.
    agent: Agent = field(init=False)
    chain: Chain = field(init=False)
    lookup: Lookup = field(init=False)
    cache: CacheInfo | None = None
    cached_tokens: int = 0
    unreadable: dict[str, str] = field(default_factory=dict)  # file names, and why

    # While it has memory.
    sequence: CachedSequence = field(init=False)
    resumed_at: int = 0
    peak_bytes: int = 0

    # While it waits for its prefix to be computed or fetched.
    follows: "tuple[Turn, int] | None" = None
    fetch: Fetch | None = None
    fetching: bool = False
    fetched: set[bytes] = field(default_factory=set)

    @property
    def opened(self) -> bool:
        return "agent" in vars(self)

    @property
    def admitted(self) -> bool:
        return "sequence" in vars(self)

    @property
    def limit(self) -> int:
        """The furthest that it can resume: logits take one token at least."""
        return len(self.chain) - self.generates
