"""Validates a caller's messages, and copies them into one plain OpenAI shape.

A clean message's content is one string if it is all text. With an attachment, it is a list of
blocks in their order.
"""

import itertools
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictStr, model_validator

from kvmem_core import limits
from kvmem_core.chat.values import Copier, Json, describe, dumps, too_long
from kvmem_core.errors import InvalidRequestError
from kvmem_core.validation import Model, must_be, validate

_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_BLOCKS = ("reasoning", "thinking", "redacted_thinking")
_PICTURE_BLOCKS = ("image_url", "image", "input_image")
# What to call each type of block that is not text, in the APIs' and the frameworks' spellings.
ATTACHMENTS = {
    **dict.fromkeys(_PICTURE_BLOCKS, "picture"),
    **dict.fromkeys(("file", "input_file", "document"), "file"),
    **dict.fromkeys(("audio", "input_audio", "audio_url"), "sound"),
    **dict.fromkeys(("video", "video_url"), "video"),
}
_NOTE = "[A {} was left out here, because you can read only text.]"


class _Image(Model):
    url: StrictStr
    detail: StrictStr | None = None


def _image_of(block: Mapping[str, Any]) -> Any:
    """Find a block's image, as OpenAI's two APIs, Anthropic's or LangChain spell it."""
    match block:
        case {"image_url": str(url)} | {"url": str(url)} | {"source": {"url": str(url)}}:
            pass
        case (
            {"base64": str(data)}
            | {"source_type": "base64", "data": str(data)}
            | {"source": {"type": "base64", "data": str(data)}}
        ):
            url = f"data:image/unknown;base64,{data}"  # a stated type is often wrong, and not used
        case _:
            return block.get("image_url")
    return {"url": url, "detail": block.get("detail")}


class _Block(Model):
    type: StrictStr
    text: StrictStr | None = None
    refusal: StrictStr | None = None
    reasoning: Any = None
    thinking: Any = None
    image_url: _Image | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_image(cls, block: Any) -> Any:
        if not isinstance(block, Mapping) or block.get("type") not in _PICTURE_BLOCKS:
            return block
        return {**block, "image_url": _image_of(block)}

    @model_validator(mode="after")
    def _holds_its_content(self) -> "_Block":
        field = "image_url" if self.type == "image_url" else _TEXT_FIELDS.get(self.type)
        if field is None and self.type not in (*_REASONING_BLOCKS, *ATTACHMENTS):
            raise ValueError(_not_text(self.type))
        if field and getattr(self, field) is None:
            raise ValueError(f"has no {field}")
        return self


def _as_blocks(content: Any) -> list[Any]:
    if not isinstance(content, str | list | tuple | None):
        raise ValueError(f"must be a string or a list of blocks, not {describe(content)}")
    blocks = [content] if isinstance(content, str) else content or ()
    return [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]


class _Function(Model):
    name: StrictStr
    arguments: Annotated[StrictStr | Mapping[Any, Any] | None, must_be("an object or text")] = None


class _Call(Model):
    id: StrictStr | None = None
    function: _Function


class _Message(Model):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_Block], BeforeValidator(_as_blocks)] = Field(default_factory=list)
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
    given = validate(list[Any], messages, "messages")
    if not given:
        raise InvalidRequestError("messages is empty")
    _check_size(given)
    copier = copier or Copier()
    clean = []
    # One at a time: thousands of live models bring on garbage collections, which stop all threads.
    for at, message in enumerate(given):
        where = f"messages[{at}]"
        clean.append(_cleaned(validate(_Message, message, where), where, copier))
    return clean


def as_text(messages: list[Json]) -> list[Json]:
    """Return clean messages with one string each, and a note for each attachment."""
    return [_with_notes(message) for message in messages]


def note(kind: str, problem: str) -> str:
    """Return what a model that sees is told of an attachment that it cannot be shown."""
    return f"[A {ATTACHMENTS[kind]} was left out here: it {problem}.]"


def call_entry(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def question_index(messages: list[Json]) -> int | None:
    """Return the index of the user's last message, unless the model has already worked on it."""
    spoken = [at for at, message in enumerate(messages) if message["role"] != "system"]
    match [messages[at]["role"] for at in spoken[-2:]]:
        case ["tool", "user"]:
            return None  # where a tool's result holds only text, clients send its pictures so
        case [*_, "user"]:
            return spoken[-1]
        case ["user", "assistant"] if "tool_calls" not in messages[spoken[-1]]:
            return spoken[-2]  # the start of a reply, to be continued
    return None


def _with_notes(message: Json) -> Json:
    if isinstance(message["content"], str):
        return message
    texts = [
        block["text"] if block["type"] == "text" else _NOTE.format(ATTACHMENTS[block["type"]])
        for block in message["content"]
    ]
    return message | {"content": "\n".join(texts)}


def _not_text(kind: str) -> str:
    return f"is a block of type {describe(kind)}; only text and images are supported"


def _check_size(messages: list[Any]) -> None:
    """Count before pydantic does: it would build an object for each of millions of blocks."""
    if len(messages) > limits.MAX_MESSAGES:
        raise InvalidRequestError(f"there are more than {limits.MAX_MESSAGES} messages")
    mappings = [message for message in messages if isinstance(message, Mapping)]
    fields = [message.get(name) for message in mappings for name in ("content", "tool_calls")]
    if sum(len(field) for field in fields if isinstance(field, list | tuple)) > limits.MAX_BLOCKS:
        raise InvalidRequestError(f"there are more than {limits.MAX_BLOCKS} blocks and tool calls")


def _content(blocks: list[_Block], where: str, copier: Copier) -> str | list[Json]:
    """Join each run of text blocks, and keep the attachments between them in their places."""
    shown = [block for block in blocks if block.type not in _REASONING_BLOCKS]
    content: list[Json] = []
    for is_text, run in itertools.groupby(shown, lambda block: block.type in _TEXT_FIELDS):
        if is_text:
            texts = [copier.data(getattr(block, _TEXT_FIELDS[block.type]), where) for block in run]
            content.append({"type": "text", "text": "\n".join(texts)})
        else:
            content += [
                block.model_dump(include={"type", "image_url"}, exclude_none=True) for block in run
            ]
    if any(block["type"] != "text" for block in content):
        return content
    return content[0]["text"] if content else ""


def _cleaned(message: _Message, where: str, copier: Copier) -> Json:
    clean: Json = {
        "role": "system" if message.role == "developer" else message.role,
        "content": _content(message.content, where, copier),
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
        if text.count("[") + text.count("{") + text.count(",") > 2 * limits.MAX_JSON_VALUES:
            raise too_long(f"{where} alone is too large")  # parsing it could take gigabytes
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
