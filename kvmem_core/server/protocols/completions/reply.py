"""The engine's replies, as a chat completion or its chunks."""

import collections
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Sequence

from kvmem_core.engine.engine import Engine
from kvmem_core.server.protocols.fields import Json
from kvmem_core.server.protocols.parts import Part, Parts, Step, extras, token_logprobs
from kvmem_core.types import Chunk, Reply


def completion(engine: Engine, replies: Sequence[Reply]) -> Json:
    """Write a whole completion, with one choice for each reply."""

    def choice(index: int, reply: Reply) -> Json:
        parts = Parts.of(reply)
        calls = [_call(part, part.text) for part in parts.all if part.kind == "call"]
        content = reply.text or (None if calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if calls:
            message["tool_calls"] = calls
        return {"index": index, "message": message, **_ending(reply, parts)}

    return _head(engine, "chat.completion") | {
        "choices": [choice(*each) for each in enumerate(replies)],
        "usage": _usage(replies),
        "kvmem": extras(replies[0]),
    }


async def events(
    engine: Engine, chunks: AsyncGenerator[tuple[int, Chunk], None], include_usage: bool
) -> AsyncGenerator[Json, None]:
    """Write a stream's chunks. Each of the engine's comes with the index of its choice."""
    head = _head(engine, "chat.completion.chunk") | ({"usage": None} if include_usage else {})
    choices: dict[int, Parts] = collections.defaultdict(Parts)
    replies = []

    def event(index: int, delta: Json, **ending: object) -> Json:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return head | {"choices": [choice | ending]}

    async with contextlib.aclosing(chunks):
        async for index, chunk in chunks:
            if index not in choices:
                yield event(index, {"role": "assistant", "content": ""})
            parts = choices[index]
            for step in parts.feed(chunk):
                if delta := _delta(step, parts):
                    yield event(index, delta)
            if reply := chunk.reply:
                replies.append(reply)
                yield event(index, {}, **_ending(reply, parts)) | {"kvmem": extras(reply)}
    if include_usage:
        yield head | {"choices": [], "usage": _usage(replies)}


def _delta(step: Step, parts: Parts) -> Json | None:
    event, part, piece = step
    if part.kind != "call":
        return {"content" if part.kind == "text" else "reasoning_content": piece} if piece else None
    if event == "end":
        return None
    number = sum(other.kind == "call" for other in parts.all[: part.index])
    call = _call(part, "") if event == "start" else {"function": {"arguments": piece}}
    return {"tool_calls": [{"index": number, **call}]}


def _head(engine: Engine, kind: str) -> Json:
    id = f"chatcmpl-{uuid.uuid4().hex}"
    return {"id": id, "object": kind, "created": int(time.time()), "model": engine.model}


def _call(part: Part, arguments: str) -> Json:
    function = {"name": part.name, "arguments": arguments}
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
    prompt, completion = usages[0].prompt_tokens, sum(u.completion_tokens for u in usages)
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
