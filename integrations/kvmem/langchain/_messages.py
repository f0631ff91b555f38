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

from kvmem.langchain._errors import InvalidRequestError
from kvmem.langchain._replies import UNPARSED

_TEXT = ("text", "text-plain", "input_text", "output_text")
_REASONING = ("reasoning", "thinking", "redacted_thinking")
# Blocks that repeat what `AIMessage.tool_calls` holds.
_CALLS = ("tool_call", "tool_call_chunk", "invalid_tool_call", "tool_use", "function_call")


def to_engine(messages: Sequence[BaseMessage]) -> list[dict[str, Any]]:
    return [_convert(message, index) for index, message in enumerate(messages)]


def _convert(message: BaseMessage, index: int) -> dict[str, Any]:
    result: dict[str, Any] = {"role": _role(message, index), "content": _text(message, index)}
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


def _text(message: BaseMessage, index: int) -> str:
    if isinstance(message.content, str):
        return message.content
    is_reply = isinstance(message, AIMessage)
    texts = []
    for block in message.content:
        if isinstance(block, str):
            texts.append(block)
            continue
        kind = block.get("type")
        if kind in _TEXT and isinstance(block.get("text"), str):
            texts.append(block["text"])
        elif not (is_reply and kind in _REASONING + _CALLS):
            raise InvalidRequestError(
                f"message {index} has a content block of type {kind!r}, but kvmem reads only text"
            )
    # A streamed reply's blocks are pieces of one text, which must come back as it was written.
    separator = "" if is_reply else "\n"
    return separator.join(texts)


def _calls(message: AIMessage) -> list[dict[str, Any]]:
    calls: list[tuple[str | None, str | None, str]] = [
        (call["id"], call["name"], json.dumps(call["args"], ensure_ascii=False, default=str))
        for call in message.tool_calls
    ]
    calls += [
        (call["id"], call["name"], (call["args"] or "").removeprefix(UNPARSED))
        for call in message.invalid_tool_calls
    ]
    return [
        {"type": "function", "id": id, "function": {"name": name or "unknown", "arguments": text}}
        for id, name, text in calls
    ]
