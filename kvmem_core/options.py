"""The options of one request, checked before any work."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, TypedDict

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    SkipValidation,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
)

from kvmem_core import limits
from kvmem_core.validation import must_be, reject_unknown, validate

_YEAR = 365 * 24 * 3600  # much longer would overflow a lock's or a socket's timeout

Messages = Sequence[Mapping[str, Any]]


class ChatArguments(TypedDict, total=False):
    """The keywords of `chat` and the calls like it. None always means the default.

    Type checkers cannot derive this from `Options`, so a test keeps their names the same.
    """

    agent: str | None
    namespace: str | None
    user: str | None
    cache_salt: str | None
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
    reasoning_effort: str | None
    reasoning_budget: int | None
    template_args: Mapping[str, Any] | None
    template_date: datetime.date | str | None
    volatile: str | bool | None
    image_tokens: int | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    timeout: float | None


def _not_empty(text: str) -> str:
    """Unlike `min_length`, this lets a lone surrogate through."""
    if not text:
        raise ValueError("must be a non-empty string")
    return text


def _stop_string(text: str) -> str:
    if len(text) > limits.MAX_STOP_CHARS:
        raise ValueError(f"is longer than {limits.MAX_STOP_CHARS} characters")
    return _not_empty(text)


def _bounded(value: Any) -> Any:
    """Count what nests in a value, before pydantic spends seconds on copying millions of items."""
    items = [value]
    for item in items:
        children = item.values() if isinstance(item, Mapping) else item
        if isinstance(item, Mapping | list | tuple):
            if len(items) + len(children) > limits.MAX_JSON_VALUES:
                raise ValueError(f"has more than {limits.MAX_JSON_VALUES} values")
            items.extend(children)
    return value


def _listed(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


def _date(value: Any) -> Any:
    if value == "today":
        return datetime.date.today()
    if isinstance(value, str):
        value = datetime.datetime.fromisoformat(value)
    return value.date() if isinstance(value, datetime.datetime) else value


def _between(low: float, high: float) -> Any:
    return Field(ge=low, le=high), must_be(f"a number between {low} and {high}")


# Agent ids and namespaces may be any text: they never become paths.
Label = Annotated[StrictStr, Field(max_length=limits.MAX_NAME_CHARS), AfterValidator(_not_empty)]
_Count = Annotated[StrictInt, Field(ge=0)]
_Share = Annotated[StrictFloat, *_between(0, 1)]
_Penalty = Annotated[StrictFloat, *_between(-2, 2)]
_Bias = Annotated[StrictFloat, *_between(-100, 100)]
_TokenId = Annotated[int, Field(ge=0), must_be("keyed by a token id")]  # JSON's keys are strings
_Stop = Annotated[
    tuple[Annotated[StrictStr, AfterValidator(_stop_string)], ...],
    Field(max_length=limits.MAX_STOP_STRINGS),
    BeforeValidator(_listed),
]
_Volatile = Annotated[
    Annotated[StrictStr, Field(min_length=1, max_length=limits.MAX_PATTERN_CHARS)] | StrictBool,
    must_be(f"a regular expression of 1 to {limits.MAX_PATTERN_CHARS} characters, or false"),
]
_Date = Annotated[
    datetime.date,
    Field(strict=True),
    BeforeValidator(_date),
    must_be("a date, an ISO date such as '2025-03-04', or 'today'"),
]


@dataclass(frozen=True)
class Options:
    """Checked `ChatArguments`. The tools and formats are checked later, by the chat format."""

    agent: Label | None = None
    namespace: Label | None = None
    user: Label | None = None
    cache_salt: Label | None = None
    max_tokens: Annotated[StrictInt, Field(ge=1)] | None = None
    temperature: Annotated[StrictFloat, *_between(0, 100)] = 0.7
    top_p: _Share = 1.0
    top_k: _Count = 0
    min_p: _Share = 0.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    seed: StrictInt | None = None
    stop: _Stop = ()
    top_logprobs: Annotated[_Count, Field(le=limits.MAX_TOP_LOGPROBS)] | None = None
    tools: SkipValidation[Sequence[Mapping[str, Any]] | None] = None
    tool_choice: SkipValidation[str | Mapping[str, Any] | None] = None
    parallel_tool_calls: StrictBool = True
    response_format: SkipValidation[Mapping[str, Any] | None] = None
    reasoning: StrictBool | None = None
    reasoning_effort: Label | None = None
    reasoning_budget: _Count | None = None
    template_args: Annotated[dict[StrictStr, JsonValue], BeforeValidator(_bounded)] | None = None
    template_date: _Date | None = None
    volatile: _Volatile | None = None
    image_tokens: Annotated[StrictInt, Field(ge=1, le=limits.MAX_IMAGE_TOKENS)] | None = None
    repetition_penalty: Annotated[StrictFloat, *_between(0.01, 100)] = 1.0
    logit_bias: Annotated[dict[_TokenId, _Bias], BeforeValidator(_bounded)] | None = None
    timeout: Annotated[StrictFloat, Field(gt=0, le=_YEAR)] | None = None

    @classmethod
    def parse(
        cls, arguments: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
    ) -> "Options":
        """Validate a call's keywords. `defaults` fills in those that are missing or None."""
        reject_unknown(arguments, REQUEST_OPTIONS)
        given = {name: value for name, value in arguments.items() if value is not None}
        if "reasoning_effort" in given:  # also for templates that know only on and off
            given.setdefault("reasoning", given["reasoning_effort"] not in ("none", "minimal"))
        return validate(cls, {**(defaults or {}), **given})


REQUEST_OPTIONS = tuple(option.name for option in fields(Options))


def check_name(what: str, value: Any) -> str:
    """Validate an agent id or a namespace. Errors call it `what`."""
    return validate(Label, value, what)
