"""OpenAI's `/v1/embeddings`, answered by a local model."""

import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt, field_validator

from kvmem_core.embeddings import Embedder
from kvmem_core.server.caller import Caller, queued
from kvmem_core.server.http.answers import as_json
from kvmem_core.server.http.failures import RefusedError
from kvmem_core.validation import Model, must_be, validate

router = APIRouter(prefix="/v1")

# OpenAI's limits, which its clients already split their batches to fit.
MAX_INPUTS = 2048
MAX_TOKENS = 300_000
# Tokenizing takes hundreds of bytes a character, even for a text that has few tokens.
MAX_CHARS = 8 * MAX_TOKENS

_SLICE_CHARS = 20_000

# One request at a time: ONNX Runtime uses every core, and chat requests need the shared threads.
_thread = ThreadPoolExecutor(1, "kvmem-embeddings")


class _Request(Model):
    input: Annotated[
        list[str | list[StrictInt]],
        Field(min_length=1, max_length=MAX_INPUTS),
        must_be(f"a text, or a list of 1 to {MAX_INPUTS} texts"),
    ]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: StrictInt | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _one_as_list(cls, value: Any) -> Any:
        is_ids = isinstance(value, list) and value and isinstance(value[0], int)
        return [value] if isinstance(value, str) or is_ids else value


@router.post("/embeddings")
@queued
async def embed(request: Request, caller: Caller, body: dict[str, Any]) -> Response:
    caller.model = None  # no chat model answers
    model = request.app.state.embedding_model
    asked, texts = await asyncio.to_thread(_read, body)
    return await asyncio.wrap_future(_thread.submit(_answer, model, asked, texts))


def _read(body: dict[str, Any]) -> tuple[_Request, list[str]]:
    asked = validate(_Request, body)
    texts = [item if isinstance(item, str) else _decode(item) for item in asked.input]
    if sum(map(len, texts)) > MAX_CHARS:
        raise _too_large(f"{MAX_CHARS:,} characters")
    return asked, texts


def _answer(model: str | None, asked: _Request, texts: list[str]) -> Response:
    try:
        embedder = Embedder(model)
    except ModuleNotFoundError as error:
        raise RefusedError(str(error), code="unsupported_model") from error
    if asked.dimensions not in (None, embedder.dimensions):
        message = f"{embedder.model} gives {embedder.dimensions} dimensions, not {asked.dimensions}"
        raise RefusedError(message, param="dimensions")
    tokens = _count_tokens(embedder, texts)
    packed = asked.encoding_format == "base64"
    vectors = [
        base64.b64encode(row.astype("<f4").tobytes()).decode() if packed else row.tolist()
        for row in embedder.embed(texts)
    ]
    data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return as_json({"object": "list", "data": data, "model": embedder.model, "usage": usage})


def _count_tokens(embedder: Embedder, texts: list[str]) -> int:
    """Count the tokens, or refuse the texts without tokenizing much more than the limit."""
    rough = 0
    for text in texts:
        for start in range(0, len(text), _SLICE_CHARS):
            rough += embedder.count_tokens([text[start : start + _SLICE_CHARS]])
            if rough > 1.01 * MAX_TOKENS:  # each cut adds a few tokens
                raise _too_large(f"{MAX_TOKENS:,} tokens")
    tokens = embedder.count_tokens(texts)
    if tokens > MAX_TOKENS:
        raise _too_large(f"{MAX_TOKENS:,} tokens")
    return tokens


def _too_large(limit: str) -> RefusedError:
    message = f"the input has more than the {limit} that a request may have"
    return RefusedError(message, 413, "request_too_large", param="input")


def _decode(ids: list[int]) -> str:
    """Turn OpenAI's token ids back into text. langchain-openai sends them by default."""
    try:
        import tiktoken

        return tiktoken.get_encoding("cl100k_base").decode(ids)
    except (ImportError, OSError, KeyError, OverflowError) as error:
        message = (
            f"input holds token ids that the server cannot read as cl100k_base ({error!r}); send "
            "text, which langchain-openai does with check_embedding_ctx_length=False"
        )
        raise RefusedError(message, param="input") from error
