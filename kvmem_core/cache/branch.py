"""An agent's conversations, and the rule for which of them it keeps."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvmem_core.cache.keys import Entries, Tokens, common_length

MAX_BRANCHES = 4


class Name(NamedTuple):
    namespace: str
    agent: str


@dataclass(frozen=True, eq=False)
class Branch:
    """One conversation as its last turn left it. The next turn replaces it under the same id."""

    name: Name
    tag: str
    salt: str
    tokens: Tokens
    stem: int  # a prompt that shares this many tokens continues the branch, or retries it
    checkpoints: tuple[int, ...]  # where layers that cannot rewind can resume
    entries: Entries  # what the branch keeps alive; some of it may be gone
    messages: list[dict[str, Any]]
    rendering: dict[str, Any]  # the options, such as tools, that shaped the prompt
    last_used: float
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


def continued(branches: Sequence[Branch], tokens: Tokens) -> list[Branch]:
    """The branches that a turn with these tokens replaces, longest first."""
    matches = [b for b in branches if common_length(b.tokens, tokens) >= b.stem]
    return sorted(matches, key=lambda branch: -branch.stem)


def surplus(branches: Sequence[Branch]) -> list[Branch]:
    """The oldest go, but never the longest: side prompts must not push out the real history."""
    if len(branches) <= MAX_BRANCHES:
        return []
    longest = max(branches, key=lambda branch: len(branch.tokens))
    rest = sorted((b for b in branches if b is not longest), key=lambda branch: branch.last_used)
    return rest[: len(branches) - MAX_BRANCHES]
