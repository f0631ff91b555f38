"""`/v1/responses`: creating, reading and deleting a response, and counting its input."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple

from fastapi import APIRouter, Request, Response

from kvmem_core import wire
from kvmem_core.engine.responses import StoredResponses
from kvmem_core.errors import KVMemError
from kvmem_core.server.caller import Authenticated, Caller, Stream, WithEngines, queued
from kvmem_core.server.http.answers import EventStream, as_json
from kvmem_core.server.http.bodies import read_object
from kvmem_core.server.protocols.body import Arguments
from kvmem_core.server.protocols.fields import Fields, Json
from kvmem_core.server.protocols.responses import stored
from kvmem_core.server.protocols.responses.compaction import asking_for_summary, compacted
from kvmem_core.server.protocols.responses.listing import Page, with_ids
from kvmem_core.server.protocols.responses.reply import Writer
from kvmem_core.server.protocols.responses.request import ResponseRequest
from kvmem_core.types import Reply
from kvmem_core.validation import validate

router = APIRouter(prefix="/v1")

# Behind replicas, the front asks them all at this path, and leaves what it found in the scope.
RECORDS_PATH = "/v1/engine/records"
RECORDS_IN_SCOPE = "kvmem.records"


class _Read(NamedTuple):
    asked: ResponseRequest
    arguments: Arguments
    earlier: list[Json]  # the items of the previous response
    items: list[Json]  # the whole conversation, without `instructions`


async def _read(request: Request, caller: Caller, body: Json) -> _Read:
    asked = await asyncio.to_thread(ResponseRequest.parse, body)
    namespace = caller.options(asked.options())["namespace"]
    await caller.use(asked.model)

    def translate() -> _Read:
        records = request.scope.get(RECORDS_IN_SCOPE)
        if records is None:
            records = stored.fetch([caller.engine], asked.record_keys(), namespace)
        arguments = asked.arguments(request.headers.get("x-session-id"), records)
        earlier = asked.earlier_items(records)
        return _Read(asked, arguments, earlier, earlier + asked.new_items(records))

    return await asyncio.to_thread(translate)


@router.post("/responses")
@queued
async def create(request: Request, caller: Caller, body: Json) -> Response:
    asked, arguments, earlier, items = await _read(request, caller, body)
    writer = Writer(caller.engine.model, asked, arguments, body)
    namespace = caller.namespace(asked.namespace)
    previous = (asked.previous_response_id, len(earlier)) if asked.previous_response_id else None
    pending = stored.Pending(StoredResponses(caller.engine, namespace), namespace, items, previous)
    if asked.store:
        await asyncio.to_thread(pending.begin)

    def finish(reply: Reply) -> Json:
        response = writer.finished(reply)
        if asked.store:
            response["store"] = pending.save(json.loads(wire.dumps(response)), reply.cache.agent)
        return response

    if asked.stream:
        stream = await caller.stream(arguments.messages, arguments.options)
        pending.agent = stream.agent
        id = writer.begun()["id"]
        caller.service.streaming_responses[id] = pending
        caller.exits.callback(caller.service.streaming_responses.pop, id)
        return EventStream(_events(writer, stream, finish), caller.failed)
    reply = await caller.chat(arguments.messages, arguments.options)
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
    arguments = (await _read(request, caller, body)).arguments
    count = await caller.count_tokens(arguments.messages, arguments.options)
    return as_json({"object": "response.input_tokens", "input_tokens": count})


@router.post("/responses/compact")
@queued
async def compact(request: Request, caller: Caller, body: Json) -> Response:
    _, arguments, _, items = await _read(request, caller, body)
    arguments = asking_for_summary(arguments)
    reply = await caller.chat(arguments.messages, arguments.options)
    return as_json(compacted(items, reply, arguments))


@router.get("/responses/{id}/input_items")
def list_input(
    request: Request, caller: WithEngines, id: str, namespace: str | None = None
) -> Response:
    page = validate(Page, dict(request.query_params))
    keys = [id, stored.history_key(id)]
    found = stored.fetch(caller.engines, keys, caller.namespace(namespace))
    if len(found) < len(keys):
        raise stored.not_found(id)
    items = found[stored.history_key(id)]["items"]
    inputs = items[: len(items) - len(found[id]["output"])]
    return as_json(page.of(with_ids(inputs, id)))


@router.get("/responses/{id}")
def retrieve(caller: WithEngines, id: str, namespace: str | None = None) -> Response:
    if not (found := stored.fetch(caller.engines, [id], caller.namespace(namespace))):
        raise stored.not_found(id)
    return as_json(found[id])


@router.delete("/responses/{id}")
def delete(caller: WithEngines, id: str, namespace: str | None = None) -> Response:
    pending = caller.service.streaming_responses.get(id)
    if not stored.delete(caller.engines, id, caller.namespace(namespace), pending):
        raise stored.not_found(id)
    return as_json({"id": id, "object": "response.deleted", "deleted": True})


class _Wanted(Fields):
    keys: list[str]
    namespace: object = None


@router.post(RECORDS_PATH.removeprefix("/v1"))
async def records(request: Request, caller: Authenticated) -> Response:
    wanted = validate(_Wanted, await read_object(request))
    await caller.use_all(None)  # only now, so that a slow sender keeps no model loaded
    arguments = caller.engines, wanted.keys, caller.namespace(wanted.namespace)
    return await asyncio.to_thread(lambda: as_json(stored.fetch(*arguments)))
