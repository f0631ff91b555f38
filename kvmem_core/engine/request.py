"""A request on its way through the engine."""

import enum
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from kvmem_core.cache.keys import Tokens
from kvmem_core.engine.generation import Generation
from kvmem_core.errors import RequestTimeoutError
from kvmem_core.tiers.turn import Turn
from kvmem_core.types import Chunk, Reply, Timing, Usage

Event = Chunk | BaseException


class Kind(enum.Enum):
    CALL = enum.auto()  # a caller's, who waits for it
    IDLE = enum.auto()  # the prefill of a reply as the next turn will render it, in a pause
    FLUSH = enum.auto()  # the same, once a flush waits for it


class Status(enum.Enum):
    WAITING = enum.auto()
    LOADING = enum.auto()  # it has its memory, and its pages are on their way
    RUNNING = enum.auto()
    FINISHED = enum.auto()


@dataclass(eq=False)
class Request:
    """Once it is submitted the caller sets only `cancelled`, and the scheduler the last five."""

    turn: Turn
    generation: Generation | None = None  # None only prefills
    started: float = field(default_factory=time.perf_counter)
    timeout: float | None = None  # seconds from `started`
    model: str = ""
    emit: Callable[[Event], None] = lambda event: None
    cancelled: bool = False

    kind: Kind = Kind.CALL
    status: Status = Status.WAITING
    first_token: float | None = None
    drafted: int = 0
    accepted: int = 0

    @property
    def tokens(self) -> Tokens:
        return self.turn.prompt.tokens

    @property
    def time_left(self) -> float | None:
        return self.timeout and max(0, self.started + self.timeout - time.perf_counter())

    def timed_out(self) -> RequestTimeoutError:
        return RequestTimeoutError(f"the request timed out after {self.timeout:g} seconds")

    def last_chunk(self) -> Chunk:
        assert self.turn.cache
        total = time.perf_counter() - self.started
        usage = Usage(len(self.tokens), self.turn.cached_tokens, 0)
        usage = replace(usage, drafted_tokens=self.drafted, accepted_tokens=self.accepted)
        timing = Timing(self.first_token or total, total)
        reply = Reply("", "stop", usage, timing, self.turn.cache, model=self.model)
        return self.generation.last_chunk(reply) if self.generation else Chunk(reply=reply)
