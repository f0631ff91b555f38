"""`POST /v1/chat/completions`."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence

from fastapi import APIRouter, Request, Response

from kvmem_core.server.caller import Caller, Stream, queued
from kvmem_core.server.http.answers import EventStream, as_json
from kvmem_core.server.protocols.completions.reply import Writer
from kvmem_core.server.protocols.completions.request import Completion
from kvmem_core.server.protocols.fields import Json
from kvmem_core.types import Chunk

router = APIRouter(prefix="/v1")


@router.post("/chat/completions")
@queued
async def complete(request: Request, caller: Caller, body: Json) -> Response:
    asked = await asyncio.to_thread(Completion.parse, body)
    arguments = await asyncio.to_thread(asked.arguments, request.headers.get("x-session-id"))
    options = caller.options(arguments.options)
    for _ in range(asked.n - 1):  # each choice is a request of its own
        caller.admit()
    await caller.use(asked.model)
    streams = []
    for index in range(asked.n):
        seed = {"seed": options["seed"] + index} if "seed" in options else {}
        streams.append(await caller.stream(arguments.messages, options | seed, pieces=asked.stream))
    chunks = _interleave(streams)
    writer = Writer(caller.engine.model, arguments)
    if asked.stream:
        events = writer.events(chunks, asked.stream_options.include_usage)
        return EventStream(events, caller.failed)
    async with contextlib.aclosing(chunks):
        found = {index: chunk.reply async for index, chunk in chunks if chunk.reply}
    replies = [found[index] for index in range(asked.n)]
    # With logprobs, a long reply takes too long to spell out on the event loop.
    return await asyncio.to_thread(lambda: as_json(writer.completion(replies)))


async def _interleave(streams: Sequence[Stream]) -> AsyncGenerator[tuple[int, Chunk], None]:
    """Run the streams together, and yield each chunk with its stream's index."""
    arrived: asyncio.Queue[tuple[int, Chunk | Exception]] = asyncio.Queue()

    async def read(index: int, stream: Stream) -> None:
        try:
            async for chunk in stream.chunks:
                arrived.put_nowait((index, chunk))
        except Exception as error:  # noqa: BLE001  raised again below
            arrived.put_nowait((index, error))

    tasks = [asyncio.create_task(read(*each)) for each in enumerate(streams)]
    try:
        unfinished = len(tasks)
        while unfinished:
            index, chunk = await arrived.get()
            if isinstance(chunk, Exception):
                raise chunk
            unfinished -= bool(chunk.reply)
            yield index, chunk
    finally:
        for task in tasks:
            task.cancel()
