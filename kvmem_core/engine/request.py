"""A request on its way through the engine, from its tokens to its reply."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvmem_core.cache.branch import Name
from kvmem_core.cache.keys import Chain, Tokens
from kvmem_core.cache.sequence import CachedSequence
from kvmem_core.engine.generation import Generation
from kvmem_core.engine.residents import Agent
from kvmem_core.remote.download import Fetch
from kvmem_core.types import CacheInfo, Chunk, Reply, Timing, Usage

Event = Chunk | BaseException


@dataclass(eq=False)
class Request:
    """The caller fills in the first part, and afterwards touches only `cancelled`."""

    name: Name
    tokens: Tokens
    stem: Callable[[], int]  # see `Branch`; it takes more rendering, which can wait for the reply
    marks: tuple[int, ...]  # where to take checkpoints
    messages: list[dict[str, Any]]
    rendering: dict[str, Any]
    generation: Generation | None = None  # None only prefills
    started: float = field(default_factory=time.perf_counter)
    emit: Callable[[Event], None] | None = None  # None for the engine's own prefill of a reply
    idle: bool = False  # runs only while nothing else does
    streaming: bool = False
    timeout: float | None = None  # seconds from `started`
    cancelled: bool = False

    agent: Agent = field(init=False)
    chain: Chain = field(init=False)
    sequence: CachedSequence = field(init=False)  # while admitted
    resumed_at: int = 0
    peak_bytes: int = 0
    loading: bool = False
    failed_loads: int = 0
    follows: "tuple[Request, int] | None" = None  # waits for it to compute this shared prefix
    fetch: Fetch | None = None  # what it asked of the shared tier
    fetching: bool = False
    fetched: set[bytes] = field(default_factory=set)  # the keys that came while it waited
    answered: bool = False
    cache: CacheInfo | None = None
    cached_tokens: int = 0
    first_token: float | None = None

    @property
    def limit(self) -> int:
        """The furthest that it can resume: logits take one token at least."""
        return len(self.chain) - bool(self.generation)

    @property
    def computed_any(self) -> bool:
        return self.sequence.length > self.resumed_at

    def let_go(self) -> None:
        """A caller may keep a finished request, which must not keep the pools alive."""
        self.follows = self.fetch = None
        for name in ("agent", "sequence"):
            vars(self).pop(name, None)

    def sequel(self, tokens: Tokens) -> "Request":
        """The idle prefill of this turn as the next one will render it."""
        return Request(
            self.name, tokens, self.stem, self.marks, self.messages, self.rendering, idle=True
        )

    def send(self, event: Event | None) -> None:
        if event and self.emit:
            self.answered = not isinstance(event, Chunk) or event.reply is not None
            if self.streaming or self.answered:
                self.emit(event)

    def last_chunk(self) -> Chunk:
        assert self.cache
        total = time.perf_counter() - self.started
        reply = Reply(
            text="",
            finish_reason="stop",
            usage=Usage(len(self.tokens), self.cached_tokens, 0),
            timing=Timing(self.first_token or total, total),
            cache=self.cache,
        )
        return self.generation.last_chunk(reply) if self.generation else Chunk(reply=reply)
