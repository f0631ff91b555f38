"""The engine's replies, in OpenAI's shapes."""

import contextlib
import json
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from kvmem_core.engine.engine import Engine
from kvmem_core.types import Chunk, InvalidToolCall, Reply, ToolCall

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def completion(engine: Engine, reply: Reply) -> Json:
    calls = _calls([*reply.tool_calls, *reply.invalid_tool_calls])
    content = reply.text or (None if calls else "")
    message: Json = {"role": "assistant", "content": content, "refusal": None}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if calls:
        message["tool_calls"] = calls
    return _head(engine, "chat.completion") | {
        "choices": [{"index": 0, "message": message, **_ending(engine, reply)}],
        "usage": _usage(reply),
        "kvmem": _extras(reply),
    }


async def events(
    engine: Engine, chunks: AsyncGenerator[Chunk, None], include_usage: bool
) -> AsyncGenerator[Json, None]:
    head = _head(engine, "chat.completion.chunk") | ({"usage": None} if include_usage else {})

    def event(delta: Json, **ending: Any) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}
        return head | {"choices": [choice | ending]}

    begun, count = False, 0
    async with contextlib.aclosing(chunks):
        async for chunk in chunks:
            if not begun:
                begun = True
                yield event({"role": "assistant", "content": ""})
            if chunk.reasoning:
                yield event({"reasoning_content": chunk.reasoning})
            if chunk.text:
                yield event({"content": chunk.text})
            reply = chunk.reply
            for call in _calls([*chunk.tool_calls, *(reply.invalid_tool_calls if reply else ())]):
                yield event({"tool_calls": [{"index": count, **call}]})
                count += 1
            if reply:
                yield event({}, **_ending(engine, reply)) | {"kvmem": _extras(reply)}
                if include_usage:
                    yield head | {"choices": [], "usage": _usage(reply)}


def _head(engine: Engine, kind: str) -> Json:
    id = f"chatcmpl-{uuid.uuid4().hex}"
    return {"id": id, "object": kind, "created": int(time.time()), "model": engine.model}


def _calls(calls: Sequence[ToolCall | InvalidToolCall]) -> list[Json]:
    """A broken call keeps its raw arguments, as at OpenAI, so that the caller can retry."""

    def function(call: ToolCall | InvalidToolCall) -> Json:
        if isinstance(call, InvalidToolCall):
            return {"name": call.name or "", "arguments": call.arguments}
        return {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}

    return [{"id": call.id, "type": "function", "function": function(call)} for call in calls]


def _ending(engine: Engine, reply: Reply) -> Json:
    called = reply.invalid_tool_calls and reply.finish_reason == "stop"
    reason = "tool_calls" if called else reply.finish_reason
    return {"logprobs": _logprobs(engine, reply), "finish_reason": reason}


def _logprobs(engine: Engine, reply: Reply) -> Json | None:
    if reply.logprobs is None:
        return None
    vocabulary, steps = engine._chat._vocabulary, reply.logprobs
    if steps and reply.finish_reason != "length" and steps[-1].token_id in vocabulary.symbols:
        steps = steps[:-1]  # the token that ends the turn is no part of the content

    def entry(token: int, logprob: float) -> Json:
        data = vocabulary.piece(token)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(data)}

    content = [
        entry(step.token_id, step.logprob) | {"top_logprobs": [entry(*t) for t in step.top.items()]}
        for step in steps
    ]
    return {"content": content, "refusal": None}


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _extras(reply: Reply) -> Json:
    return {"cache": reply.cache, "timing": reply.timing}
