"""Answers that stop their work when the caller goes away."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from kvmem_core import wire
from kvmem_core.errors import KVMemError
from kvmem_core.server.failures import describe

T = TypeVar("T")

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def as_json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(wire.dumps(value), status, headers, "application/json")


def as_error(error: KVMemError) -> Response:
    status, body = describe(error)
    return as_json(body, status, _HEADERS.get(status))


def as_event(data: bytes, *, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": more}


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Call it once the body has been read. A failed write would come too late for a prefill."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    task = asyncio.create_task(work)
    tasks = [task, asyncio.create_task(watch())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for each in tasks:
            each.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    if task.cancelled():
        raise ClientDisconnect
    return task.result()


class EventStream(StreamingResponse):
    """Server-sent events. The status waits for the first one, so that it can tell of an error."""

    def __init__(self, events: AsyncGenerator[Any, None], failed: Callable[[int], None]) -> None:
        super().__init__(events, media_type="text/event-stream")
        self.headers["X-Accel-Buffering"] = "no"  # or nginx holds the events back
        self._events = events
        self._failed = failed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await while_connected(receive, self._send(send))

    async def _send(self, send: Send) -> None:
        async def write(data: bytes, *, more: bool = True) -> None:
            await send(as_event(data, more=more))

        async with contextlib.aclosing(self._events) as events:
            first = await anext(events)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await write(wire.dumps(first))
            try:
                async for event in events:
                    await write(wire.dumps(event))
            except KVMemError as error:
                status, body = describe(error)
                self._failed(status)
                await write(wire.dumps(body))
        await write(b"[DONE]", more=False)
