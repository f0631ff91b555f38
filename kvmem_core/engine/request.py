"""A request on its way through the engine."""

import enum
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kvmem_core.cache.naming import Name
from kvmem_core.engine.generation import Generation
from kvmem_core.engine.plan import Feed
from kvmem_core.engine.transcript import Transcript
from kvmem_core.errors import KVMemError, RequestTimeoutError
from kvmem_core.prompt import Prompt
from kvmem_core.tiers.turn import Turn
from kvmem_core.types import Chunk, Reply, Timing, Usage

Event = Chunk | BaseException


class Priority(enum.Enum):
    CALL = enum.auto()  # a caller waits for it
    IDLE = enum.auto()  # the engine's own prefill, which gives way to any other request
    FLUSH = enum.auto()  # the engine's own prefill, once a flush waits for it


class Status(enum.Enum):
    WAITING = enum.auto()
    LOADING = enum.auto()  # it has its memory, and its pages are on their way
    RUNNING = enum.auto()
    ENDING = enum.auto()  # it computes no more, and is committed once its stem is known
    FINISHED = enum.auto()


@dataclass(eq=False)
class Request:
    turn: Turn
    # A request that only prefills has neither of these two.
    generation: Generation | None = None
    transcript: Transcript | None = None
    started: float = field(default_factory=time.perf_counter)
    timeout: float | None = None  # seconds from `started`
    model: str = ""
    images: int = 0

    # Whoever submits the request writes these.
    emit: Callable[[Event], None] = lambda event: None
    cancelled: bool = False

    # Once it is submitted, only the scheduler writes these.
    stem: int | None = None  # of its branch. With a transcript, it is rendered after submission.
    priority: Priority = Priority.CALL
    status: Status = Status.WAITING
    error: KVMemError | None = None  # why it ends early
    first_token: float | None = None
    drafted: int = 0
    accepted: int = 0

    @property
    def name(self) -> Name:
        return self.turn.name

    @property
    def prompt(self) -> Prompt:
        return self.turn.prompt

    @property
    def time_left(self) -> float | None:
        if self.timeout is None:
            return None
        return max(0, self.started + self.timeout - time.perf_counter())

    def timed_out(self) -> RequestTimeoutError:
        return RequestTimeoutError(f"the request timed out after {self.timeout:g} seconds")

    def last_chunk(self) -> Chunk:
        """Build the chunk that carries the reply."""
        assert self.turn.cache
        usage = Usage(
            prompt_tokens=len(self.prompt.tokens),
            cached_tokens=self.turn.cached_tokens,
            completion_tokens=0,
            images=self.images,
            drafted_tokens=self.drafted,
            accepted_tokens=self.accepted,
        )
        total = time.perf_counter() - self.started
        timing = Timing(self.first_token or total, total)
        reply = Reply("", "stop", usage, timing, self.turn.cache, model=self.model)
        return self.generation.last_chunk(reply) if self.generation else Chunk(reply=reply)


Plan = dict[Request, Feed]  # what one step computes
