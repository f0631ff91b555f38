"""Sending a response, with a time limit for a caller that has stopped reading."""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.types import Message, Send

# A response keeps its model loaded, so one that could wait for ever would block all the others.
STALL_SECONDS = 20

_PIECE_BYTES = 64 << 10
_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    b"require-trusted-types-for 'script'"
)
SAFETY_HEADERS = (
    (b"content-security-policy", _POLICY),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
)


class Sender:
    """An ASGI `send` that adds the safety headers, and raises `ClientDisconnect` on a stall."""

    def __init__(self, send: Send) -> None:
        self.started = False
        self._send = send
        self._stalled = False
        self._one_message = asyncio.Lock()  # or a keep-alive could land inside an event

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.started = True
            message["headers"] = [*message["headers"], *SAFETY_HEADERS]
        async with self._one_message:
            if not message.get("more_body"):
                return await self._send_in_time(message)
            # In pieces, so that a caller on a slow link is seen to make progress.
            body = message["body"]
            for start in range(0, len(body), _PIECE_BYTES):
                await self._send_in_time({**message, "body": body[start : start + _PIECE_BYTES]})

    async def _send_in_time(self, message: Message) -> None:
        if self._stalled:
            raise ClientDisconnect
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await self._send(message)
        except TimeoutError:
            self._stalled = True
            raise ClientDisconnect from None
