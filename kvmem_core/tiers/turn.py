"""A request as the tiers see it: a prompt, and the cache that it is given."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import Chain, Fences
from kvmem_core.cache.naming import Name
from kvmem_core.cache.sequence import CachedSequence
from kvmem_core.prompt import Prompt
from kvmem_core.tiers.agent import ResidentAgent
from kvmem_core.types import CacheInfo


@dataclass(eq=False)
class Lookup:
    """What the store and memory knew of a turn's conversation."""

    agent: ResidentAgent
    chain: Chain
    salt: str
    digests: Sequence[int]
    epoch: int | None  # the agent's at that time; None if the store could not be read
    stored: set[bytes]  # keys worth trying on disk. One that is not there fails to load.
    resumes: bool = False  # the conversation has had a turn before
    other_model: bool = False  # the agent's latest turn ran on another model
    loss: str = ""  # why its stored branch cannot be used, if that is known
    load_failure: str = ""  # why some of its pages did not load
    origin: Branch | None = None  # the turn that it follows, even if its history was edited
    foreseen: bool = False  # it starts with a whole guess


@dataclass(eq=False)
class Lease:
    """The memory of an admitted turn."""

    sequence: CachedSequence
    resumed_at: int
    peak_bytes: int


@dataclass(eq=False)
class Turn:
    """The scheduler reads it, and advances its sequence."""

    # What was asked. These never change.
    name: Name
    prompt: Prompt
    messages: list[dict[str, Any]]
    rendering: dict[str, Any]  # the options that shaped the prompt, which its branch will keep
    checkpoints: tuple[int, ...] = ()  # where to take them, in a model that cannot rewind
    fences: Fences = ()
    generates: bool = False
    background: bool = False  # the engine's own prefill, which is no use of the agent
    provisional: bool = False  # it is a guess, which is kept in memory only and replaces nothing
    created: float = field(default_factory=time.monotonic)

    # Only the tiers write the rest.
    found: Lookup | None = None  # from its lookup until it ends
    lease: Lease | None = None  # while it has memory
    cache: CacheInfo | None = None  # from its first admission
    cached_tokens: int = 0
    discarded: bool = False  # its conversation was erased, so nothing of it is kept

    follows: "tuple[Turn, int] | None" = None  # a turn that computes its prefix, and up to where
    asked_shared_tier: bool = False
    fetched: set[bytes] = field(default_factory=set)  # the keys that the shared tier brought
    fetch_problem: str = ""

    @property
    def lookup(self) -> Lookup:
        assert self.found
        return self.found

    @property
    def agent(self) -> ResidentAgent:
        return self.lookup.agent

    @property
    def chain(self) -> Chain:
        return self.lookup.chain

    @property
    def sequence(self) -> CachedSequence:
        assert self.lease
        return self.lease.sequence

    @property
    def limit(self) -> int:
        """The furthest that it can resume. To generate, it must compute the last token again."""
        length = len(self.chain if self.found else self.prompt.tokens)
        return length - 1 if self.generates else length
