"""What callers reach. It holds no engine, and passes each request to the replicas it concerns."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from kvmem_core.errors import EngineClosedError, KVMemError
from kvmem_core.server import bodies
from kvmem_core.server.access import Access
from kvmem_core.server.app import SAFETY_HEADERS
from kvmem_core.server.failures import RefusedError
from kvmem_core.server.framing import framing_of
from kvmem_core.server.replicas.affinity import routing_key
from kvmem_core.server.replicas.merge import FOR_EVERY_REPLICA, merged
from kvmem_core.server.replicas.relay import Call, Replicas
from kvmem_core.server.responses import as_error, last_words

MAX_IMPORT_BYTES = 2 << 30  # it passes through memory
_HEALTH_SECONDS = 10


class Front:
    """`namespace` is the engines' default."""

    def __init__(self, replicas: Replicas, access: Access, namespace: str) -> None:
        self._replicas = replicas
        self._access = access
        self._namespace = namespace

    async def respond(self, request: Request) -> Response:
        try:
            return _safe(await self._respond(request))
        except KVMemError as error:
            return _safe(as_error(error, request.scope["path"]))
        except ClientDisconnect:
            return Response(status_code=499)

    async def _respond(self, request: Request) -> Response:
        scope, headers = request.scope, request.headers
        self._access.check_site(headers)
        path = scope["path"].removeprefix(scope["root_path"])
        route = f"{request.method} {path}"
        if request.method != "POST" and route not in FOR_EVERY_REPLICA:
            patience = _HEALTH_SECONDS if path == "/health" else None
            return _Relayed(self._replicas.one("", Call.of(scope)), patience)
        # The replica checks the key too. Here it keeps a stranger's body from being read.
        namespace = self._access.authenticate(headers) or self._namespace
        upload = path == "/v1/agents/import"
        limit = MAX_IMPORT_BYTES if upload else bodies.MAX_BODY_BYTES
        call = Call.of(scope, [piece async for piece in bodies.pieces(request, limit)])
        if route in FOR_EVERY_REPLICA:
            return await asyncio.to_thread(merged, route, await self._replicas.every(call))
        fields = request.query_params if upload else await _fields(call)
        key = routing_key(path, fields, headers.get("x-session-id"), namespace)
        return _Relayed(self._replicas.one(key, call))


class _Relayed(Response):
    """A replica's own answer, as it arrives. `patience` limits the wait for its start."""

    def __init__(
        self, batches: AsyncGenerator[list[Message], None], patience: float | None = None
    ) -> None:
        super().__init__()
        self._batches = batches
        self._patience = patience

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._batches) as batches:
            try:
                first = await self._first()
            except KVMemError as error:
                return await _safe(as_error(error, scope["path"]))(scope, receive, send)
            count = len(first)
            try:
                for message in first:
                    await send(message)
                async for batch in batches:
                    count += len(batch)
                    for message in batch:
                        await send(message)
            except KVMemError as error:
                if "event-stream" not in Headers(raw=first[0]["headers"]).get("content-type", ""):
                    raise
                await send(last_words(error, framing_of(scope["path"]), count))

    async def _first(self) -> list[Message]:
        try:
            async with asyncio.timeout(self._patience):
                return await anext(self._batches)
        except TimeoutError:
            raise EngineClosedError("no replica is ready") from None


async def _fields(call: Call) -> dict[str, Any]:
    try:
        return await bodies.parse_object(b"".join(call.body))
    except RefusedError:  # the replica knows whether the body or the route is wrong
        return {}


def _safe(response: Response) -> Response:
    response.raw_headers.extend(SAFETY_HEADERS)
    return response
