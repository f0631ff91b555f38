"""The items of a Responses conversation, as the engine's messages."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from kvmem_core.server.protocols.fields import Fields, Json, as_blocks, by_type, function_call

# Marks our `encrypted_content`, which is the reasoning itself: there is nothing to hide.
PLAIN_REASONING = "kvmem:"


class _Text(Fields):
    type: Literal["input_text", "output_text", "refusal", "text", "reasoning_text", "summary_text"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


_Content = Annotated[list[_Text], BeforeValidator(as_blocks)]


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content = Field(default_factory=list)


class _Reasoning(Fields):
    content: _Content = Field(default_factory=list)
    summary: _Content = Field(default_factory=list)
    encrypted_content: str = ""

    @property
    def text(self) -> str:
        if self.encrypted_content.startswith(PLAIN_REASONING):
            return self.encrypted_content.removeprefix(PLAIN_REASONING)
        return _joined(self.content or self.summary)


class _Call(Fields):
    call_id: str
    name: str
    arguments: str = ""


class _Result(Fields):
    call_id: str
    output: _Content = Field(default_factory=list)


_KINDS: dict[str, type[Fields]] = {
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _Call,
    "function_call_output": _Result,
}


def as_messages(items: Iterable[Json]) -> list[Json]:
    """Translate items. The reasoning, text and calls of one reply become one message again."""
    messages: list[Json] = []

    def reply(*, new: bool = False) -> Json:
        if new or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for at, given in enumerate(items):
        match by_type(given | {"type": given.get("type") or "message"}, _KINDS, f"input[{at}]"):
            case _Message(role="assistant", content=content):
                # Text beside a call is part of its reply. Text after text is another reply.
                message = reply(new=bool(reply()["content"]) and "tool_calls" not in reply())
                message["content"] += _joined(content)
            case _Message(role=role, content=content):
                messages.append({"role": role, "content": _joined(content)})
            case _Reasoning(text=text) if text:
                message = reply()
                message["reasoning_content"] = message.get("reasoning_content", "") + text
            case _Call(call_id=id, name=name, arguments=arguments):
                reply().setdefault("tool_calls", []).append(function_call(id, name, arguments))
            case _Result(call_id=id, output=output):
                messages.append({"role": "tool", "tool_call_id": id, "content": _joined(output)})
    return messages


def _joined(blocks: list[_Text]) -> str:
    return "\n".join(block.text for block in blocks)
