"""What callers reach. It holds no engine, and passes each request to the replicas it concerns."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from kvmem_core import wire
from kvmem_core.errors import EngineClosedError, KVMemError
from kvmem_core.server.access import Access
from kvmem_core.server.http import bodies
from kvmem_core.server.http.answers import as_error, last_words
from kvmem_core.server.http.failures import RefusedError
from kvmem_core.server.http.framing import framing_of
from kvmem_core.server.http.sending import SAFETY_HEADERS
from kvmem_core.server.protocols.responses.request import ResponseRequest
from kvmem_core.server.protocols.responses.routes import RECORDS_IN_SCOPE, RECORDS_PATH
from kvmem_core.server.replicas.affinity import routing_key
from kvmem_core.server.replicas.merge import FOR_EVERY_REPLICA, merged
from kvmem_core.server.replicas.relay import Call, Replicas, collect

MAX_IMPORT_BYTES = 2 << 30  # it passes through memory
_HEALTH_SECONDS = 10


class Front:
    """`namespace` and the request options `defaults` are those that the replicas fill in."""

    def __init__(
        self, replicas: Replicas, access: Access, namespace: str, defaults: Mapping[str, Any]
    ) -> None:
        self._replicas = replicas
        self._access = access
        self._namespace = namespace
        self._defaults = defaults

    async def respond(self, request: Request) -> Response:
        try:
            return _safe(await self._respond(request))
        except KVMemError as error:
            return _safe(as_error(error, request.scope["path"]))
        except ClientDisconnect:
            return Response(status_code=499)

    async def _respond(self, request: Request) -> Response:
        scope = request.scope
        headers = request.headers
        self._access.check_site(headers)
        path = scope["path"].removeprefix(scope["root_path"])
        route = f"{request.method} {path}"
        stored = request.method in ("GET", "DELETE") and path.startswith("/v1/responses/")
        if request.method != "POST" and route not in FOR_EVERY_REPLICA and not stored:
            patience = _HEALTH_SECONDS if path == "/health" else None
            return _Relayed(self._replicas.one("", Call.of(scope)), patience)
        # The replica checks the key too. Here it keeps a stranger's body from being read.
        if path.startswith(("/v1/agents", "/v1/dashboard")):
            self._access.authenticate_owner(headers)
        namespace = self._access.authenticate(headers) or self._namespace
        upload = path == "/v1/agents/import"
        limit = MAX_IMPORT_BYTES if upload else bodies.MAX_BODY_BYTES
        call = Call.of(scope, [piece async for piece in bodies.pieces(request, limit)])
        if stored or route in FOR_EVERY_REPLICA:
            answers = await self._replicas.every(call)
            if stored and request.method == "GET":  # whoever has it is enough
                answers = [a for a in answers if a and a.status == 200] or answers
            return await asyncio.to_thread(merged, route, answers)
        fields = request.query_params if upload else await _fields(call)
        records = await self._records(call, fields) if path.startswith("/v1/responses") else {}
        call.scope[RECORDS_IN_SCOPE] = records
        session = headers.get("x-session-id")
        filled = {**self._defaults, **fields}
        key = await asyncio.to_thread(routing_key, path, filled, session, namespace, records)
        if path == "/v1/agents/fork":
            return await self._fork(route, key, call)
        return _Relayed(self._replicas.one(key, call))

    async def _records(self, call: Call, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Gather the stored responses that a request refers to.

        Each stays on the replica that wrote it, while its agent may move.
        """
        try:
            keys = (await asyncio.to_thread(ResponseRequest.parse, fields)).record_keys()
        except RefusedError:  # a replica says why
            return {}
        if not keys:
            return {}
        scope = call.scope | {"path": call.scope["root_path"] + RECORDS_PATH}
        body = wire.dumps({"keys": keys, "namespace": fields.get("namespace")})
        answers = await self._replicas.every(Call(scope, [body]))
        found: dict[str, Any] = {}
        for answer in answers:
            if answer and answer.status == 200:
                found |= await asyncio.to_thread(json.loads, answer.body)
        if len(found) < len(keys) and not all(a and a.status < 500 for a in answers):
            raise EngineClosedError("a replica that may hold the response did not answer")
        return found

    async def _fork(self, route: str, key: str, call: Call) -> Response:
        """A fork lies beside its original, which need not be where its own id leads."""
        answer = await collect(self._replicas.one(key, call), "")
        return merged(route, [answer] if answer.status != 404 else await self._replicas.every(call))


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
        return await bodies.parse_object(bytearray().join(call.body))
    except RefusedError:  # the replica knows whether the body or the route is wrong
        return {}


def _safe(response: Response) -> Response:
    response.raw_headers.extend(SAFETY_HEADERS)
    return response
