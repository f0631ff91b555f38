"""A request and its answer as plain data, so that an app in another process can serve it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from starlette.types import ASGIApp, Message, Scope

_SCOPE = ("type", "method", "scheme", "path", "root_path", "query_string", "headers")
_BATCH_MESSAGES = 32


@dataclass(frozen=True)
class Call:
    scope: dict[str, Any]
    body: Sequence[bytes]

    @classmethod
    def of(cls, scope: Scope, body: Sequence[bytes] = ()) -> "Call":
        return cls({name: scope[name] for name in _SCOPE}, body)


@dataclass(frozen=True)
class Answer:
    replica: str
    status: int
    body: bytes


class Replicas(Protocol):
    """Both methods raise `EngineClosedError` when there is no replica to finish the call."""

    def one(self, key: str, call: Call) -> AsyncGenerator[list[Message], None]:
        """Equal keys reach the same replica, and an empty key any. Closing it cancels the call."""

    async def every(self, call: Call) -> list[Answer | None]:
        """None stands for a replica that did not answer."""


async def stream(app: ASGIApp, call: Call) -> AsyncGenerator[list[Message], None]:
    """What the app sends, in batches. To the app, closing this is a caller that hangs up."""
    pieces = iter(call.body)
    gone = asyncio.Event()
    sent: asyncio.Queue[Message | None] = asyncio.Queue(_BATCH_MESSAGES)
    ended = False

    async def receive() -> Message:
        nonlocal ended
        if ended:
            await gone.wait()
            return {"type": "http.disconnect"}
        piece = next(pieces, None)
        ended = piece is None
        return {"type": "http.request", "body": piece or b"", "more_body": not ended}

    async def send(message: Message | None) -> None:
        if not gone.is_set():
            await sent.put(message)

    async def run() -> None:
        try:
            await app(dict(call.scope), receive, send)
        finally:
            await send(None)

    def ready() -> list[Message | None]:
        return [sent.get_nowait() for _ in range(sent.qsize())]

    task = asyncio.create_task(run())
    try:
        batch: list[Message | None] = []
        while None not in batch:
            batch = [await sent.get(), *ready()]
            messages = [message for message in batch if message]
            if messages:
                yield messages
    finally:
        gone.set()
        ready()  # lets a waiting `send` go on
        await asyncio.shield(task)


async def collect(batches: AsyncGenerator[list[Message], None], replica: str) -> Answer:
    """Read a whole answer."""
    async with contextlib.aclosing(batches):
        start, *rest = [message async for batch in batches for message in batch]
    return Answer(replica, start["status"], b"".join(message["body"] for message in rest))
