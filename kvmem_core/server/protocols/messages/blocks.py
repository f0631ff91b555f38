"""The content blocks of a Messages conversation, as the engine's messages."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kvmem_core.server.protocols.fields import Fields, Json, as_blocks, by_type, function_call

Blocks = Annotated[list[Json], BeforeValidator(as_blocks)]

# Claude Code opens its system prompt with this line, and changes it in every request.
_BILLING = "x-anthropic-billing-header:"


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class _Text(Fields):
    text: str


class _Source(Fields):
    type: Literal["text"]
    data: str


class _Document(Fields):
    source: _Source
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


class _Thinking(Fields):
    thinking: str = ""


class _ToolUse(Fields):
    id: str
    name: str
    input: Any = None


class _ToolResult(Fields):
    tool_use_id: str
    content: Blocks = Field(default_factory=list)
    is_error: bool = False


_PROSE: dict[str, type[Fields]] = {"text": _Text, "document": _Document}
_FROM_USER = _PROSE | {"tool_result": _ToolResult}
_FROM_ASSISTANT: dict[str, type[Fields]] = {
    "text": _Text,
    "thinking": _Thinking,
    "redacted_thinking": _Thinking,
    "tool_use": _ToolUse,
}


def as_messages(system: list[Json], conversation: list[Message]) -> list[Json]:
    """Translate a conversation. `cache_control` needs nothing: every prefix is cached."""
    texts = [block.text for _, block in _validated(system, _PROSE, "system")]
    texts = [text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts]
    opening = "\n".join(filter(None, texts))
    messages = [{"role": "system", "content": opening}] if opening else []
    for at, message in enumerate(conversation):
        where = f"messages[{at}].content"
        if message.role == "assistant":
            messages.append(_reply(message.content, where))
        else:
            messages += _inputs(message, where)
    return messages


def _reply(content: list[Json], where: str) -> Json:
    blocks = [block for _, block in _validated(content, _FROM_ASSISTANT, where)]
    calls = [function_call(b.id, b.name, b.input) for b in blocks if isinstance(b, _ToolUse)]
    return {
        "role": "assistant",
        "content": "".join(b.text for b in blocks if isinstance(b, _Text)),
        "reasoning_content": "".join(b.thinking for b in blocks if isinstance(b, _Thinking)),
        "tool_calls": calls,
    }


def _inputs(message: Message, where: str) -> Iterator[Json]:
    """Each tool result is a message, and so is each run of text around them."""
    blocks = _validated(message.content, _FROM_USER, where)
    for results, run in itertools.groupby(blocks, lambda pair: isinstance(pair[1], _ToolResult)):
        if not results:
            yield {"role": message.role, "content": "\n".join(block.text for _, block in run)}
            continue
        for place, result in run:
            parts = _validated(result.content, _PROSE, f"{place}.content")
            # No chat template has a flag for a failed tool.
            text = "Error: " * result.is_error + "\n".join(part.text for _, part in parts)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}


def _validated(
    blocks: list[Json], kinds: dict[str, type[Fields]], where: str
) -> Iterator[tuple[str, Any]]:
    for at, block in enumerate(blocks):
        place = f"{where}[{at}]"
        yield place, by_type(block, kinds, place)
