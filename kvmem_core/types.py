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
class ToolCallDelta:
    """The next piece of a call's JSON arguments. The pieces of one `id` join to the whole.

    The call counts only once it arrives in `tool_calls`: until then it may prove invalid.
    """

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class InvalidToolCall:
    """A call that the model began and that could not be parsed. `arguments` is its raw text."""

    id: str
    name: str | None
    arguments: str
    error: str


@dataclass(frozen=True)
class TokenLogprob:
    """The model's own distribution, before temperature, filters and constraints.

    `pieces` has the bytes of `token_id` and of each id in `top`. A token may be part of a
    character, so only the bytes are sure to join to the reply. `control` marks a control token,
    such as the one that ends the turn.
    """

    token_id: int
    logprob: float
    top: dict[int, float]
    pieces: dict[int, bytes] = field(default_factory=dict)
    control: bool = False

    def text(self, token_id: int | None = None) -> str:
        """The text of the sampled token, or of one in `top`. Part of a character reads U+FFFD."""
        piece = self.pieces.get(self.token_id if token_id is None else token_id, b"")
        return piece.decode(errors="replace")


@dataclass(frozen=True)
class Usage:
    """Token counts. `cached_tokens` are among the prompt's, `reasoning_tokens` the completion's."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0
    # Drafts proposed, and those kept. They depend on what else runs, so equality ignores them.
    drafted_tokens: int = field(default=0, compare=False)
    accepted_tokens: int = field(default=0, compare=False)
    images: int = 0  # those that the model was shown, cached or not


@dataclass(frozen=True)
class Timing:
    """Seconds since the call, so rendering, queueing and disk reads are included."""

    first_token: float
    total: float


@dataclass(frozen=True)
class CacheInfo:
    """`source` is the slowest tier read. `reason` says where and why reuse ended.

    `lost_tokens` were computed again although the agent's cache had reached that far.
    """

    agent: str
    source: Source
    match: Match
    reason: str
    lost_tokens: int = 0


@dataclass(frozen=True)
class Reply:
    """A finished turn.

    `schema_error` says why a structured reply fails its schema; `finish_reason` is then "length".
    `stop_string` is the one of the request's `stop` that ended the reply. `model` is the name of
    the model that answered.
    """

    text: str
    finish_reason: FinishReason
    usage: Usage
    timing: Timing
    cache: CacheInfo
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    invalid_tool_calls: list[InvalidToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None
    schema_error: str = ""
    stop_string: str | None = None
    model: str = ""


@dataclass(frozen=True)
class Chunk:
    """What is new since the last chunk. The last chunk has `reply`.

    A call's arguments stream in `tool_call_deltas`, and the whole valid call in `tool_calls`.
    """

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    reply: Reply | None = None
    tool_call_deltas: list[ToolCallDelta] = field(default_factory=list)


@dataclass(frozen=True)
class AgentInfo:
    """`tokens` is the length of the longest branch, and `last_used` a Unix time.

    The byte counts include pages shared with other agents. `reason` is the last turn's. An
    agent with a default id has a `label`: the opening words of its first message. `advice`
    is the change that would let it resume, if it keeps losing its history.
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
    label: str = ""
    advice: str = ""


@dataclass(frozen=True)
class StoredResponse:
    """One of the server's responses. `history` is None if it was not asked for, or is lost."""

    agent: str
    body: dict[str, Any]
    history: list[dict[str, Any]] | None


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
    guessed_tokens: int = 0  # prefilled for prompts that were only foreseen, since the start
    used_guessed_tokens: int = 0  # those of them that a real prompt then reused
