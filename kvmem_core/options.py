"""The options of one request, checked before any work."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict

from kvmem_core import limits
from kvmem_core.errors import InvalidRequestError

Messages = Sequence[Mapping[str, Any]]


class ChatArguments(TypedDict, total=False):
    """The keywords of `chat` and its kin. None always means the default."""

    agent: str | None
    namespace: str | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    top_logprobs: int | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    response_format: Mapping[str, Any] | None
    reasoning: bool | None


@dataclass(frozen=True)
class Options:
    """Checked `ChatArguments`. The chat format checks the tools and formats, which it knows."""

    agent: str | None = None
    namespace: str | None = None
    max_tokens: int | None = None
    temperature: float = 0.7
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    top_logprobs: int | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    response_format: Mapping[str, Any] | None = None
    reasoning: bool | None = None

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> "Options":
        reject_unknown(arguments, [field.name for field in fields(cls)])
        given = {name: value for name, value in arguments.items() if value is not None}
        for name, value in given.items():
            if name in _RANGES:
                check_number(name, value, *_RANGES[name])
            elif name in ("agent", "namespace"):
                check_name(name, value)
            elif name in ("parallel_tool_calls", "reasoning") and not isinstance(value, bool):
                raise InvalidRequestError(f"{name} must be true or false, not {value!r}")
        if "stop" in given:
            given["stop"] = _stop_strings(given["stop"])
        return cls(**given)


_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, math.inf),
    "temperature": (float, 0, 100),
    "top_p": (float, 0, 1),
    "top_k": (int, 0, math.inf),
    "min_p": (float, 0, 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "seed": (int, -math.inf, math.inf),
    "top_logprobs": (int, 0, limits.MAX_TOP_LOGPROBS),
}


def reject_unknown(given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(known)}"
            raise InvalidRequestError(f"unknown option {name!r}; {hint}")


def check_number(name: str, value: Any, kind: type, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, kind)):
        noun = "a whole number" if kind is int else "a number"
        raise InvalidRequestError(f"{name} must be {noun}, not {value!r}")
    if not low <= value <= high:  # type: ignore[operator]
        bound = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise InvalidRequestError(f"{name} must be {bound}, not {value!r}")


def check_name(what: str, value: Any) -> str:
    """Agent ids and namespaces may be any text: they never become paths."""
    if not isinstance(value, str) or not value:
        raise InvalidRequestError(f"{what} must be a non-empty string, not {value!r}")
    if len(value) > limits.MAX_NAME_CHARS:
        raise InvalidRequestError(f"{what} is longer than {limits.MAX_NAME_CHARS} characters")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{what} {value!r} is not valid Unicode") from None
    return value


def _stop_strings(stop: Any) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list | tuple) or not all(isinstance(s, str) and s for s in strings):
        raise InvalidRequestError(f"stop must be a non-empty string or a list of them: {stop!r}")
    if len(strings) > limits.MAX_STOP_STRINGS:
        raise InvalidRequestError(f"stop has more than {limits.MAX_STOP_STRINGS} strings")
    return tuple(strings)
