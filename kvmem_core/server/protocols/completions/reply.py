"""The engine's replies, as a chat completion or its chunks."""

import contextlib
import json
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass

from kvmem_core.server.protocols.body import Arguments
from kvmem_core.server.protocols.fields import Json
from kvmem_core.server.protocols.parts import Part, Parts, Step
from kvmem_core.server.protocols.reports import extras, token_logprobs
from kvmem_core.types import Chunk, Reply


@dataclass(frozen=True)
class Writer:
    """Writes one completion."""

    model: str
    arguments: Arguments

    def completion(self, replies: Sequence[Reply]) -> Json:
        """Write the whole completion, with one choice for each reply."""
        return self._head("chat.completion") | {
            "choices": [self._choice(index, reply) for index, reply in enumerate(replies)],
            "usage": _usage(replies),
            "kvmem": extras(replies[0], self.arguments),
        }

    async def events(
        self, chunks: AsyncGenerator[tuple[int, Chunk], None], include_usage: bool
    ) -> AsyncGenerator[Json, None]:
        """Write a stream's chunks. Each of the engine's comes with the index of its choice."""
        head = self._head("chat.completion.chunk")
        if include_usage:
            head["usage"] = None
        choices: dict[int, Parts] = {}
        replies = []

        def event(index: int, delta: Json, **ending: object) -> Json:
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            return head | {"choices": [choice | ending]}

        async with contextlib.aclosing(chunks):
            async for index, chunk in chunks:
                if index not in choices:
                    choices[index] = Parts(self.arguments.toolbox.tools)
                    yield event(index, {"role": "assistant", "content": ""})
                parts = choices[index]
                for step in parts.feed(chunk):
                    if delta := _delta(step, parts):
                        yield event(index, delta)
                if reply := chunk.reply:
                    replies.append(reply)
                    last = event(index, {}, **_ending(reply, parts))
                    yield last | {"kvmem": extras(reply, self.arguments)}
        if include_usage:
            yield head | {"choices": [], "usage": _usage(replies)}

    def _head(self, kind: str) -> Json:
        id = f"chatcmpl-{uuid.uuid4().hex}"
        return {"id": id, "object": kind, "created": int(time.time()), "model": self.model}

    def _choice(self, index: int, reply: Reply) -> Json:
        parts = Parts.of(reply, self.arguments.toolbox.tools)
        calls = [_call(part) for part in parts.all if part.kind == "call"]
        content = reply.text or (None if calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if calls:
            message["tool_calls"] = calls
        return {"index": index, "message": message, **_ending(reply, parts)}


def _delta(step: Step, parts: Parts) -> Json | None:
    event, part, piece = step
    if part.kind != "call":
        field = "content" if part.kind == "text" else "reasoning_content"
        return {field: piece} if piece else None
    if event == "start":
        call = _call(part, empty=True)
    elif event == "delta" and part.tool_kind == "custom":
        call = {"custom": {"input": _call(part)["custom"]["input"]}}
    elif event == "delta":
        call = {"function": {"arguments": piece}}
    else:
        return None
    number = sum(other.kind == "call" for other in parts.all[: part.index])
    return {"tool_calls": [{"index": number, **call}]}


def _call(part: Part, *, empty: bool = False) -> Json:
    if part.tool_kind == "custom":
        text = "" if empty else json.loads(part.text)["input"]
        return {"id": part.id, "type": "custom", "custom": {"name": part.tool.name, "input": text}}
    function = {"name": part.tool.name, "arguments": "" if empty else part.text}
    return {"id": part.id, "type": "function", "function": function}


def _ending(reply: Reply, parts: Parts) -> Json:
    logprobs = None
    if reply.logprobs is not None:
        logprobs = {"content": token_logprobs(reply), "refusal": None}
    # `length` is the only reason that tells a client not to trust a call.
    reason = "length" if parts.broken else reply.finish_reason
    return {"logprobs": logprobs, "finish_reason": reason}


def _usage(replies: Sequence[Reply]) -> Json:
    """The prompt counts once, however many choices there are."""
    usages = [reply.usage for reply in replies]
    prompt = usages[0].prompt_tokens
    completion = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": min(u.cached_tokens for u in usages)},
        "completion_tokens_details": {
            "reasoning_tokens": sum(u.reasoning_tokens for u in usages),
            "accepted_prediction_tokens": sum(u.accepted_tokens for u in usages),
            "rejected_prediction_tokens": sum(u.drafted_tokens - u.accepted_tokens for u in usages),
        },
    }
