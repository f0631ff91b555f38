"""The values that an engine or a client returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]
Source = Literal["memory", "disk", "remote", "none"]
Match = Literal["exact", "extend", "diverge", "miss"]
Tier = Literal["hot", "warm", "cold"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class InvalidToolCall:
    """A call that the model began and that could not be parsed. `arguments` is its raw text."""

    id: str
    name: str | None
    arguments: str
    error: str


@dataclass(frozen=True)
class TokenLogprob:
    """The model's own distribution, before temperature, filters and constraints."""

    token_id: int
    logprob: float
    top: dict[int, float]


@dataclass(frozen=True)
class Usage:
    """`cached_tokens` counts the prompt tokens that were reused; it is part of `prompt_tokens`."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Timing:
    """Seconds since the call, so rendering, queueing and disk reads are included."""

    first_token: float
    total: float


@dataclass(frozen=True)
class CacheInfo:
    """`source` is the slowest tier read. `reason` says where and why reuse ended."""

    agent: str
    source: Source
    match: Match
    reason: str


@dataclass(frozen=True)
class Reply:
    text: str
    finish_reason: FinishReason
    usage: Usage
    timing: Timing
    cache: CacheInfo
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    invalid_tool_calls: list[InvalidToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None


@dataclass(frozen=True)
class Chunk:
    """What is new since the last chunk. A tool call arrives whole. The last chunk has `reply`."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reply: Reply | None = None


@dataclass(frozen=True)
class AgentInfo:
    """`tokens` is the length of the longest branch, and `last_used` a Unix time.

    The byte counts include pages shared with other agents. `reason` is the last turn's.
    """

    id: str
    namespace: str
    tier: Tier
    tokens: int
    disk_bytes: int
    last_used: float
    memory_bytes: int = 0
    branches: int = 1
    pinned: bool = False
    model: str = ""
    reason: str = ""


@dataclass(frozen=True)
class Stats:
    """Bytes in use against their budgets, and the requests in flight."""

    memory_bytes: int
    memory_budget: int
    disk_bytes: int
    disk_budget: int
    running: int
    waiting: int
    pending_uploads: int = 0  # saved branches whose last turn the shared tier still lacks
