"""The engine's reply, as a message or its stream of events.

A `tool_use` block holds parsed arguments, so a broken call has no block. The stop reason and the
`kvmem` field report it.
"""

import contextlib
import json
import uuid
from collections.abc import AsyncGenerator, Iterator

from kvmem_core.engine.engine import Engine
from kvmem_core.errors import KVMemError
from kvmem_core.server.caller import Stream
from kvmem_core.server.protocols.body import Arguments
from kvmem_core.server.protocols.fields import Json
from kvmem_core.server.protocols.messages.blocks import signature
from kvmem_core.server.protocols.messages.request import MessageRequest
from kvmem_core.server.protocols.parts import Part, Parts, Step
from kvmem_core.server.protocols.reports import extras
from kvmem_core.types import Reply

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Writer:
    """Writes one message. Reasoning that the model did unasked is left out."""

    def __init__(self, engine: Engine, asked: MessageRequest, arguments: Arguments) -> None:
        self._model = engine.model
        self._capacity = engine.capacity
        self._asked = asked
        self._arguments = arguments
        self._thinking = arguments.options.get("reasoning", True)
        self._hides_thinking = asked.reasoning.display == "omitted"

    def message(self, reply: Reply) -> Json:
        """Write the whole message."""
        parts = Parts.of(reply, self._arguments.toolbox.tools)
        content = [self._block(part) for part in parts.all if self._has_block(part)]
        fields = {"content": content, **self._accounts(reply)}
        return self._head() | self._ending(reply, parts) | fields

    async def events(self, stream: Stream) -> AsyncGenerator[Json, None]:
        """Write a stream's events. What was cached is known only in the last `usage`."""
        usage = {"input_tokens": stream.prompt_tokens, "output_tokens": 0}
        yield {"type": "message_start", "message": self._head() | {"content": [], "usage": usage}}
        parts = Parts(self._arguments.toolbox.tools)
        shown: list[Part] = []
        async with contextlib.aclosing(stream.chunks) as chunks:
            async for chunk in chunks:
                for step in parts.feed(chunk):
                    if step.event == "start" and self._has_block(step.part):
                        shown.append(step.part)
                    if step.part in shown[-1:]:
                        for event in self._events(step):
                            yield event | {"index": len(shown) - 1}
                if reply := chunk.reply:
                    ending = self._ending(reply, parts)
                    yield {"type": "message_delta", "delta": ending, **self._accounts(reply)}
        yield {"type": "message_stop"}

    def _has_block(self, part: Part) -> bool:
        if part.kind == "call":
            return not part.broken
        return bool(part.text) and (self._thinking or part.kind == "text")

    def _head(self) -> Json:
        head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        return head | {"model": self._model, "stop_reason": None, "stop_sequence": None}

    def _accounts(self, reply: Reply) -> Json:
        return {"usage": _usage(reply), "kvmem": extras(reply, self._arguments)}

    def _ending(self, reply: Reply, parts: Parts) -> Json:
        reason = self._stop_reason(reply, parts)
        sequence = reply.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _stop_reason(self, reply: Reply, parts: Parts) -> str:
        usage = reply.usage
        at_limit = usage.completion_tokens == self._asked.token_limit
        full = usage.prompt_tokens + usage.completion_tokens >= self._capacity
        if reply.finish_reason == "length" and full and not at_limit:
            return "model_context_window_exceeded"
        invalid = reply.schema_error or any(part.state == "invalid" for part in parts.all)
        if invalid and not at_limit:
            return "schema_enforcement_failed"
        if parts.broken or reply.finish_reason == "length" or self._asked.max_tokens == 0:
            return "max_tokens"
        if reply.tool_calls:
            return "tool_use"
        return "stop_sequence" if reply.stop_string else "end_turn"

    def _events(self, step: Step) -> Iterator[Json]:
        event, part, piece = step
        if part.state == "invalid":  # some clients run a tool as soon as its block stops
            raise KVMemError(f"the model's call to {part.tool.name} is invalid: {part.error}")
        if event == "start":
            yield {"type": "content_block_start", "content_block": self._block(part, empty=True)}
        elif event == "end":
            if part.kind == "reasoning":
                signed = {"type": "signature_delta", "signature": self._block(part)["signature"]}
                yield {"type": "content_block_delta", "delta": signed}
            yield {"type": "content_block_stop"}
        elif not (part.kind == "reasoning" and self._hides_thinking):
            kind, field = _DELTAS[part.kind]
            yield {"type": "content_block_delta", "delta": {"type": kind, field: piece}}

    def _block(self, part: Part, *, empty: bool = False) -> Json:
        text = "" if empty else part.text
        if part.kind == "text":
            return {"type": "text", "text": text}
        if part.kind == "call":
            arguments = json.loads(text or "{}")
            return {"type": "tool_use", "id": part.id, "name": part.tool.name, "input": arguments}
        if empty:
            return {"type": "thinking", "thinking": "", "signature": ""}
        if self._hides_thinking:
            return {"type": "thinking", "thinking": "", "signature": signature(text)}
        return {"type": "thinking", "thinking": text, "signature": signature()}


def _usage(reply: Reply) -> Json:
    """Anthropic's three input counts add up to the prompt."""
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
