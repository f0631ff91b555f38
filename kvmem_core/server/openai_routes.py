"""The routes that OpenAI's clients call."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Request, Response

from kvmem_core.engine.engine import Engine
from kvmem_core.server import openai_reply
from kvmem_core.server.bodies import read_object
from kvmem_core.server.caller import Authenticated
from kvmem_core.server.openai_request import Completion
from kvmem_core.server.responses import EventStream, as_json, while_connected

router = APIRouter(prefix="/v1")

_STARTED = int(time.time())


@router.post("/chat/completions")
async def complete(request: Request, caller: Authenticated) -> Response:
    caller.admit()
    asked = Completion.parse(await read_object(request), request.headers.get("x-session-id"))
    if asked.stream:
        chunks = caller.stream(asked.messages, asked.options)
        events = openai_reply.events(caller.engine, chunks, asked.include_usage)
        return EventStream(events, caller.failed)
    reply = await while_connected(request.receive, caller.chat(asked.messages, asked.options))
    # With logprobs, a long reply takes too long to spell out on the event loop.
    return await asyncio.to_thread(lambda: as_json(openai_reply.completion(caller.engine, reply)))


@router.get("/models")
async def models(caller: Authenticated) -> Response:
    return as_json({"object": "list", "data": [_model(caller.engine)]})


@router.get("/models/{name:path}")
async def model(caller: Authenticated) -> Response:
    return as_json(_model(caller.engine))


def _model(engine: Engine) -> dict[str, Any]:
    return {
        "id": engine.model,
        "object": "model",
        "created": _STARTED,
        "owned_by": "kvmem",
        "context_length": engine.context_length,
    }
