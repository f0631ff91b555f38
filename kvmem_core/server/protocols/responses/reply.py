"""The engine's reply, as a response or its stream of events."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from kvmem_core.server.protocols.body import Arguments
from kvmem_core.server.protocols.fields import Json
from kvmem_core.server.protocols.parts import Part, Parts, Step
from kvmem_core.server.protocols.reports import extras, token_logprobs
from kvmem_core.server.protocols.responses import stored
from kvmem_core.server.protocols.responses.items import PLAIN
from kvmem_core.server.protocols.responses.request import ResponseRequest
from kvmem_core.server.protocols.responses.tools import call_fields
from kvmem_core.types import Chunk, Reply

# A response repeats these fields of its request, or their defaults.
_ECHOED: Json = {
    **dict.fromkeys(("instructions", "previous_response_id", "prompt_cache_key", "reasoning")),
    **dict.fromkeys(("temperature", "top_p", "top_logprobs", "max_output_tokens", "user")),
    **{"tool_choice": "auto", "parallel_tool_calls": True, "store": True, "metadata": {}},
    "text": {"format": {"type": "text"}},
}


class _Names(NamedTuple):
    """What the protocol calls one kind of text: its list in an item, its type and its events."""

    field: str
    type: str
    part_event: str
    text_event: str


_TEXT = _Names("content", "output_text", "content_part", "output_text")
_REASONING = _Names("content", "reasoning_text", "content_part", "reasoning_text")
_SUMMARY = _Names("summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text")


class Writer:
    """Writes one response. `body` is the request as it came."""

    def __init__(
        self, model: str, asked: ResponseRequest, arguments: Arguments, body: Json
    ) -> None:
        self._asked = asked
        self._arguments = arguments
        self._parts = Parts(arguments.toolbox.tools)
        self._logprobs: list[Json] = []
        self._id = stored.new_id()
        echo = {name: body[name] for name in _ECHOED if body.get(name) is not None}
        own = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "tools": [_echoed_tool(tool) for tool in asked.tools],
            "truncation": "disabled",
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }
        self._head = _ECHOED | echo | own

    def begun(self) -> Json:
        """The response before any output."""
        return self._head | {"status": "in_progress", "output": []}

    def failed(self, message: str) -> Json:
        error = {"code": "server_error", "message": message}
        return self._head | {"status": "failed", "output": [], "error": error}

    def finished(self, reply: Reply) -> Json:
        """The whole response. A reply that was streamed must have gone through `events`."""
        if not self._parts.all:
            self._parts = Parts.of(reply, self._arguments.toolbox.tools)
            self._logprobs = token_logprobs(reply)
        cut = reply.finish_reason == "length" or self._parts.broken
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "completed_at": None if cut else int(time.time()),
            "output": [self._item(part) for part in self._parts.all],
            "usage": usage_of(reply),
            "kvmem": extras(reply, self._arguments),
        }

    def events(self, chunk: Chunk) -> Iterator[Json]:
        """Yield the events of a chunk's output items."""
        if chunk.reply:
            self._logprobs = token_logprobs(chunk.reply)
        for step in self._parts.feed(chunk):
            for name, fields in self._events(step):
                yield {"type": f"response.{name}", "output_index": step.part.index, **fields}

    def _events(self, step: Step) -> Iterator[tuple[str, Json]]:
        event, part, _ = step
        place: Json = {"item_id": self._item_id(part)}
        if event == "start":
            yield "output_item.added", {"item": self._item(part, empty=True)}
        if part.kind != "call":
            yield from self._text_events(step, place)
        else:
            yield from self._call_events(step, place)
        if event == "end":
            yield "output_item.done", {"item": self._item(part)}

    def _call_events(self, step: Step, place: Json) -> Iterator[tuple[str, Json]]:
        event, part, piece = step
        if part.tool_kind == "function" and event == "delta":
            yield "function_call_arguments.delta", place | {"delta": piece}
        elif part.tool_kind == "function" and event == "end" and not part.broken:
            whole = {"name": part.tool.name, "arguments": part.text}
            yield "function_call_arguments.done", place | whole
        elif part.tool_kind == "custom" and event == "end":
            text = self._item(part)["input"]
            yield "custom_tool_call_input.delta", place | {"delta": text}
            yield "custom_tool_call_input.done", place | {"input": text}

    def _text_events(self, step: Step, place: Json) -> Iterator[tuple[str, Json]]:
        event, part, piece = step
        names = self._names(part)
        place = place | {f"{names.field}_index": 0}
        logprobs: Json = {"logprobs": []} if names is _TEXT else {}
        if event == "start":
            yield f"{names.part_event}.added", place | {"part": self._block(part, empty=True)}
        elif event == "delta":
            yield f"{names.text_event}.delta", place | logprobs | {"delta": piece}
        else:
            yield f"{names.text_event}.done", place | logprobs | {"text": part.text}
            yield f"{names.part_event}.done", place | {"part": self._block(part)}

    def _item(self, part: Part, *, empty: bool = False) -> Json:
        status = "completed" if part.state == "done" else "incomplete"
        item: Json = {"id": self._item_id(part), "status": "in_progress" if empty else status}
        if part.kind == "call":
            return item | {"call_id": part.id} | _call_fields(part, empty=empty)
        blocks = {self._names(part).field: [] if empty else [self._block(part)]}
        if part.kind == "text":
            return item | {"type": "message", "role": "assistant"} | blocks
        if "reasoning.encrypted_content" in self._asked.include and not empty:
            item["encrypted_content"] = PLAIN + part.text
        return item | {"type": "reasoning", "summary": []} | blocks

    def _block(self, part: Part, *, empty: bool = False) -> Json:
        block: Json = {"type": self._names(part).type, "text": "" if empty else part.text}
        if part.kind != "text":
            return block
        first = next(other for other in self._parts.all if other.kind == "text")
        logprobs = self._logprobs if part is first and not empty else []
        return block | {"annotations": [], "logprobs": logprobs}

    def _names(self, part: Part) -> _Names:
        if part.kind == "text":
            return _TEXT
        # A client that asks for a summary shows nothing else.
        return _REASONING if self._asked.reasoning.summary in (None, "none") else _SUMMARY

    def _item_id(self, part: Part) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[part.kind]
        return stored.item_id(prefix, self._id, part.index)


def usage_of(reply: Reply) -> Json:
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.prompt_tokens - usage.cached_tokens,
        },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _call_fields(part: Part, *, empty: bool) -> Json:
    """Only a function's arguments and a custom tool's input follow in events of their own."""
    fields = call_fields(part.tool, part.tool_kind, part.text)
    if empty and part.tool_kind == "function":
        fields["arguments"] = ""
    if empty and part.tool_kind == "custom":
        fields["input"] = ""
    return fields


def _echoed_tool(tool: Json) -> Json:
    """A request may leave out a function's type. A hosted tool's credentials are not stored."""
    shown = {
        name: value for name, value in tool.items() if name not in ("authorization", "headers")
    }
    return shown | {"type": tool.get("type") or "function"}
