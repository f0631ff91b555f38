"""The engine's calls as they are, for `Client`: OpenAI's shapes cannot hold a whole `Reply`.

The query's `model` chooses the engine.
"""

import asyncio
from typing import Any

import anyio.to_thread
from fastapi import APIRouter, Request, Response

from kvmem_core.server.caller import Authenticated, Caller, WithEngines, queued
from kvmem_core.server.http.answers import EventStream, as_json

router = APIRouter(prefix="/v1/engine")


async def _arguments(
    request: Request, caller: Caller, body: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    messages = body.pop("messages", None)
    options = caller.options(body)
    await caller.use(request.query_params.get("model"))
    return messages, options


@router.get("")
async def describe(caller: Authenticated, model: str | None = None) -> Response:
    await caller.use(model)
    return as_json(
        {
            "model": caller.engine.model,
            "namespace": caller.namespace(),
            "context_length": caller.engine.context_length,
            "capacity": caller.engine.capacity,
            "sees": caller.engine.sees,
        }
    )


@router.post("/chat")
@queued
async def chat(request: Request, caller: Caller, body: dict[str, Any]) -> Response:
    reply = await caller.chat(*await _arguments(request, caller, body))
    return await asyncio.to_thread(as_json, reply)


@router.post("/stream")
@queued
async def stream(request: Request, caller: Caller, body: dict[str, Any]) -> Response:
    started = await caller.stream(*await _arguments(request, caller, body))
    return EventStream(started.chunks, caller.failed)


@router.post("/prime")
@queued
async def prime(request: Request, caller: Caller, body: dict[str, Any]) -> Response:
    return as_json(await caller.prime(*await _arguments(request, caller, body)))


@router.post("/count_tokens")
@queued
async def count_tokens(request: Request, caller: Caller, body: dict[str, Any]) -> Response:
    return as_json({"tokens": await caller.count_tokens(*await _arguments(request, caller, body))})


@router.post("/render")
@queued
async def render(request: Request, caller: Caller, body: dict[str, Any]) -> Response:
    messages, options = await _arguments(request, caller, body)
    return as_json({"text": await asyncio.to_thread(caller.engine.render, messages, **options)})


@router.get("/stats")
async def stats(caller: WithEngines) -> Response:
    threads = caller.service.status_threads
    return as_json(await anyio.to_thread.run_sync(caller.stats, limiter=threads))


@router.post("/flush")
def flush(caller: WithEngines) -> Response:
    for engine in caller.engines:
        engine.flush()
    return as_json({})
