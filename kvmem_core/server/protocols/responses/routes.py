"""`/v1/responses`: creating, reading and deleting a response, and counting its input."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Callable

from fastapi import APIRouter, Request, Response

from kvmem_core import wire
from kvmem_core.errors import KVMemError
from kvmem_core.server.caller import Caller, Stream, WithEngines, queued
from kvmem_core.server.http.answers import EventStream, as_json
from kvmem_core.server.http.bodies import read_object
from kvmem_core.server.protocols.fields import Arguments, Fields, Json
from kvmem_core.server.protocols.responses import stored
from kvmem_core.server.protocols.responses.items import as_messages
from kvmem_core.server.protocols.responses.reply import Writer
from kvmem_core.server.protocols.responses.request import ResponseRequest
from kvmem_core.types import Reply
from kvmem_core.validation import validate

router = APIRouter(prefix="/v1")

# Behind replicas, the front asks them all at this path, and leaves what it found in the scope.
RECORDS_PATH = "/v1/engine/records"
RECORDS_IN_SCOPE = "kvmem.records"


async def _read(request: Request, caller: Caller, body: Json) -> tuple[ResponseRequest, Arguments]:
    asked = await asyncio.to_thread(ResponseRequest.parse, body)
    namespace = caller.options(asked.options())["namespace"]
    await caller.use(asked.model)

    def translate() -> Arguments:
        records = request.scope.get(RECORDS_IN_SCOPE)
        if records is None:
            records = stored.fetch([caller.engine], asked.record_keys(), namespace)
        return asked.arguments(request.headers.get("x-session-id"), records)

    return asked, await asyncio.to_thread(translate)


@router.post("/responses")
@queued
async def create(request: Request, caller: Caller, body: Json) -> Response:
    asked, (messages, options) = await _read(request, caller, body)
    writer = Writer(caller.engine, asked, body)

    def finish(reply: Reply) -> Json:
        response = writer.finished(reply)
        if asked.store:
            # `instructions` hold for one response alone.
            history = messages[bool(asked.instructions) :] + as_messages(response["output"])
            plain, namespace = json.loads(wire.dumps(response)), caller.namespace(asked.namespace)
            saved = stored.save(caller.engine, plain, history, reply.cache.agent, namespace)
            response["store"] = saved
        return response

    if asked.stream:
        stream = await caller.stream(messages, options)
        return EventStream(_events(writer, stream, finish), caller.failed)
    reply = await caller.chat(messages, options)
    return await asyncio.to_thread(lambda: as_json(finish(reply)))


async def _events(
    writer: Writer, stream: Stream, finish: Callable[[Reply], Json]
) -> AsyncGenerator[Json, None]:
    for name in ("created", "in_progress"):
        yield {"type": f"response.{name}", "response": writer.begun()}
    try:
        async with contextlib.aclosing(stream.chunks) as chunks:
            async for chunk in chunks:
                for event in writer.events(chunk):
                    yield event
                if chunk.reply:  # stored before the client hears of its end, and goes on from it
                    response = await asyncio.to_thread(finish, chunk.reply)
                    yield {"type": f"response.{response['status']}", "response": response}
    except KVMemError as error:
        yield {"type": "response.failed", "response": writer.failed(str(error))}
        raise


@router.post("/responses/input_tokens")
@queued
async def count_input(request: Request, caller: Caller, body: Json) -> Response:
    _, arguments = await _read(request, caller, body)
    count = await caller.count_tokens(*arguments)
    return as_json({"object": "response.input_tokens", "input_tokens": count})


@router.get("/responses/{id}")
def retrieve(caller: WithEngines, id: str, namespace: str | None = None) -> Response:
    if not (found := stored.fetch(caller.engines, [id], caller.namespace(namespace))):
        raise stored.not_found(id)
    return as_json(found[id])


@router.delete("/responses/{id}")
def delete(caller: WithEngines, id: str, namespace: str | None = None) -> Response:
    if not stored.delete(caller.engines, id, caller.namespace(namespace)):
        raise stored.not_found(id)
    return as_json({"id": id, "object": "response.deleted", "deleted": True})


class _Wanted(Fields):
    keys: list[str]
    namespace: object = None


@router.post(RECORDS_PATH.removeprefix("/v1"))
async def records(request: Request, caller: WithEngines) -> Response:
    wanted = validate(_Wanted, await read_object(request))
    arguments = caller.engines, wanted.keys, caller.namespace(wanted.namespace)
    return await asyncio.to_thread(lambda: as_json(stored.fetch(*arguments)))
