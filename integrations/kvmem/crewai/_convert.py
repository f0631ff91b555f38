"""CrewAI's messages, tools and results, to and from kvmem's."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from kvmem import InvalidRequestError, Reply, _shapes, image_block
from kvmem.crewai import _thoughts

_MESSAGE_KEYS = ("role", "content", "reasoning_content", "name", "tool_calls", "tool_call_id")


def copy_messages(messages: str | Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Copy a list that CrewAI goes on changing, without the keys meant for other providers."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise InvalidRequestError(f"messages[{index}] must be a dict with a role and content")
    return [_copy(message) for message in messages]


def _copy(message: Mapping[str, Any]) -> dict[str, Any]:
    copy = {key: message[key] for key in _MESSAGE_KEYS if key in message}
    if message.get("files"):
        content = copy.get("content") or ""
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        copy["content"] = [*blocks, *map(_file_block, message["files"].values())]
    return copy


def _file_block(file: Any) -> dict[str, Any]:
    """The engine refuses a file that is no image, or notes that it was left out."""
    is_image = getattr(file, "content_type", "").startswith("image/")
    return image_block(file.read()) if is_image else {"type": "file"}


def to_prompt(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Put back the text that CrewAI dropped beside tool calls, and add `with_cues`' cues.

    A ReAct step needs one: CrewAI appends its observation to the assistant's own message.
    """
    return _shapes.with_cues([_thoughts.restored(message) for message in messages])


def to_tools(tools: Sequence[Any]) -> list[Any]:
    """Wrap any bare function schema as a tool. CrewAI's own providers take both forms."""
    return [
        {"type": "function", "function": tool}
        if isinstance(tool, dict) and "name" in tool
        else tool
        for tool in tools
    ]


def to_object(reply: Reply, model: type[BaseModel]) -> BaseModel:
    if reply.schema_error:
        raise ValueError(f"the reply is not a valid {model.__name__}: {reply.schema_error}")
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
    return [_shapes.tool_call(*call) for call in _shapes.calls_of(reply)]


def to_usage(reply: Reply) -> dict[str, int]:
    usage = reply.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "cached_prompt_tokens": usage.cached_tokens,
        "completion_tokens": usage.completion_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
