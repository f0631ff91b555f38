"""LangChain's messages, in the shapes that the engine takes."""

import json
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)

from kvmem._shapes import to_content, tool_call
from kvmem.langchain._errors import InvalidRequestError
from kvmem.langchain._replies import UNPARSED

_TEXT = ("text", "text-plain", "input_text", "output_text")
_REASONING = ("reasoning", "thinking", "redacted_thinking")
# Blocks that repeat what `AIMessage.tool_calls` holds.
_CALLS = ("tool_call", "tool_call_chunk", "invalid_tool_call", "tool_use", "function_call")


def to_engine(messages: Sequence[BaseMessage]) -> list[dict[str, Any]]:
    return [_convert(message, index) for index, message in enumerate(messages)]


def _convert(message: BaseMessage, index: int) -> dict[str, Any]:
    result: dict[str, Any] = {"role": _role(message, index), "content": _content(message)}
    if message.name:
        result["name"] = message.name
    if isinstance(message, ToolMessage):
        result["tool_call_id"] = message.tool_call_id
    if isinstance(message, AIMessage):
        if calls := _calls(message):
            result["tool_calls"] = calls
        if reasoning := _reasoning(message):
            result["reasoning_content"] = reasoning
    return result


def _reasoning(message: AIMessage) -> str:
    """Read from the standard blocks, which cover `reasoning_content` and other providers' forms."""
    blocks = [block for block in message.content_blocks if block["type"] == "reasoning"]
    return "".join(block.get("reasoning", "") for block in blocks)


def _role(message: BaseMessage, index: int) -> str:
    match message:
        case SystemMessage():
            return "system"
        case HumanMessage():
            return "user"
        case AIMessage():
            return "assistant"
        case ToolMessage() | FunctionMessage():
            return "tool"
        case ChatMessage():
            return message.role
    raise InvalidRequestError(f"message {index} is a {type(message).__name__}, which has no role")


def _content(message: BaseMessage) -> str | list[dict[str, Any]]:
    if isinstance(message.content, str):
        return message.content
    is_reply = isinstance(message, AIMessage)
    blocks = [_block(block) for block in message.content]
    if not is_reply:
        return to_content(blocks)
    blocks = [block for block in blocks if block.get("type") not in _REASONING + _CALLS]
    if any(block.get("type") != "text" for block in blocks):
        return blocks
    # A streamed reply's blocks are pieces of one text, which must come back as it was written.
    return "".join(block["text"] for block in blocks)


def _block(block: str | dict[str, Any]) -> dict[str, Any]:
    """Convert text and images. The engine decides what becomes of any other block."""
    match block:
        case str(text):
            return {"type": "text", "text": text}
        case {"type": kind, "text": str(text)} if kind in _TEXT:
            return {"type": "text", "text": text}
        case {"type": "image" | "image_url" | "input_image"}:  # the engine knows each spelling
            return {**block.get("extras", {}), **block}
        case {"type": "text-plain"}:  # a file that is not given as text
            return {"type": "file"}
    return {"type": block.get("type")}


def _calls(message: AIMessage) -> list[dict[str, Any]]:
    calls: list[tuple[str | None, str | None, str]] = [
        (call["id"], call["name"], json.dumps(call["args"], ensure_ascii=False, default=str))
        for call in message.tool_calls
    ]
    calls += [
        (call["id"], call["name"], (call["args"] or "").removeprefix(UNPARSED))
        for call in message.invalid_tool_calls
    ]
    return [tool_call(id, name or "unknown", arguments) for id, name, arguments in calls]
