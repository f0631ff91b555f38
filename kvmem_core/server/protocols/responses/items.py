"""The items of a Responses conversation, as the engine's messages."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic import AliasChoices, Field

from kvmem_core.chat.prompt.messages import call_entry
from kvmem_core.server.http.failures import unsupported
from kvmem_core.server.protocols.fields import (
    Attachment,
    Blocks,
    Fields,
    Json,
    Kinds,
    by_type,
    text_block,
)
from kvmem_core.server.protocols.responses.tools import BUILT_IN, read_tools
from kvmem_core.server.protocols.tools import Toolbox, full_name

# Marks our `encrypted_content`, which is the text itself: there is nothing to hide.
PLAIN = "kvmem:"


class _Text(Fields):
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Blocks = Field(default_factory=list)


class _Reasoning(Fields):
    content: Blocks = Field(default_factory=list)
    summary: Blocks = Field(default_factory=list)
    encrypted_content: str = ""


class _Compaction(Fields):
    encrypted_content: str


class _Call(Fields):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""

    def function(self) -> tuple[str, Any]:
        """The name and the arguments, as the model wrote them."""
        return full_name(self.namespace, self.name), self.arguments


class _CustomCall(_Call):
    input: str = ""

    def function(self) -> tuple[str, Any]:
        return full_name(self.namespace, self.name), {"input": self.input}


class _BuiltInCall(Fields):
    type: str
    call_id: str = ""
    given: Json = Field(validation_alias=AliasChoices("action", "operation", "arguments"))

    def function(self) -> tuple[str, Any]:
        name = self.type.removesuffix("_call")
        if name not in BUILT_IN:
            return name, self.given
        # SDKs add defaults and sort the keys, which would cost the call's cache.
        tool, _ = BUILT_IN[name]
        keys = [key for key in tool.parameters["properties"] if self.given.get(key) is not None]
        return name, {key: self.given[key] for key in keys}


class _Result(Fields):
    call_id: str
    output: Blocks = Field(default_factory=list)


class _LocalShellResult(_Result):
    call_id: str = Field(validation_alias=AliasChoices("call_id", "id"))


class _PatchResult(Fields):
    call_id: str
    status: str = "completed"
    output: str = ""

    @property
    def text(self) -> str:
        return f"Error: {self.output}" if self.status == "failed" else self.output or "Done."


class _Outcome(Fields):
    type: str = "exit"
    exit_code: int = 0


class _CommandOutput(Fields):
    stdout: str = ""
    stderr: str = ""
    outcome: _Outcome = _Outcome()

    @property
    def text(self) -> str:
        timed_out = self.outcome.type == "timeout"
        ending = "(timed out)" if timed_out else f"(exit code {self.outcome.exit_code})"
        return "\n".join(filter(None, [self.stdout, self.stderr, ending]))


class _ShellResult(Fields):
    call_id: str
    output: list[_CommandOutput]

    @property
    def text(self) -> str:
        return "\n\n".join(command.text for command in self.output)


class _AddedTools(Fields):
    tools: list[Json]


class _FoundTools(_AddedTools):
    call_id: str = ""


_TEXTS: Kinds = dict.fromkeys(
    ("input_text", "output_text", "refusal", "text", "reasoning_text", "summary_text"), _Text
)
_INPUTS: Kinds = _TEXTS | dict.fromkeys(("input_image", "input_file", "input_audio"), Attachment)
_ITEMS: Kinds = {
    "message": _Message,
    "reasoning": _Reasoning,
    "compaction": _Compaction,
    "function_call": _Call,
    "function_call_output": _Result,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _Result,
    "shell_call": _BuiltInCall,
    "shell_call_output": _ShellResult,
    "local_shell_call": _BuiltInCall,
    "local_shell_call_output": _LocalShellResult,
    "apply_patch_call": _BuiltInCall,
    "apply_patch_call_output": _PatchResult,
    "tool_search_call": _BuiltInCall,
    "tool_search_output": _FoundTools,
    "additional_tools": _AddedTools,
}


class Conversation:
    """Builds messages from items, and loads the tools that they bring."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.messages: list[Json] = []
        self._toolbox = toolbox

    def extend(self, items: Iterable[Json], name: str) -> None:
        """Add items. Errors call their list `name`."""
        for at, given in enumerate(items):
            where = f"{name}[{at}]"
            typed = given | {"type": given.get("type") or "message"}
            self._add(by_type(typed, _ITEMS, where), where)

    def _add(self, item: Any, where: str) -> None:
        match item:
            case _Message(role="assistant", content=content):
                self._add_answer(_joined(content, f"{where}.content"))
            case _Message(role=role, content=content):
                self._say(role, _content(content, f"{where}.content"))
            case _Reasoning():
                self._add_reasoning(item, where)
            case _Compaction(encrypted_content=summary):
                self._add_summary(summary, where)
            case _Call() | _BuiltInCall():
                call = call_entry(item.call_id, *item.function())
                self._reply().setdefault("tool_calls", []).append(call)
            case _Result(call_id=id, output=output):
                self._say("tool", _content(output, f"{where}.output"), tool_call_id=id)
            case _ShellResult(call_id=id, text=text) | _PatchResult(call_id=id, text=text):
                self._say("tool", text, tool_call_id=id)
            case _FoundTools(call_id=id, tools=tools):
                text = self._load(tools, where) or "No tool was found."
                self._say("tool", text, tool_call_id=id)
            case _AddedTools(tools=tools):
                self._add_tools(tools, where)

    def _say(self, role: str, content: Any, **fields: str) -> None:
        self.messages.append({"role": role, "content": content, **fields})

    def _reply(self) -> Json:
        """The reasoning, text and calls of one reply become one message again."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self._say("assistant", "")
        return self.messages[-1]

    def _add_answer(self, text: str) -> None:
        reply = self._reply()
        if reply["content"] and "tool_calls" not in reply:
            self._say("assistant", text)  # text after text is another reply
        else:
            reply["content"] += text

    def _add_reasoning(self, item: _Reasoning, where: str) -> None:
        if item.encrypted_content.startswith(PLAIN):
            text = item.encrypted_content.removeprefix(PLAIN)
        else:
            text = _joined(item.content or item.summary, f"{where}.content")
        if text:
            reply = self._reply()
            reply["reasoning_content"] = reply.get("reasoning_content", "") + text

    def _add_summary(self, summary: str, where: str) -> None:
        if not summary.startswith(PLAIN):
            raise unsupported(where, "is a compaction that another service has encrypted")
        self._say("user", f"A summary of the conversation so far:\n{summary.removeprefix(PLAIN)}")

    def _add_tools(self, tools: list[Json], where: str) -> None:
        """Before the conversation has begun, these are the request's own tools."""
        if all(message["role"] in ("system", "developer") for message in self.messages):
            offer_tools(tools, self._toolbox, f"{where}.tools")
        elif text := self._load(tools, where):
            self._say("system", text)

    def _load(self, tools: list[Json], where: str) -> str:
        found = read_tools(tools, self._toolbox, f"{where}.tools")
        return "\n".join(self._toolbox.load(tool) for tool in found)


