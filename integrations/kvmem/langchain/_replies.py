"""The engine's replies and chunks, as LangChain's messages."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, UsageMetadata
from langchain_core.messages.tool import invalid_tool_call, tool_call, tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from kvmem import Chunk, Reply, TokenLogprob

# LangChain repairs a streamed call's broken JSON, and would then run a call that was cut short.
# Arguments that begin with this prefix cannot be repaired.
UNPARSED = "unparsed: "


def to_result(reply: Reply, model: str) -> ChatResult:
    message = AIMessage(
        reply.text,
        additional_kwargs={"reasoning_content": reply.reasoning} if reply.reasoning else {},
        tool_calls=[
            tool_call(name=call.name, args=call.arguments, id=call.id) for call in reply.tool_calls
        ],
        invalid_tool_calls=[
            invalid_tool_call(name=call.name, args=call.arguments, id=call.id, error=call.error)
            for call in reply.invalid_tool_calls
        ],
        usage_metadata=_usage(reply),
        response_metadata=_metadata(reply, model),
    )
    info = {"finish_reason": reply.finish_reason}
    return ChatResult(generations=[ChatGeneration(message=message, generation_info=info)])


class ChunkWriter:
    """Converts one stream. Each piece holds one kind of content, as content blocks require."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._indices = itertools.count()

    def pieces(self, chunk: Chunk) -> Iterator[ChatGenerationChunk]:
        if chunk.reasoning:
            yield _piece(additional_kwargs={"reasoning_content": chunk.reasoning})
        if chunk.text:
            yield _piece(chunk.text)
        for call in chunk.tool_calls:
            yield self._call(call.id, call.name, json.dumps(call.arguments, ensure_ascii=False))
        if reply := chunk.reply:
            for invalid in reply.invalid_tool_calls:
                yield self._call(invalid.id, invalid.name, UNPARSED + invalid.arguments)
            yield _piece(
                usage_metadata=_usage(reply),
                response_metadata=_metadata(reply, self._model),
                chunk_position="last",
            )

    def _call(self, id: str, name: str | None, arguments: str) -> ChatGenerationChunk:
        call = tool_call_chunk(name=name, args=arguments, id=id, index=next(self._indices))
        return _piece(tool_call_chunks=[call])


def _piece(text: str = "", **fields: Any) -> ChatGenerationChunk:
    return ChatGenerationChunk(message=AIMessageChunk(content=text, **fields))


def _usage(reply: Reply) -> UsageMetadata:
    usage = reply.usage
    return UsageMetadata(
        input_tokens=usage.prompt_tokens,
        output_tokens=usage.completion_tokens,
        total_tokens=usage.prompt_tokens + usage.completion_tokens,
        input_token_details={
            "cache_read": usage.cached_tokens,
            "cache_creation": usage.prompt_tokens - usage.cached_tokens,
        },
        output_token_details={"reasoning": usage.reasoning_tokens},
    )


def _metadata(reply: Reply, model: str) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "model_name": reply.model or model,
        "model_provider": "kvmem",
        "finish_reason": reply.finish_reason,
        "kvmem": {
            "agent": reply.cache.agent,
            "source": reply.cache.source,
            "match": reply.cache.match,
            "reason": reply.cache.reason,
            "first_token": reply.timing.first_token,
        },
    }
    if reply.schema_error:
        metadata["schema_error"] = reply.schema_error
    if reply.logprobs is not None:
        content = [
            _token(step, step.token_id, step.logprob)
            | {"top_logprobs": [_token(step, *pair) for pair in step.top.items()]}
            for step in reply.logprobs
        ]
        metadata["logprobs"] = {"content": content}
    return metadata


def _token(step: TokenLogprob, id: int, logprob: float) -> dict[str, Any]:
    piece = list(step.pieces.get(id, b""))
    return {"token": step.text(id), "bytes": piece, "token_id": id, "logprob": logprob}
