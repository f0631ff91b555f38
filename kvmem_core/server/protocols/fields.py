"""What the protocols' requests have in common: validation, the engine's options and identity."""

import difflib
import functools
import itertools
import logging
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from kvmem_core.cache.naming import default_agent
from kvmem_core.chat.prompt.messages import clean_messages
from kvmem_core.options import check_name
from kvmem_core.server.http.failures import RefusedError, unsupported
from kvmem_core.validation import Model, invalid_request, must_be, validate

log = logging.getLogger("kvmem")

Json = dict[str, Any]

_TITLE_CHARS = 40
# Other servers' constraints. Ignored, they would give free text to a caller that relies on them.
_CONSTRAINTS = (
    *("grammar", "json_schema", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)


def _negative_as_none(value: Any) -> Any:
    return None if isinstance(value, int) and value < 0 else value


def _without_empty(stop: Any) -> Any:
    return [text for text in stop if text != ""] if isinstance(stop, list) else stop or None


# Clients of llama.cpp and vLLM write -1 for "no limit", and many write "" for "no stop string".
MaxTokens = Annotated[Annotated[int, Field(ge=1)] | None, BeforeValidator(_negative_as_none)]
Stop = Annotated[Any, BeforeValidator(_without_empty)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TopLogprobs = Annotated[int, Field(ge=0, le=20), must_be("a whole number between 0 and 20")]
_TopK = Annotated[Any, BeforeValidator(lambda value: 0 if value == -1 else value)]


class Arguments(NamedTuple):
    """The arguments of `Engine.chat`, to which every protocol translates."""

    messages: Any
    options: Json


class Fields(Model):
    """A JSON object in a request. Null means absent, and unknown fields are left out."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class _Controls(Fields):
    """The engine's options that every protocol takes under their own names. It checks them."""

    namespace: Any = None
    temperature: Any = None
    top_p: Any = None
    top_k: _TopK = None
    min_p: Any = None
    seed: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: Any = None
    reasoning_effort: Any = None
    reasoning_budget: Annotated[Any, BeforeValidator(_negative_as_none)] = None
    template_date: Any = None
    template_args: dict[str, Any] | None = Field(
        None, validation_alias=AliasChoices("template_args", "chat_template_kwargs")
    )
    timeout: Any = None


class Body(_Controls):
    """A request to generate, in any protocol."""

    IGNORED: ClassVar[tuple[str, ...]] = ()  # known, and of no effect on the reply
    REFUSED: ClassVar[Mapping[str, str]] = {}  # unless empty or false; with what to use instead

    model: str | None = None
    stream: bool = False

    @classmethod
    def parse(cls, body: Mapping[str, Any]) -> Self:
        """Validate a body. Unknown fields are ignored, with one line in the log."""
        refused = dict.fromkeys(_CONSTRAINTS, "a JSON schema as the format") | dict(cls.REFUSED)
        for name, instead in refused.items():
            if body.get(name) not in (None, False, "", "none", []):
                raise unsupported(name, "is not supported" + f"; use {instead}" * bool(instead))
        aliases = (getattr(f.validation_alias, "choices", ()) for f in cls.model_fields.values())
        known = (*cls.model_fields, *itertools.chain(*aliases), *cls.IGNORED)
        if unknown := sorted(name[:64] for name in body.keys() - {*known, *refused}):
            _report_unknown(tuple(unknown[:16]), known)
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            param = next(map(str, error.errors()[0]["loc"]), None)
            raise RefusedError(str(invalid_request(error)), param=param) from None

    def options(self, **translated: Any) -> Json:
        """Join the shared options with a protocol's own, which win unless they are None."""
        shared = {name: getattr(self, name) for name in _Controls.model_fields}
        if isinstance(switch := (self.template_args or {}).get("enable_thinking"), bool):
            shared["reasoning"] = switch  # so that the reply is also parsed that way
        return {k: v for each in (shared, translated) for k, v in each.items() if v is not None}


@functools.lru_cache(1024)  # an agent sends the same fields at every turn
def _report_unknown(names: tuple[str, ...], known: tuple[str, ...]) -> None:
    def hinted(name: str) -> str:
        close = difflib.get_close_matches(name, known, 1, 0.8)
        return f"{name!r} (did you mean {close[0]!r}?)" if close else repr(name)

    log.warning("ignoring unknown fields in requests: %s", ", ".join(map(hinted, names)))


def agent_id(key: Any, session: str | None) -> str | None:
    """The id that the caller gave, as `prompt_cache_key` or else as `X-Session-ID`."""
    if key not in (None, ""):
        return check_name("prompt_cache_key", key)
    if not session:
        return None
    try:  # headers are read as Latin-1, but most programs write UTF-8
        return check_name("X-Session-ID", session.encode("latin-1").decode())
    except UnicodeError:
        return check_name("X-Session-ID", session)


def first_message(messages: Any) -> list[Json]:
    """Check the first message alone, which is all that an unnamed caller's id depends on."""
    return clean_messages(messages[:1] if isinstance(messages, list) else None)


def readable_id(messages: list[Json]) -> str:
    """Make an id for a caller that gave none: the first message's opening words, and its hash."""
    first = first_message(messages)
    kind, digest = default_agent(first).split("/")
    title = "-".join(re.findall(r"\w+", first[0]["content"][:1000].lower()))
    if len(title) > _TITLE_CHARS:
        title = title[: _TITLE_CHARS + 1].rpartition("-")[0] or title[:_TITLE_CHARS]
    return f"{title or kind}/{digest}"


def as_blocks(content: Any) -> Any:
    """Read a string as a list of one text block."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def by_type(value: Json, kinds: Mapping[str, type[Fields]], where: str) -> Any:
    """Validate an object as the class for its `type`. Any other type is refused by name."""
    if not isinstance(kind := value.get("type"), str) or kind not in kinds:
        raise unsupported(where, f"is of type {kind!r}; supported: {', '.join(kinds)}")
    return validate(kinds[kind], value, where)


def function_call(id: str, name: str, arguments: Any) -> Json:
    """Write an earlier call as the engine takes it."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(name: str, description: str | None, parameters: Any) -> Json:
    """Write a tool as the engine takes it."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def named_choice(name: Any) -> Json:
    """Write the `tool_choice` that forces one tool."""
    return {"type": "function", "function": {"name": name}}


def schema_format(schema: Any) -> Json:
    """Write the `response_format` for a JSON schema."""
    return {"type": "json_schema", "json_schema": {"schema": schema}}
