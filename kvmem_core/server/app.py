"""The ASGI app: its routes, and what happens around every request."""

import contextlib
import logging

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from kvmem_core import limits
from kvmem_core.engine.engine import Engine
from kvmem_core.errors import KVMemError
from kvmem_core.server.access import Access
from kvmem_core.server.caller import Caller
from kvmem_core.server.defaults import request_defaults
from kvmem_core.server.http.answers import as_error
from kvmem_core.server.http.failures import RefusedError
from kvmem_core.server.http.sending import Sender
from kvmem_core.server.models import Models
from kvmem_core.server.protocols.completions import routes as completions
from kvmem_core.server.protocols.messages import routes as messages
from kvmem_core.server.protocols.responses import routes as responses
from kvmem_core.server.routes import agents, embeddings, status
from kvmem_core.server.routes import engine as engine_routes
from kvmem_core.server.routes import models as model_routes
from kvmem_core.server.service import Service

log = logging.getLogger("kvmem")

ROUTERS = (
    completions.router,
    responses.router,
    messages.router,
    embeddings.router,
    model_routes.router,
    engine_routes.router,
    agents.router,
    status.router,
)

_ABANDONED = 499  # nginx's status for a caller that left


def create_app(
    engine: Engine | Models,
    access: Access | None = None,
    *,
    max_requests: int = limits.MAX_QUEUED_REQUESTS,
    embedding_model: str | None = None,
    volatile: str | bool | None = None,
) -> FastAPI:
    """Build the ASGI app for an engine, or for several. Whoever opened them closes them.

    By default it answers only a loopback Host, chat needs no key, and the stored agents need
    `access.token`, which `Client` finds by itself.
    """
    models = engine if isinstance(engine, Models) else Models.of(engine)
    # FastAPI's own documentation pages load scripts from other sites.
    app = FastAPI(title="kvmem", openapi_url=None, redirect_slashes=False)
    app.state.embedding_model = embedding_model
    for router in ROUTERS:
        app.include_router(router)
    app.add_exception_handler(HTTPException, _no_route)
    app.state.service = Service(
        models, access or Access(), max_requests, request_defaults(volatile)
    )
    app.add_middleware(_Guard, service=app.state.service)
    return app


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"this server has no {request.method} {request.scope['path']}"
    raise RefusedError(message, error.status_code, "unknown_url", headers=error.headers)


class _Guard:
    """Checks where a request comes from, and turns whatever goes wrong into an answer."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # Under another ASGI server, the first request is how the app learns its address.
        if scope.get("server") and not self._service.access.keys:
            self._service.token_files.publish(*scope["server"])
        answer = Sender(send)
        with contextlib.ExitStack() as exits:
            route = f"{scope['method']} {scope['path'].removeprefix(scope.get('root_path', ''))}"
            caller = Caller(self._service, exits, route)
            scope["kvmem.caller"] = caller
            try:
                self._service.access.check_site(Headers(scope=scope))
                await self._app(scope, receive, answer)
            except ClientDisconnect:
                caller.failed(_ABANDONED, "cancelled")
            except Exception as error:
                if answer.started:
                    raise
                if not isinstance(error, KVMemError):
                    log.exception("%s %r failed", scope["method"], scope["path"])
                    error = KVMemError("the server failed; its log has the cause")
                refusal = RefusedError.of(error)
                caller.failed(refusal.status, refusal.code)
                await as_error(refusal, scope["path"])(scope, receive, answer)
