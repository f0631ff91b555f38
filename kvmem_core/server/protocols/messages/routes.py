"""`/v1/messages`: creating a message, and counting its input."""

import asyncio

from fastapi import APIRouter, Request, Response

from kvmem_core.server.caller import Caller, queued
from kvmem_core.server.http.answers import EventStream, as_json
from kvmem_core.server.protocols.body import Arguments
from kvmem_core.server.protocols.fields import Json
from kvmem_core.server.protocols.messages.reply import Writer
from kvmem_core.server.protocols.messages.request import MessageRequest

router = APIRouter(prefix="/v1/messages")


async def _read(request: Request, caller: Caller, body: Json) -> tuple[MessageRequest, Arguments]:
    asked = await asyncio.to_thread(MessageRequest.parse, body)
    arguments = await asyncio.to_thread(asked.arguments, request.headers.get("x-session-id"))
    caller.options(arguments.options)  # a bad request loads no model
    await caller.use(asked.model)
    return asked, arguments


@router.post("")
@queued
async def create(request: Request, caller: Caller, body: Json) -> Response:
    asked, arguments = await _read(request, caller, body)
    messages, options, _ = arguments
    writer = Writer(caller.engine, asked, arguments)
    if asked.stream:
        return EventStream(writer.events(await caller.stream(messages, options)), caller.failed)
    run = caller.prime if asked.max_tokens == 0 else caller.chat
    return as_json(writer.message(await run(messages, options)))


@router.post("/count_tokens")
@queued
async def count_tokens(request: Request, caller: Caller, body: Json) -> Response:
    _, (messages, options, _) = await _read(request, caller, body)
    return as_json({"input_tokens": await caller.count_tokens(messages, options)})
