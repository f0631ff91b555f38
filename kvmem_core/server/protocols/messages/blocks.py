"""The content blocks of a Messages conversation, as the engine's messages."""

import base64
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from kvmem_core.chat.prompt.messages import call_entry
from kvmem_core.server.protocols.fields import (
    Attachment,
    Blocks,
    Fields,
    Json,
    Kinds,
    by_type,
    text_block,
)
from kvmem_core.server.protocols.messages.tools import read_tool
from kvmem_core.server.protocols.tools import Toolbox

# Claude Code opens its system prompt with this line, and changes it in every request.
_BILLING = "x-anthropic-billing-header:"
_SIGNATURE = "kvmem"


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks = Field(default_factory=list)
    clear_at: str = "never"


class _Text(Fields):
    text: str


class _Source(Fields):
    type: str
    data: str = ""
    content: Blocks = Field(default_factory=list)


class _Document(Fields):
    source: _Source
    title: str = ""
    context: str = ""


class _SearchResult(Fields):
    source: str = ""
    title: str = ""
    content: Blocks


class _ToolReference(Fields):
    tool_name: str


class _ChangedTool(Fields):
    name: str = ""
    definition: Json | None = None


class _ToolChange(Fields):
    type: str
    tool: _ChangedTool


class _Thinking(Fields):
    thinking: str = ""
    signature: str = ""

    @property
    def text(self) -> str:
        name, _, hidden = self.signature.partition(":")
        if name == _SIGNATURE and hidden:
            with contextlib.suppress(ValueError):
                return base64.b64decode(hidden).decode()
        return self.thinking


class _ToolUse(Fields):
    id: str
    name: str
    input: Any = None


class _ToolResult(Fields):
    tool_use_id: str
    content: Blocks = Field(default_factory=list)
    is_error: bool = False


_TEXT: Kinds = {"text": _Text}
_IN_DOCUMENT: Kinds = _TEXT | {"image": Attachment}
_CONTENT: Kinds = _IN_DOCUMENT | {"document": _Document, "search_result": _SearchResult}
_IN_RESULT: Kinds = _CONTENT | {"tool_reference": _ToolReference}
_FROM: dict[str, Kinds] = {
    "system": _CONTENT | {"tool_addition": _ToolChange, "tool_removal": _ToolChange},
    "user": _CONTENT | {"tool_result": _ToolResult},
    "assistant": _TEXT
    | {"thinking": _Thinking, "redacted_thinking": _Thinking, "tool_use": _ToolUse},
}


def signature(hidden: str = "") -> str:
    """Sign a thinking block: clients drop one that has no signature.

    Reasoning that is `hidden` from the block travels here, so that it returns with the next turn.
    """
    return f"{_SIGNATURE}:{base64.b64encode(hidden.encode()).decode()}" if hidden else _SIGNATURE


def as_messages(system: list[Json], conversation: list[Message], toolbox: Toolbox) -> list[Json]:
    """Translate a conversation, and load the tools that it refers to.

    `cache_control` needs nothing: every prefix is cached.
    """
    texts = [block["text"] for block in _Content(toolbox).of(system, _TEXT, "system")]
    texts = [text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts]
    opening = "\n".join(filter(None, texts))
    messages = [{"role": "system", "content": opening}] if opening else []
    users = [at for at, message in enumerate(conversation) if message.role == "user"]
    for at, message in enumerate(conversation):
        where = f"messages[{at}].content"
        if message.clear_at == "next_user_message" and users and at < users[-1]:
            continue
        if message.role == "assistant":
            messages.append(_reply(message.content, where))
        else:
            messages += _Content(toolbox).messages(message, where)
    return messages


def _reply(content: list[Json], where: str) -> Json:
    blocks = [block for _, block in _validated(content, _FROM["assistant"], where)]
    return {
        "role": "assistant",
        "content": "".join(b.text for b in blocks if isinstance(b, _Text)),
        "reasoning_content": "".join(b.text for b in blocks if isinstance(b, _Thinking)),
        "tool_calls": [
            call_entry(b.id, b.name, b.input) for b in blocks if isinstance(b, _ToolUse)
        ],
    }


class _Content:
    """Turns what the user, the system or a tool says into text blocks and attachments."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox

    def messages(self, message: Message, where: str) -> Iterator[Json]:
        """Each tool result is a message, and so is each run of other blocks around them."""
        blocks = _validated(message.content, _FROM[message.role], where)
        runs = itertools.groupby(blocks, lambda pair: isinstance(pair[1], _ToolResult))
        for are_results, run in runs:
            if are_results:
                yield from (self._result(result, place) for place, result in run)
            else:
                content = [part for place, block in run for part in self._parts(block, place)]
                yield {"role": message.role, "content": content}

    def of(self, blocks: list[Json], kinds: Kinds, where: str) -> list[Json]:
        validated = _validated(blocks, kinds, where)
        return [part for place, block in validated for part in self._parts(block, place)]

    def _result(self, result: _ToolResult, where: str) -> Json:
        content = self.of(result.content, _IN_RESULT, f"{where}.content")
        if result.is_error:  # no chat template has a flag for a failed tool
            first = content.pop(0)["text"] if content and content[0]["type"] == "text" else ""
            content.insert(0, text_block(f"Error: {first}"))
        return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}

    def _parts(self, block: Any, where: str) -> list[Json]:
        match block:
            case _Text(text=text):
                return [text_block(text)]
            case _Document(title=title, context=context, source=source):
                return _texts(title, context) + self._source(source, f"{where}.source")
            case _SearchResult(title=title, source=source, content=content):
                return _texts(title, source) + self.of(content, _TEXT, f"{where}.content")
            case _ToolReference(tool_name=name):
                return _texts(self._toolbox.load_by_name(name))
            case _ToolChange():
                return _texts(self._change(block, f"{where}.tool"))
        return [block.model_dump()]

    def _source(self, source: _Source, where: str) -> list[Json]:
        if source.type == "text":
            return _texts(source.data)
        if source.type == "content":
            return self.of(source.content, _IN_DOCUMENT, f"{where}.content")
        return [{"type": "document", "source": source.model_dump()}]

    def _change(self, change: _ToolChange, where: str) -> str:
        if change.type == "tool_removal":
            return self._toolbox.remove(change.tool.name)
        definition = change.tool.definition
        if definition is None:
            return self._toolbox.load_by_name(change.tool.name)
        if tool := read_tool(definition, f"{where}.definition"):
            return self._toolbox.load(tool)
        self._toolbox.leave_out(definition, f"{where}.definition")
        return ""


def _texts(*texts: str) -> list[Json]:
    return [text_block(text) for text in texts if text]


def _validated(blocks: list[Json], kinds: Kinds, where: str) -> Iterator[tuple[str, Any]]:
    for at, block in enumerate(blocks):
        place = f"{where}[{at}]"
        yield place, by_type(block, kinds, place)
