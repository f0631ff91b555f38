"""What a request to generate has in every protocol."""

import difflib
import functools
import logging
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from kvmem_core import limits
from kvmem_core.options import REQUEST_OPTIONS
from kvmem_core.server.http.failures import RefusedError
from kvmem_core.server.protocols.fields import Effort, Fields, Json, without_nulls
from kvmem_core.server.protocols.identity import agent_id, end_user
from kvmem_core.server.protocols.siblings import SETTINGS, refuse_siblings
from kvmem_core.server.protocols.tools import Toolbox
from kvmem_core.validation import invalid_request

log = logging.getLogger("kvmem")

# The protocols have their own shapes for these. Every other option of the engine is a field of the
# same name, which the engine checks.
_TRANSLATED = {"agent", "reasoning", "response_format", "tool_choice", "tools", "top_logprobs"}
_SHARED = [name for name in REQUEST_OPTIONS if name not in _TRANSLATED]

# More tools may be offered than the engine takes, since deferred ones reach it only once loaded.
_MAX_ITEMS = {"messages": limits.MAX_MESSAGES, "input": limits.MAX_MESSAGES, "tools": 10_000}
# The fields in which blocks and tools hold more of their kind.
_NESTING = ("content", "source", "output", "summary", "tool_calls", "tools", "allowed_tools")


def _negative_as_none(value: Any) -> Any:
    return None if isinstance(value, int) and value < 0 else value


def _as_stops(stop: Any) -> Any:
    stops = [stop] if isinstance(stop, str) else stop
    return [text for text in stops if text != ""] if isinstance(stops, list) else stops


def _any_of(*names: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


# Clients of llama.cpp and vLLM write -1 for "no limit", and many write "" for "no stop string".
_Limit = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_negative_as_none)]
_Budget = Annotated[Any, BeforeValidator(_negative_as_none)]
_Stops = Annotated[list[Any], BeforeValidator(_as_stops)]
_TopK = Annotated[Any, BeforeValidator(lambda value: 0 if value == -1 else value)]


class Arguments(NamedTuple):
    """The arguments of `Engine.chat`, to which every protocol translates."""

    messages: Any
    options: Json
    toolbox: Toolbox  # for translating the reply's calls back


class _Reasoning(Fields):
    """A flag, an effort, or an object as at OpenAI, Anthropic, OpenRouter or DeepSeek."""

    enabled: bool | None = None
    effort: Effort | None = None
    budget: _Budget = _any_of("max_tokens", "budget_tokens")
    summary: str | None = None
    display: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_object(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return {"enabled": value}
        if isinstance(value, str):
            return {"effort": value}
        if isinstance(value, dict) and "type" in value:
            return value | {"enabled": value["type"] != "disabled"}
        return value


class Body(Fields):
    """Only those options are declared that have other names, or need converting."""

    model_config = ConfigDict(extra="allow")

    IGNORED: ClassVar[tuple[str, ...]] = ()  # known, and of no effect on the reply
    INSTEAD: ClassVar[Mapping[str, str]] = {}  # what to use in place of another API's field

    model: str | None = None
    stream: bool = False
    namespace: Any = None
    prompt_cache_key: Any = None
    user: Any = None
    safety_identifier: Any = None
    top_k: _TopK = None
    repetition_penalty: Any = _any_of("repetition_penalty", "repeat_penalty")
    template_args: Json | None = _any_of("template_args", "chat_template_kwargs")
    reasoning: _Reasoning = _any_of(
        "reasoning", "thinking", "enable_thinking", "think", default=_Reasoning()
    )
    reasoning_effort: Any = None
    reasoning_budget: _Budget = _any_of(
        "reasoning_budget", "thinking_budget", "thinking_token_budget", "thinking_budget_tokens"
    )
    max_tokens: _Limit = None
    max_completion_tokens: _Limit = None
    max_output_tokens: _Limit = None
    max_new_tokens: _Limit = None
    n_predict: _Limit = None
    num_predict: _Limit = None
    stop: _Stops = Field(default_factory=list)
    stop_sequences: _Stops = Field(default_factory=list)

    @classmethod
    @functools.cache
    def known_fields(cls) -> frozenset[str]:
        """The names of the fields that are read, or knowingly ignored."""
        names = {*cls.model_fields, *_SHARED, *cls.IGNORED}
        for field in cls.model_fields.values():
            names.update(getattr(field.validation_alias, "choices", ()))
        return frozenset(names)

    @classmethod
    def parse(cls, body: Mapping[str, Any]) -> Self:
        """Validate a body. Unknown fields are ignored, with one line in the log."""
        given = without_nulls(body)
        if isinstance(given.get("options"), dict):  # Ollama's, whose names we share
            given = given.pop("options") | given
        _check_size(given)
        known = cls.known_fields()
        foreign = {name: value for name, value in given.items() if name not in known}
        refuse_siblings(foreign, cls.INSTEAD)
        if unknown := sorted(name[:64] for name in foreign if name not in SETTINGS):
            _report_unknown(tuple(unknown[:16]), known)
        try:
            return cls.model_validate({name: given[name] for name in given if name in known})
        except ValidationError as error:
            param = next(map(str, error.errors()[0]["loc"]), None)
            raise RefusedError(str(invalid_request(error)), param=param) from None

    @property
    def token_limit(self) -> int | None:
        """The lowest of the limits, under whichever API's name they came."""
        given = (
            *(self.max_tokens, self.max_completion_tokens, self.max_output_tokens),
            *(self.max_new_tokens, self.n_predict, self.num_predict),
        )
        return min(filter(None, given), default=None)

    def options(self, session: str | None = None, **own: Any) -> Json:
        """Return the engine's options. The protocol's `own` win, unless they are None."""
        options = {name: getattr(self, name, None) for name in _SHARED}
        switch = (self.template_args or {}).get("enable_thinking")
        if isinstance(switch, bool):
            options["reasoning"] = switch  # so that the reply is also parsed that way
        translated = {
            "agent": agent_id(self.prompt_cache_key, session),
            "reasoning": self.reasoning.enabled,
            "reasoning_effort": self.reasoning.effort,
            "reasoning_budget": self.reasoning.budget,
        }
        options["user"] = end_user(self.user, self.safety_identifier)
        options["max_tokens"] = self.token_limit
        options["stop"] = self.stop + self.stop_sequences or None
        return without_nulls(options) | without_nulls(translated) | without_nulls(own)


def _check_size(body: Json) -> None:
    """Count before translating, which would take seconds for a body that is refused anyway."""
    for name, most in _MAX_ITEMS.items():
        if isinstance(body.get(name), list) and len(body[name]) > most:
            raise RefusedError(f"{name} has more than {most} items", param=name)
    nested = [body.get(name) for name in (*_MAX_ITEMS, "system", "tool_choice")]
    count = 0
    while nested:
        value = nested.pop()
        if isinstance(value, dict):
            nested += [value[name] for name in _NESTING if name in value]
        elif isinstance(value, list):
            count += len(value)
            if count > limits.MAX_BLOCKS:
                raise RefusedError(f"there are more than {limits.MAX_BLOCKS} blocks and tools")
            nested += value


@functools.lru_cache(1024)  # an agent sends the same fields at every turn
def _report_unknown(names: tuple[str, ...], known: frozenset[str]) -> None:
    def hinted(name: str) -> str:
        close = difflib.get_close_matches(name, known, 1, 0.8)
        return f"{name!r} (did you mean {close[0]!r}?)" if close else repr(name)

    log.warning("ignoring unknown fields in requests: %s", ", ".join(map(hinted, names)))
