"""What a request asks of the reply: its tools, tool_choice and response_format, checked."""

import re
from dataclasses import dataclass
from typing import Any

from kvmem_core import limits
from kvmem_core.chat.schema import check_references
from kvmem_core.chat.values import Copier, Json, describe, dumps, mapping, sequence
from kvmem_core.errors import InvalidRequestError
from kvmem_core.options import Options

# Call formats write names without quoting, so a name must not hold their punctuation.
_TOOL_NAME = re.compile(rf"[\w./:-]{{1,{limits.MAX_NAME_CHARS}}}")
_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class OutputSpec:
    """`tools` are all shown to the model. `callable` maps those it may call to their schemas."""

    tools: list[Json]
    callable: dict[str, Json]
    required: bool
    parallel: bool
    schema: Json | None

    @classmethod
    def parse(cls, options: Options, copier: Copier) -> "OutputSpec":
        tools = _tools(options.tools, copier)
        declared = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
        mode, name = _choice(options.tool_choice)
        if name is not None and name not in declared:
            known = ", ".join(declared) or "none"
            raise InvalidRequestError(f"tool_choice names {describe(name)}; the tools are: {known}")
        if mode == "required" and not tools:
            raise InvalidRequestError("tool_choice is 'required', but there are no tools")
        schema = _schema(options.response_format, copier)
        return cls(
            tools,
            {} if mode == "none" else declared if name is None else {name: declared[name]},
            required=mode == "required",
            parallel=options.parallel_tool_calls and name is None,
            schema=None if mode == "required" else schema,
        )

    @property
    def forced(self) -> bool:
        """No free text may stand as the answer."""
        return self.required or self.schema is not None

    @property
    def hint(self) -> str:
        """A mask alone makes a model write valid nonsense: it must also be told what is wanted."""
        if self.schema is None:
            return "Answer without calling a tool." if self.tools and not self.callable else ""
        lead = "When you have what you need, answer" if self.callable else "Answer"
        if self.schema == _ANY_OBJECT:
            return f"{lead} with one JSON object."
        return f"{lead} with JSON that follows this schema: {dumps(self.schema)}"


def _tools(value: Any, copier: Copier) -> list[Json]:
    given = [] if value is None else sequence(value, "tools")
    if len(given) > limits.MAX_TOOLS:
        raise InvalidRequestError(f"there are more than {limits.MAX_TOOLS} tools")
    tools: dict[str, Json] = {}
    for at, tool in enumerate(given):
        kind = copier.text(
            mapping(tool, f"tools[{at}]").get("type", "function"), f"tools[{at}].type"
        )
        if kind != "function":
            raise InvalidRequestError(f"tools[{at}].type must be 'function', not {describe(kind)}")
        function = _function(tool.get("function"), f"tools[{at}].function", copier)
        if function["name"] in tools:
            raise InvalidRequestError(f"two tools are named {function['name']!r}")
        tools[function["name"]] = {"type": "function", "function": function}
    return list(tools.values())


def _function(value: Any, where: str, copier: Copier) -> Json:
    function = mapping(value, where)
    name = copier.text(function.get("name"), f"{where}.name")
    if not _TOOL_NAME.fullmatch(name):
        raise InvalidRequestError(
            f"{where}.name must be 1 to {limits.MAX_NAME_CHARS} letters, digits or _ - . : /, "
            f"not {describe(name)}"
        )
    description, given = function.get("description"), function.get("parameters")
    parameters = {} if given is None else _schema_object(given, f"{where}.parameters", copier)
    if parameters.get("type", "object") != "object":
        raise InvalidRequestError(f"{where}.parameters must be a schema of type 'object'")
    return {
        "name": name,
        "description": ""
        if description is None
        else copier.text(description, f"{where}.description"),
        "parameters": parameters or {"type": "object", "properties": {}},
    }


def _choice(choice: Any) -> tuple[str, str | None]:
    if choice is None:
        return "auto", None
    if isinstance(choice, str):
        if choice not in ("auto", "none", "required"):
            raise InvalidRequestError(
                "tool_choice must be 'auto', 'none', 'required' or "
                f"{{'type': 'function', 'function': {{'name': ...}}}}, not {describe(choice)}"
            )
        return choice, None
    function = mapping(mapping(choice, "tool_choice").get("function"), "tool_choice.function")
    return "required", Copier().text(function.get("name"), "tool_choice.function.name")


def _schema(value: Any, copier: Copier) -> Json | None:
    if value is None:
        return None
    kind = copier.text(mapping(value, "response_format").get("type"), "response_format.type")
    if kind == "text":
        return None
    if kind == "json_object":
        return dict(_ANY_OBJECT)
    if kind != "json_schema":
        raise InvalidRequestError(
            f"response_format.type must be text, json_object or json_schema, not {describe(kind)}"
        )
    where = "response_format.json_schema"
    schema = mapping(value.get("json_schema"), where).get("schema")
    return _schema_object(schema, f"{where}.schema", copier)


def _schema_object(value: Any, where: str, copier: Copier) -> Json:
    schema = copier.data(mapping(value, where), where)
    check_references(schema, where)
    return schema
