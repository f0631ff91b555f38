"""Validates a caller's messages, and copies them into one plain OpenAI shape."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, StrictStr, model_validator

from kvmem_core import limits
from kvmem_core.chat.values import Copier, Json, describe, dumps
from kvmem_core.errors import InvalidRequestError
from kvmem_core.validation import must_be, validate

_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_BLOCKS = ("reasoning", "thinking", "redacted_thinking")


class _Block(BaseModel):
    type: StrictStr
    text: StrictStr | None = None
    refusal: StrictStr | None = None
    reasoning: Any = None
    thinking: Any = None

    @model_validator(mode="after")
    def _holds_text(self) -> "_Block":
        field = _TEXT_FIELDS.get(self.type)
        if field is None and self.type not in _REASONING_BLOCKS:
            raise ValueError(f"is a block of type {describe(self.type)}; only text is supported")
        if field and getattr(self, field) is None:
            raise ValueError(f"has no {field}")
        return self


def _as_blocks(content: Any) -> list[Any]:
    if not isinstance(content, str | list | tuple | None):
        raise ValueError(f"must be a string or a list of blocks, not {describe(content)}")
    blocks = [content] if isinstance(content, str) else content or ()
    return [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]


class _Function(BaseModel):
    name: StrictStr
    arguments: Annotated[StrictStr | Mapping[Any, Any] | None, must_be("an object or text")] = None


class _Call(BaseModel):
    id: StrictStr | None = None
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_Block], BeforeValidator(_as_blocks)] = []
    name: StrictStr | None = None
    tool_call_id: Any = None
    tool_calls: list[_Call] | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    thinking: Any = None

    @model_validator(mode="after")
    def _suits_its_role(self) -> "_Message":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("has no content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError(f"has tool_calls, but its role is {self.role!r}")
        if self.role == "tool" and not isinstance(self.tool_call_id, str | None):
            raise ValueError("has a tool_call_id that is not a string")
        return self


def clean_messages(messages: Any, copier: Copier | None = None) -> list[Json]:
    """Return validated copies. Cleaning them again changes nothing, so they can be stored."""
    if isinstance(messages, list | tuple) and len(messages) > limits.MAX_MESSAGES:
        raise InvalidRequestError(f"there are more than {limits.MAX_MESSAGES} messages")
    given, copier = validate(list[_Message], messages, "messages"), copier or Copier()
    if not given:
        raise InvalidRequestError("messages is empty")
    return [_cleaned(message, f"messages[{at}]", copier) for at, message in enumerate(given)]


def call_entry(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _cleaned(message: _Message, where: str, copier: Copier) -> Json:
    texts = [getattr(b, _TEXT_FIELDS[b.type]) for b in message.content if b.type in _TEXT_FIELDS]
    clean: Json = {
        "role": "system" if message.role == "developer" else message.role,
        "content": "\n".join(copier.data(texts, where)),
    }
    if message.name:
        clean["name"] = copier.data(message.name, where)
    if message.role == "tool" and message.tool_call_id:
        clean["tool_call_id"] = copier.data(message.tool_call_id, where)
    if message.role == "assistant" and (thoughts := _thoughts(message)):
        clean["reasoning_content"] = "\n".join(copier.data(thoughts, where))
    if message.tool_calls:
        clean["tool_calls"] = [
            call_entry(
                copier.data(call.id or "", where),
                copier.data(call.function.name, where),
                _arguments(call.function, f"{where}.tool_calls[{at}].function.arguments", copier),
            )
            for at, call in enumerate(message.tool_calls)
        ]
    return clean


def _thoughts(message: _Message) -> list[str]:
    """Clients send reasoning in a field of any of three names, or else in blocks."""
    for text in (message.reasoning_content, message.reasoning, message.thinking):
        if text and isinstance(text, str):
            return [text]
    blocks = (block for block in message.content if block.type in _REASONING_BLOCKS)
    texts = (block.reasoning or block.thinking or block.text for block in blocks)
    return [text for text in texts if text and isinstance(text, str)]


def _arguments(function: _Function, where: str, copier: Copier) -> str:
    """Return a JSON object in one spelling, however a framework serialised it."""
    value: Any = function.arguments or {}
    if isinstance(value, str):
        text = copier.data(value, where)
        try:
            value = json.loads(text.strip() or "{}", parse_constant=str)
        except RecursionError:
            raise InvalidRequestError(f"{where} is nested too deep") from None
        except ValueError:
            value = None
        if not isinstance(value, dict):
            # Frameworks send an invalid call back with its error, for the model to try again.
            value = {"raw": text}
    return dumps(copier.data(value, where))
