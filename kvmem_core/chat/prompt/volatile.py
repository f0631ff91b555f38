"""Takes the text that changes on every call out of the system prompt, to be shown last.

A change early in a prompt voids the cache of everything after it. So a fixed pointer takes the
text's place, and the text itself goes into the last message, which is new anyway.
"""

import itertools
import math
import re
from datetime import UTC, datetime
from typing import Any, NamedTuple

import regex

from kvmem_core import limits
from kvmem_core.cache.messages import spliced
from kvmem_core.chat.prompt.clock import find_clocks
from kvmem_core.chat.values import Json
from kvmem_core.chat.work_time import work_time
from kvmem_core.errors import InvalidRequestError

# In plain words: a small model tends to copy a pointer that has brackets or a tag.
POINTER = "(See the system context.)"
_SECONDS = 1.0  # for a pattern to search the system prompt
_MAX_UNROLLED = 200_000
_REPEAT = re.compile(r"(\))?(?:\{(\d+)|\+)")
_VERBOSE_FLAG = re.compile(r"\(\?[a-zA-Z]*x")


class Move(NamedTuple):
    """The characters of one system message that are shown last."""

    message: int
    start: int
    end: int


def find_moves(messages: list[Json], volatile: str | bool | None) -> list[Move]:
    """Search the system prompt, which is the system messages that a conversation starts with."""
    if volatile is False:
        return []
    pattern = _compile(volatile) if isinstance(volatile, str) else None
    deadline = work_time() + _SECONDS
    now = datetime.now(UTC)
    moves = []
    for index, message in enumerate(system_prompt(messages)):
        text = message["content"]
        spans = _matches(pattern, text, deadline) if pattern else find_clocks(text, now)
        moves += [Move(index, *span) for span in spans]
        if pattern and len(moves) > limits.MAX_VOLATILE_MATCHES:
            raise InvalidRequestError(
                f"volatile matches more than {limits.MAX_VOLATILE_MATCHES} times"
            )
    return moves


def system_prompt(messages: list[Json]) -> list[Json]:
    return list(itertools.takewhile(lambda message: message["role"] == "system", messages))


def with_pointers(messages: list[Json], moves: list[Move]) -> list[Json]:
    """Return the messages as later prompts will show them: without the text that moves."""
    return spliced(messages, moves, POINTER)


def moved_text(messages: list[Json], moves: list[Move]) -> str:
    """Return the text that moves, in its tag, or nothing if none does."""
    if not moves:
        return ""
    text = "\n".join(messages[index]["content"][start:end] for index, start, end in moves)
    # Without the first two words, a small model takes the text for a part of the user's message.
    return f"<system_context>\nFor reference: {text}\n</system_context>"


def _compile(pattern: str) -> Any:
    """Take the syntax of `re`, but compile with `regex`, whose searches can time out."""
    if _VERBOSE_FLAG.search(pattern):  # its spaces and comments would hide a repeat from us
        raise InvalidRequestError("volatile cannot use the flag (?x)")
    if _unrolled_size(pattern) > _MAX_UNROLLED:
        raise InvalidRequestError("volatile repeats too much; use * in the place of {n}")
    try:
        re.compile(pattern)
        return regex.compile(pattern, cache_pattern=False)
    except (re.error, regex.error, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"volatile is not a regular expression: {error}") from None


def _unrolled_size(pattern: str) -> int:
    """An upper bound. `regex` writes out each repeat as it compiles, which has no timeout."""
    size = len(pattern)
    group_repeats = []
    for group, count in _REPEAT.findall(pattern):
        copies = int(count or 1) + 1
        if group:
            group_repeats.append(copies)
        else:
            size += copies
    return size * math.prod(group_repeats)


def _matches(pattern: Any, text: str, deadline: float) -> list[tuple[int, int]]:
    seconds = max(deadline - work_time(), 0)
    found = pattern.finditer(text, timeout=seconds, concurrent=True)
    spans = (match.span() for match in found if match[0])
    try:
        return list(itertools.islice(spans, limits.MAX_VOLATILE_MATCHES + 1))
    except (TimeoutError, MemoryError):
        raise InvalidRequestError(
            "volatile takes too long to search the system prompt; simplify the pattern"
        ) from None
