"""A reply as a list of parts (reasoning, text, calls), which stream one after another.

Every protocol sends a function's arguments as they come. The engine keeps the closing brace back
until it has validated the call, so an invalid one never parses.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvmem_core.server.protocols.tools import Tool
from kvmem_core.types import Chunk, Reply

_NO_TOOL = Tool("", None, None)
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')


@dataclass(eq=False)
class Part:
    """One stretch of reasoning or text, or one call, whose `text` is its arguments."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    id: str = ""
    tool: Tool = _NO_TOOL
    text: str = ""
    state: Literal["open", "done", "cut", "invalid"] = "open"
    error: str = "it was not finished"
    sent: int | None = None  # how much of `text` has gone out; None before its start has

    @property
    def broken(self) -> bool:
        """Whether this is a call that must not be run."""
        return self.kind == "call" and self.state in ("cut", "invalid")

    @property
    def tool_kind(self) -> str:
        """A broken call goes as a function's, the one kind whose arguments can fail to parse."""
        return "function" if self.broken else self.tool.kind


class Step(NamedTuple):
    """Each part gives one `start`, any number of `delta`, and one `end`."""

    event: Literal["start", "delta", "end"]
    part: Part
    piece: str = ""


class Parts:
    """Turns the engine's chunks into steps. `all` has the parts so far."""

    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self.all: list[Part] = []
        self._tools = tools
        self._calls: dict[str, Part] = {}
        self._current = 0

    @classmethod
    def of(cls, reply: Reply, tools: Mapping[str, Tool]) -> "Parts":
        """The parts of a reply that was not streamed."""
        parts = cls(tools)
        parts._take(Chunk(reply.text, reply.reasoning, reply.tool_calls, reply))
        return parts

    @property
    def broken(self) -> list[Part]:
        return [part for part in self.all if part.broken]

    def feed(self, chunk: Chunk) -> Iterator[Step]:
        """Take a chunk, and yield what can be sent. Parts behind an unfinished call wait for it."""
        self._take(chunk)
        while self._current < len(self.all):
            part = self.all[self._current]
            if part.state == "open" and part.tool_kind != "function":
                return  # half of a script or a patch could be run, so it goes whole
            if part.sent is None:
                yield Step("start", part)
            piece = part.text[part.sent :]
            part.sent = len(part.text)
            if piece:
                yield Step("delta", part, piece)
            if part.state == "open":
                return
            self._current += 1
            yield Step("end", part)

    def _take(self, chunk: Chunk) -> None:
        if chunk.reasoning:
            self._prose("reasoning").text += chunk.reasoning
        if chunk.text:
            self._prose("text").text += chunk.text
        for delta in chunk.tool_call_deltas:
            self._call(delta.id, delta.name).text += delta.arguments
        for call in chunk.tool_calls:
            part = self._call(call.id, call.name)
            part.text = part.text or json.dumps(call.arguments, ensure_ascii=False)
            part.state = "done"
        if chunk.reply:
            self._finish(chunk.reply)

    def _finish(self, reply: Reply) -> None:
        for invalid in reply.invalid_tool_calls:
            part = self._call(invalid.id, invalid.name or "")
            part.text = part.text or invalid.arguments
            part.error = invalid.error
        last = self.all[-1] if self.all else self._add("text")  # even silence is a turn
        if last.kind != "call":
            last.state = "cut" if reply.finish_reason == "length" else "done"
        for part in self._calls.values():
            if part.state == "open":
                _break(part, cut=part is last and reply.finish_reason == "length")

    def _prose(self, kind: Literal["reasoning", "text"]) -> Part:
        return self.all[-1] if self.all and self.all[-1].kind == kind else self._add(kind)

    def _call(self, id: str, name: str) -> Part:
        if id not in self._calls:
            part = self._calls[id] = self._add("call")
            part.id = id
            part.tool = self._tools.get(name) or Tool(name, None, None)
        return self._calls[id]

    def _add(self, kind: Literal["reasoning", "text", "call"]) -> Part:
        if self.all and self.all[-1].kind != "call":
            self.all[-1].state = "done"
        self.all.append(Part(kind, len(self.all)))
        return self.all[-1]


def _break(call: Part, *, cut: bool) -> None:
    """End a call that the engine did not accept, so that its arguments do not parse."""
    try:
        json.loads(call.text.strip() or "{}")  # to a client, no arguments are an empty object
    except (ValueError, RecursionError):
        if cut:
            call.state = "cut"
            return
    else:
        call.text = call.text.rstrip().removesuffix("}")
    # Some clients supply what is missing themselves. None gets past one bracket too many.
    outside = _STRING.sub("", call.text)
    quote = '"' if '"' in outside else ""
    brackets = "]" * (1 + outside.count("["))
    call.text += f"{quote}{brackets} invalid call: {call.error}"
    call.state = "invalid"
