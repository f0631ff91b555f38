"""Validates what a request asks of the reply: its tools, tool_choice and response_format."""

import functools
import json
import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, StrictBool, StrictStr

from kvmem_core import limits
from kvmem_core.chat.schema.normal import Schema
from kvmem_core.chat.values import Copier, Json, describe, dumps
from kvmem_core.errors import InvalidRequestError
from kvmem_core.options import Options
from kvmem_core.validation import Model, must_be, validate

_ANY_OBJECT = {"type": "object"}
_CACHED_SCHEMA_CHARS = 20_000


def _tool_name(name: str) -> str:
    """Call formats write names without quoting, so a name must not hold their punctuation."""
    if not re.fullmatch(rf"[\w./:-]{{1,{limits.MAX_NAME_CHARS}}}", name):
        raise ValueError(
            f"must be 1 to {limits.MAX_NAME_CHARS} letters, digits or _ - . : /, "
            f"not {describe(name)}"
        )
    return name


def _of_an_object(schema: Json) -> Json:
    if schema.get("type", "object") != "object":
        raise ValueError("must be a schema of type 'object'")
    return schema


class _Function(Model):
    name: Annotated[StrictStr, AfterValidator(_tool_name)]
    description: StrictStr | None = None
    parameters: Annotated[Json, AfterValidator(_of_an_object)] | None = None


class _Tool(Model):
    type: Literal["function"] = "function"
    function: Annotated[_Function, Field(validate_default=True)] = None  # type: ignore[assignment]
    # For the protocols. A tool that is not listed is defined later, in a message.
    listed: StrictBool = True
    # The schema that calls are held to, where it says more than `parameters` shows.
    enforced: Json | None = None


class _Allowed(Model):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[_Tool], Field(max_length=limits.MAX_TOOLS)]


class _AllowedChoice(Model):
    allowed_tools: _Allowed


class _NamedChoice(Model):
    function: _Function


_Mode = Annotated[
    Literal["auto", "none", "required"],
    must_be("'auto', 'none', 'required' or {'type': 'function', 'function': {'name': ...}}"),
]


class _Format(Model):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Any = None


class _JsonSchema(Model):
    body: Json = Field(alias="schema")


@dataclass(frozen=True)
class OutputSpec:
    """`callable` maps those of `tools` that the model may call to their schemas."""

    tools: list[Json]
    callable: dict[str, Schema]
    required: bool
    parallel: bool
    schema: Schema | None

    @classmethod
    def parse(cls, options: Options) -> "OutputSpec":
        """Read options from `clean_options`. Raises InvalidRequestError that names the cause."""
        tools = {tool["function"]["name"]: dict(tool) for tool in options.tools or ()}
        mode, names, single = _choice(options.tool_choice)
        if unknown := [name for name in names or () if name not in tools]:
            known = ", ".join(tools) or "none"
            raise InvalidRequestError(f"tool_choice names {unknown[0]!r}; the tools are: {known}")
        schemas = {
            name: _parsed(_parameters(tools[name]), f"the parameters of tool {name!r}")
            for name in (() if mode == "none" else tools if names is None else names)
        }
        if mode == "required" and not schemas:
            raise InvalidRequestError("tool_choice is 'required', but there are no tools")
        schema = _schema(options.response_format)
        return cls(
            list(tools.values()),
            schemas,
            required=mode == "required",
            parallel=options.parallel_tool_calls and not single,
            schema=None if mode == "required" else schema,
        )

    @property
    def listed(self) -> list[Json]:
        """The tools that the prompt starts with. Only a list teaches a model how to call."""
        tools = [tool for tool in self.tools if tool.get("listed", True)] or self.tools
        return [{"type": "function", "function": tool["function"]} for tool in tools]

    @property
    def forced(self) -> bool:
        """Whether free text is barred as the answer."""
        return self.required or self.schema is not None

    @property
    def hint(self) -> str:
        """What the model is told. Under a mask alone, it writes valid nonsense."""
        if self.schema is None:
            if self.tools and not self.callable:
                return "Answer without calling a tool."
            if not self.required and len(self.callable) < len(self.tools):
                return f"Call no tools but these: {', '.join(self.callable)}."
            return ""
        lead = "When you have what you need, answer" if self.callable else "Answer"
        if self.schema.given == _ANY_OBJECT:
            return f"{lead} with one JSON object."
        return f"{lead} with JSON that follows this schema: {dumps(self.schema.given)}"


def clean_options(options: Options, copier: Copier) -> Options:
    """Copy the options, since frameworks go on changing the objects that they passed."""
    tools = list(_tools(options.tools, copier).values())
    arguments = copier.data(options.template_args, "template_args")
    switch = (arguments or {}).get("enable_thinking")
    return replace(
        options,
        tools=tools or None,
        tool_choice=copier.data(options.tool_choice, "tool_choice"),
        response_format=copier.data(options.response_format, "response_format"),
        template_args=arguments,
        reasoning=switch if isinstance(switch, bool) else options.reasoning,
    )


def forget_schemas() -> None:
    _cached.cache_clear()


def _tools(value: Any, copier: Copier) -> dict[str, Json]:
    if isinstance(value, list | tuple) and len(value) > limits.MAX_TOOLS:
        raise InvalidRequestError(f"there are more than {limits.MAX_TOOLS} tools")
    tools: dict[str, Json] = {}
    for at, tool in enumerate([] if value is None else validate(list[_Tool], value, "tools")):
        function, where = tool.function, f"tools[{at}].function.parameters"
        if function.name in tools:
            raise InvalidRequestError(f"two tools are named {function.name!r}")
        shown = {
            "name": function.name,
            "description": copier.data(function.description or "", where),
            "parameters": copier.data(function.parameters, where)
            or {"type": "object", "properties": {}},
        }
        clean: Json = {"type": "function", "function": shown}
        if not tool.listed:
            clean["listed"] = False
        if tool.enforced:
            clean["enforced"] = copier.data(tool.enforced, where)
        tools[function.name] = clean
    return tools


def _parameters(tool: Json) -> Json:
    return tool.get("enforced") or tool["function"]["parameters"]


def _choice(choice: Any) -> tuple[str, list[str] | None, bool]:
    """Return the mode, the names that it is limited to, and whether it asks for just one call."""
    if choice is None or isinstance(choice, str):
        return validate(_Mode, "auto" if choice is None else choice, "tool_choice"), None, False
    if isinstance(choice, dict) and "allowed_tools" in choice:
        allowed = validate(_AllowedChoice, choice, "tool_choice").allowed_tools
        return allowed.mode, [tool.function.name for tool in allowed.tools], False
    return "required", [validate(_NamedChoice, choice, "tool_choice").function.name], True


def _schema(value: Any) -> Schema | None:
    wanted = validate(_Format, {"type": "text"} if value is None else value, "response_format")
    if wanted.type == "text":
        return None
    schema = _ANY_OBJECT
    if wanted.type == "json_schema":
        schema = validate(_JsonSchema, wanted.json_schema, "response_format.json_schema").body
    return _parsed(schema, "the schema in response_format")


def _parsed(schema: Json, what: str) -> Schema:
    """An agent sends the same schemas on every turn, so those of a usual size are cached."""
    text = dumps(schema)
    return _cached(text, what) if len(text) < _CACHED_SCHEMA_CHARS else Schema.parse(schema, what)


@functools.lru_cache(1024)
def _cached(text: str, what: str) -> Schema:
    return Schema.parse(json.loads(text), what)
