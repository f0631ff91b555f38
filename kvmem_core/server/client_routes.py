"""The engine's calls as they are, for `Client`: OpenAI's shapes cannot hold a whole `Reply`."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from kvmem_core.server.bodies import read_object
from kvmem_core.server.caller import Authenticated, Caller
from kvmem_core.server.responses import EventStream, as_json, while_connected

router = APIRouter(prefix="/v1/engine")


async def _read(request: Request, caller: Caller) -> tuple[Any, dict[str, Any]]:
    caller.admit()
    options = await read_object(request)
    return options.pop("messages", None), options


@router.get("")
async def describe(caller: Authenticated) -> Response:
    engine = caller.engine
    facts = {"model": engine.model, "context_length": engine.context_length}
    return as_json(facts | {"namespace": caller.namespace()})


@router.post("/chat")
async def chat(request: Request, caller: Authenticated) -> Response:
    messages, options = await _read(request, caller)
    reply = await while_connected(request.receive, caller.chat(messages, options))
    return await asyncio.to_thread(as_json, reply)


@router.post("/stream")
async def stream(request: Request, caller: Authenticated) -> Response:
    return EventStream(caller.stream(*await _read(request, caller)), caller.failed)


@router.post("/prime")
async def prime(request: Request, caller: Authenticated) -> Response:
    messages, options = await _read(request, caller)
    return as_json(await while_connected(request.receive, caller.prime(messages, options)))


@router.post("/count_tokens")
async def count_tokens(request: Request, caller: Authenticated) -> Response:
    messages, options = await _read(request, caller)
    count = await asyncio.to_thread(caller.engine.count_tokens, messages, **caller.options(options))
    return as_json({"tokens": count})


@router.get("/stats")
def stats(caller: Authenticated) -> Response:
    return as_json(caller.stats())


@router.post("/flush")
def flush(caller: Authenticated) -> Response:
    caller.engine.flush()
    return as_json({})
