"""CrewAI's messages, tools and results, to and from kvmem's."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from kvmem import InvalidRequestError, InvalidToolCall, Reply

_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id")


def copy_messages(messages: str | Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """CrewAI goes on changing its own list, and adds keys meant for other providers."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise InvalidRequestError(f"messages[{index}] must be a dict with a role and content")
        if message.get("files"):
            raise InvalidRequestError(f"messages[{index}] has files, and kvmem reads text only")
    return [{key: m[key] for key in _MESSAGE_KEYS if key in m} for m in messages]


def with_cues(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A ReAct step ends on the assistant's message and wants a new reply, not its continuation.

    The cue stays in later prompts, so that their prefix is unchanged.
    """
    cued = []
    for index, message in enumerate(messages):
        cued.append(message)
        if all(m.get("role") == "assistant" for m in messages[index : index + 2]):
            cued.append({"role": "user", "content": "Continue."})
    return cued


def to_tools(tools: Sequence[Any]) -> list[Any]:
    """CrewAI's providers also take a bare function schema."""
    return [
        {"type": "function", "function": tool}
        if isinstance(tool, dict) and "name" in tool
        else tool
        for tool in tools
    ]


def to_tool_choice(choice: Any) -> Any:
    if isinstance(choice, str) and choice not in ("auto", "required", "none"):
        return {"type": "function", "function": {"name": choice}}
    return choice


def to_response_format(output: type[BaseModel] | dict[str, Any] | None) -> dict[str, Any] | None:
    if not isinstance(output, type):
        return output
    schema = {"name": output.__name__, "schema": output.model_json_schema()}
    return {"type": "json_schema", "json_schema": schema}


def to_object(reply: Reply, model: type[BaseModel]) -> BaseModel:
    try:
        return model.model_validate_json(reply.text)
    except ValidationError as error:
        if reply.finish_reason != "length":
            raise
        raise ValueError(
            f"the reply was cut off after {reply.usage.completion_tokens} tokens, before its "
            f"{model.__name__} was complete; raise max_tokens"
        ) from error


def to_calls(reply: Reply) -> list[dict[str, Any]]:
    calls = [(c.id, c.name, json.dumps(c.arguments, ensure_ascii=False)) for c in reply.tool_calls]
    calls += [(c.id, c.name or "unknown", _not_json(c)) for c in reply.invalid_tool_calls]
    return [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id, name, arguments in calls
    ]


def _not_json(call: InvalidToolCall) -> str:
    """CrewAI answers arguments that are not JSON with an error result, and runs nothing."""
    try:
        json.loads(call.arguments or "{}")  # it reads none at all as an empty object
    except ValueError:
        return call.arguments
    return f"{call.arguments} ({call.error})"


def to_usage(reply: Reply) -> dict[str, int]:
    usage = reply.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "cached_prompt_tokens": usage.cached_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
