"""The engine's reply, as a message or its stream of events.

A `tool_use` block holds parsed arguments, so a broken call has no block. The stop reason and the
`kvmem` field report it.
"""

import contextlib
import json
import uuid
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass

from kvmem_core.errors import KVMemError
from kvmem_core.server.caller import Stream
from kvmem_core.server.protocols.fields import Json
from kvmem_core.server.protocols.parts import Part, Parts, Step, extras
from kvmem_core.types import Reply

_SIGNATURE = "kvmem"  # clients drop a thinking block that has none
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


@dataclass(frozen=True)
class Writer:
    """Writes one message. Without `thinking`, reasoning that the model did anyway is left out."""

    model: str
    max_tokens: int | None
    thinking: bool

    def message(self, reply: Reply) -> Json:
        """Write the whole message."""
        parts = Parts.of(reply)
        content = [_block(part) for part in parts.all if self._has_block(part)]
        fields = {"content": content, "usage": _usage(reply), "kvmem": extras(reply)}
        return self._head() | self._ending(reply, parts) | fields

    async def events(self, stream: Stream) -> AsyncGenerator[Json, None]:
        """Write a stream's events. What was cached is known only in the last `usage`."""
        usage = {"input_tokens": stream.prompt_tokens, "output_tokens": 0}
        yield {"type": "message_start", "message": self._head() | {"content": [], "usage": usage}}
        parts, shown = Parts(), list[Part]()
        async with contextlib.aclosing(stream.chunks) as chunks:
            async for chunk in chunks:
                for step in parts.feed(chunk):
                    if step.event == "start" and self._has_block(step.part):
                        shown.append(step.part)
                    if step.part in shown[-1:]:
                        for event in _events(step):
                            yield event | {"index": len(shown) - 1}
                if reply := chunk.reply:
                    ending = {"delta": self._ending(reply, parts), "usage": _usage(reply)}
                    yield {"type": "message_delta", **ending, "kvmem": extras(reply)}
        yield {"type": "message_stop"}

    def _has_block(self, part: Part) -> bool:
        if part.kind == "call":
            return not part.broken
        return bool(part.text) and (self.thinking or part.kind == "text")

    def _head(self) -> Json:
        head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        return head | {"model": self.model, "stop_reason": None, "stop_sequence": None}

    def _ending(self, reply: Reply, parts: Parts) -> Json:
        invalid = reply.schema_error or any(part.state == "invalid" for part in parts.all)
        if invalid and reply.usage.completion_tokens != self.max_tokens:
            reason = "schema_enforcement_failed"
        elif parts.broken or reply.finish_reason == "length" or self.max_tokens == 0:
            reason = "max_tokens"
        elif reply.tool_calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if reply.stop_string else "end_turn"
        sequence = reply.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}


def _events(step: Step) -> Iterator[Json]:
    event, part, piece = step
    if part.state == "invalid":  # some clients run a tool as soon as its block stops
        raise KVMemError(f"the model's call to {part.name} is invalid: {part.error}")
    if event == "start":
        yield {"type": "content_block_start", "content_block": _block(part, empty=True)}
    elif event == "delta":
        kind, field = _DELTAS[part.kind]
        yield {"type": "content_block_delta", "delta": {"type": kind, field: piece}}
    else:
        if part.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "delta": signature}
        yield {"type": "content_block_stop"}


def _block(part: Part, *, empty: bool = False) -> Json:
    text = "" if empty else part.text
    if part.kind == "text":
        return {"type": "text", "text": text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": "" if empty else _SIGNATURE}
    return {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(text or "{}")}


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
