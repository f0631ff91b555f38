"""OpenAI's `/v1/embeddings`, answered by a local model."""

import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, StrictInt, field_validator

from kvmem_core.embeddings import Embedder
from kvmem_core.server.caller import Caller, queued
from kvmem_core.server.http.answers import as_json
from kvmem_core.server.http.failures import RefusedError
from kvmem_core.validation import must_be, validate

router = APIRouter(prefix="/v1")

# OpenAI's limits, which its clients already split their batches to fit.
MAX_INPUTS = 2048
MAX_TOKENS = 300_000

# One request at a time: ONNX Runtime uses every core, and chat requests need the shared threads.
_thread = ThreadPoolExecutor(1, "kvmem-embeddings")


class _Request(BaseModel):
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
    model = request.app.state.embedding_model
    return await asyncio.wrap_future(_thread.submit(_answer, model, body))


def _answer(model: str | None, body: dict[str, Any]) -> Response:
    asked = validate(_Request, body)
    try:
        embedder = Embedder(model)
    except ModuleNotFoundError as error:
        raise RefusedError(str(error), code="unsupported_model") from error
    if asked.dimensions not in (None, embedder.dimensions):
        message = f"{embedder.model} gives {embedder.dimensions} dimensions, not {asked.dimensions}"
        raise RefusedError(message, param="dimensions")
    texts = [item if isinstance(item, str) else _decode(item) for item in asked.input]
    if (tokens := embedder.count_tokens(texts)) > MAX_TOKENS:
        message = f"the input has {tokens:,} tokens, and a request may have {MAX_TOKENS:,}"
        raise RefusedError(message, 413, "request_too_large", param="input")
    packed = asked.encoding_format == "base64"
    vectors = [
        base64.b64encode(row.astype("<f4").tobytes()).decode() if packed else row.tolist()
        for row in embedder.embed(texts)
    ]
    data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return as_json({"object": "list", "data": data, "model": embedder.model, "usage": usage})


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
