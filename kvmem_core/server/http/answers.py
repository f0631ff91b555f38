"""HTTP responses, which stop their work when the caller goes away."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from kvmem_core import wire
from kvmem_core.errors import KVMemError
from kvmem_core.server.http.failures import RefusedError
from kvmem_core.server.http.framing import Framing, framing_of

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 2.0  # httpx gives up after five by default


def as_json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(wire.dumps(value), status, headers, "application/json")


def as_error(error: KVMemError, path: str) -> Response:
    """Answer with an error, in the protocol of `path`."""
    refusal = RefusedError.of(error)
    return as_json(framing_of(path).error(refusal), refusal.status, refusal.headers)


def last_words(error: KVMemError, framing: Framing, number: int) -> Message:
    """End a stream with an error, as its event `number`."""
    event = framing.event(framing.error_event(RefusedError.of(error)), number)
    return _body(event + framing.end, more=False)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Run `work`, and cancel it if the caller leaves. Call it once the body has been read."""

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
    """Server-sent events. The headers go at once, and keep-alives fill any silence."""

    def __init__(
        self, events: AsyncGenerator[Any, None], failed: Callable[[int, str], None]
    ) -> None:
        super().__init__(events, media_type="text/event-stream")
        self.headers["X-Accel-Buffering"] = "no"  # or nginx holds the events back
        self._events = events
        self._failed = failed
        self._count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        framing = framing_of(scope["path"])
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send(await while_connected(receive, self._send_events(send, framing)))

    async def _send_events(self, send: Send, framing: Framing) -> Message:
        """Returns the message that ends the response."""
        pulse = asyncio.create_task(self._keep_alive(send, framing))
        try:
            async with contextlib.aclosing(self._events) as events:
                async for event in events:
                    await send(_body(framing.event(event, self._count)))
                    self._count += 1
        except KVMemError as error:
            refusal = RefusedError.of(error)
            self._failed(refusal.status, refusal.code)
            return last_words(error, framing, self._count)
        finally:
            pulse.cancel()
        return _body(framing.end, more=False)

    async def _keep_alive(self, send: Send, framing: Framing) -> None:
        with contextlib.suppress(ClientDisconnect):  # the next event's send raises it again
            while True:
                count = self._count
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if count == self._count:
                    await send(_body(framing.keep_alive))


def _body(data: bytes, *, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}
