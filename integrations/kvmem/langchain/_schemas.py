"""Tools, tool choices and output schemas in OpenAI's shapes, and the parsers for their results."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.output_parsers import (
    JsonOutputKeyToolsParser,
    JsonOutputParser,
    PydanticOutputParser,
    PydanticToolsParser,
)
from langchain_core.outputs import ChatGeneration, Generation
from langchain_core.runnables import Runnable, RunnableMap, RunnablePassthrough
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_core.utils.pydantic import is_basemodel_subclass

from kvmem._shapes import named_tool
from kvmem.langchain._errors import InvalidRequestError

_FORMAT_TYPES = ("text", "json_object", "json_schema")


def to_tools(tools: Sequence[Any]) -> list[dict[str, Any]]:
    return [convert_to_openai_tool(tool) for tool in tools]


def to_tool_choice(choice: Any, tools: Sequence[Mapping[str, Any]]) -> Any:
    if choice is None or choice is False:
        return None
    if choice is True or choice == "any":
        return "required"
    if not isinstance(choice, str) or choice in ("auto", "none", "required"):
        return choice
    names = [tool.get("function", {}).get("name") for tool in tools]
    if choice not in names:
        raise InvalidRequestError(f"tool_choice names {choice!r}, but the tools are {names}")
    return named_tool(choice)


def to_response_format(schema: Any) -> dict[str, Any]:
    """Convert a pydantic class, a TypedDict, a JSON schema or a tool to OpenAI's format."""
    if isinstance(schema, Mapping):
        if schema.get("type") in _FORMAT_TYPES:
            return dict(schema)
        if "schema" in schema and "name" in schema:
            return {"type": "json_schema", "json_schema": dict(schema)}
        if not schema.keys() & {"name", "function"}:
            return _format(schema.get("title", "output"), schema)
    elif hasattr(schema, "model_json_schema"):
        # LangChain's conversion to a tool would cut a recursive model off after one level.
        return _format(schema.__name__, schema.model_json_schema())
    function = convert_to_openai_tool(schema)["function"]
    return _format(function["name"], function.get("parameters", {}))


def _format(name: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": name, "schema": dict(schema)}}


def _is_model(schema: Any) -> bool:
    return isinstance(schema, type) and is_basemodel_subclass(schema)


def tool_parser(schema: Any, name: str) -> Runnable[Any, Any]:
    if _is_model(schema):
        return _ModelCall(tools=[schema], first_tool_only=True)
    return _JsonCall(key_name=name, first_tool_only=True)


def text_parser(schema: Any) -> Runnable[Any, Any]:
    return _ModelText(pydantic_object=schema) if _is_model(schema) else _JsonText()


class _RejectsIncomplete:
    """Raises for an object that was cut short. The stock parsers return a part of it, or None."""

    def parse_result(self, result: list[Generation], *, partial: bool = False) -> Any:
        reply = result[0]
        metadata = reply.message.response_metadata if isinstance(reply, ChatGeneration) else {}
        if error := metadata.get("schema_error"):
            raise OutputParserException(error, llm_output=reply.text)
        if metadata.get("finish_reason") == "length":
            raise OutputParserException(
                "the reply reached max_tokens before the object was complete",
                llm_output=reply.text,
            )
        return super().parse_result(result, partial=partial)  # type: ignore[misc]


class _ModelCall(_RejectsIncomplete, PydanticToolsParser):
    pass


class _JsonCall(_RejectsIncomplete, JsonOutputKeyToolsParser):
    pass


class _ModelText(_RejectsIncomplete, PydanticOutputParser[Any]):
    pass


class _JsonText(_RejectsIncomplete, JsonOutputParser):
    pass


def with_raw(model: Runnable[Any, Any], parser: Runnable[Any, Any]) -> Runnable[Any, Any]:
    """Return the chain for `include_raw=True`. It gives `raw`, `parsed` and `parsing_error`."""
    parsed = RunnablePassthrough.assign(
        parsed=itemgetter("raw") | parser, parsing_error=lambda _: None
    )
    failed = RunnablePassthrough.assign(parsed=lambda _: None)
    return RunnableMap(raw=model) | parsed.with_fallbacks([failed], exception_key="parsing_error")