def offer_tools(tools: list[Json], toolbox: Toolbox, where: str) -> None:
    for tool in read_tools(tools, toolbox, where):
        toolbox.offer(tool)
    toolbox.can_search = any(tool.kind == "tool_search" for tool in toolbox.tools.values())


def messages_of(items: Iterable[Json]) -> list[Json]:
    conversation = Conversation(Toolbox())
    conversation.extend(items, "the stored items")
    return conversation.messages


def from_messages(messages: Iterable[Json]) -> Iterator[Json]:
    """Turn the engine's messages into items. A folder of format 1 has its histories as messages."""
    for message in messages:
        role = message["role"]
        content = message["content"]
        if thought := message.get("reasoning_content"):
            yield {"type": "reasoning", "summary": [], "encrypted_content": PLAIN + thought}
        if role == "tool":
            id = message["tool_call_id"]
            yield {"type": "function_call_output", "call_id": id, "output": content}
        elif content or "tool_calls" not in message:
            yield {"type": "message", "role": role, "content": content}
        for call in message.get("tool_calls", ()):
            yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _content(blocks: list[Json], where: str) -> list[Json]:
    read = (by_type(block, _INPUTS, f"{where}[{at}]") for at, block in enumerate(blocks))
    return [text_block(b.text) if isinstance(b, _Text) else b.model_dump() for b in read]


def _joined(blocks: list[Json], where: str) -> str:
    read = (by_type(block, _TEXTS, f"{where}[{at}]") for at, block in enumerate(blocks))
    return "\n".join(block.text for block in read)
