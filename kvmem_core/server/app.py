"""The ASGI app: its routes, and what happens around every request."""

import contextlib
import logging

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvmem_core import limits
from kvmem_core.engine.engine import Engine
from kvmem_core.errors import KVMemError
from kvmem_core.server import agent_routes, client_routes, openai_routes, status_routes
from kvmem_core.server.access import Access
from kvmem_core.server.caller import Caller, Service
from kvmem_core.server.failures import RefusedError
from kvmem_core.server.responses import as_error

log = logging.getLogger("kvmem")

ROUTERS = (openai_routes.router, client_routes.router, agent_routes.router, status_routes.router)

_ABANDONED = 499  # nginx's status for a caller that left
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


def create_app(
    engine: Engine, access: Access | None = None, *, max_requests: int = limits.MAX_QUEUED_REQUESTS
) -> FastAPI:
    """Whoever opened the engine closes it. By default, only a loopback Host is answered."""
    # FastAPI's own documentation pages load scripts from other sites.
    app = FastAPI(title="kvmem", openapi_url=None, redirect_slashes=False)
    for router in ROUTERS:
        app.include_router(router)
    app.add_exception_handler(HTTPException, _no_route)
    app.add_middleware(_Guard, service=Service(engine, access or Access(), max_requests))
    return app


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"this server has no {request.method} {request.scope['path']}"
    response = as_error(RefusedError(message, error.status_code, "unknown_url"))
    response.headers.update(error.headers or {})
    return response


class _Guard:
    """Checks where a request comes from, and turns whatever goes wrong into an answer."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = False

        async def answer(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                message["headers"] = [*message["headers"], *SAFETY_HEADERS]
                if message["status"] >= 400:
                    caller.failed(message["status"])
            await send(message)

        with contextlib.ExitStack() as exits:
            scope["kvmem.caller"] = caller = Caller(self._service, exits)
            try:
                self._service.access.check_site(Headers(scope=scope))
                await self._app(scope, receive, answer)
            except ClientDisconnect:
                caller.failed(_ABANDONED)
            except Exception as error:
                if started:
                    raise
                if not isinstance(error, KVMemError):
                    log.exception("%s %r failed", scope["method"], scope["path"])
                    error = KVMemError("the server failed; its log has the cause")
                await as_error(error)(scope, receive, answer)
