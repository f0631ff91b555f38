"""kvmem's server on Ray Serve, with one engine a replica. docs/ray.md lists the options."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any

from kvmem._adapter import needs_extra
from kvmem_core.config import Config
from kvmem_core.engine.engine import Engine
from kvmem_core.errors import EngineClosedError
from kvmem_core.token_files import TokenFiles

with needs_extra("ray"):
    import ray
    from ray import serve
    from ray.exceptions import RayError
    from ray.serve.exceptions import RayServeException
    from ray.serve.handle import DeploymentHandle
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.types import Message

    from kvmem_core.server.app import create_app
    from kvmem_core.server.replicas import relay
    from kvmem_core.server.replicas.front import Front
    from kvmem_core.server.replicas.settings import Settings

__all__ = ["app"]

_ROUTING = {
    "request_router_class": "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter",
    # With a fallback, a replica that takes 0.1 s to answer Ray's probe would lose the agent.
    "request_router_kwargs": {"num_fallback_replicas": 0},
}
# Ray lets more in than the engine's queue holds, so that a full queue is a 429 and not a wait.
_SPARE_REQUESTS = 64
_FRONT_REQUESTS = 16_384


def app(args: Mapping[str, Any]) -> serve.Application:
    """The deployments `front` and `engine`, for `serve.run` or a config's `import_path`."""
    settings = Settings.parse(args)
    gpus = int(_has_gpus()) if settings.num_gpus is None else settings.num_gpus
    engines = serve.deployment(
        name="engine",
        num_replicas=settings.num_replicas,
        ray_actor_options={"num_cpus": settings.num_cpus, "num_gpus": gpus},
        max_ongoing_requests=settings.max_requests + _SPARE_REQUESTS,
        request_router_config=_ROUTING,
        health_check_period_s=2,  # a dead replica's agents wait for this
        graceful_shutdown_timeout_s=120,
    )(_Replica)
    front = serve.deployment(
        name="front",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=_FRONT_REQUESTS,
        graceful_shutdown_timeout_s=120,
    )(_Ingress)
    return front.bind(engines.bind(settings), settings)


def _has_gpus() -> bool:
    if ray.is_initialized():
        return bool(ray.cluster_resources().get("GPU"))
    from kvmem_core.backends import device  # `serve run` builds before it connects

    return device.kind() == "cuda"


class _Replica:
    def __init__(self, settings: Settings) -> None:
        self._engine = Engine(settings.model, **settings.engine)
        access = dataclasses.replace(settings.access, hosts=None)  # the front checks the Host
        self._app = create_app(
            self._engine,
            access,
            max_requests=settings.max_requests,
            embedding_model=settings.embedding_model,
            **settings.defaults,
        )
        self._id = serve.get_replica_context().replica_id.unique_id

    async def stream(self, call: relay.Call) -> AsyncGenerator[list[Message], None]:
        async with contextlib.aclosing(relay.stream(self._app, call)) as batches:
            async for batch in batches:
                yield batch

    async def answer(self, call: relay.Call) -> relay.Answer:
        return await relay.collect(relay.stream(self._app, call), self._id)

    async def check_health(self) -> None:
        if self._engine.closed:
            raise EngineClosedError("the engine has died; the replica's log has the cause")

    async def __del__(self) -> None:
        """Ray awaits this once the replica's requests have ended."""
        if hasattr(self, "_engine"):
            await asyncio.to_thread(self._engine.close)


class _Ingress:
    """Ray's proxy routes by a header alone, and an agent's id is mostly in the body."""

    def __init__(self, engines: DeploymentHandle, settings: Settings) -> None:
        # Ray has no public way to ask where its proxies listen.
        client: Any = serve.context._get_global_client()  # noqa: SLF001
        access = settings.access.listening_on(client.http_config.host or "")
        self._token_files = TokenFiles(access.token)
        if not access.keys:
            host = client.http_config.host
            host = "127.0.0.1" if host == "localhost" else host
            self._token_files.publish(host, client.http_config.port)
        namespace = Config.parse(settings.engine).namespace
        self._front = Front(_Replicas(engines), access, namespace, settings.defaults)

    async def __call__(self, request: Request) -> Response:
        return await self._front.respond(request)


class _Replicas:
    def __init__(self, engines: DeploymentHandle) -> None:
        self._engines = engines

    async def one(self, key: str, call: relay.Call) -> AsyncGenerator[list[Message], None]:
        engines = self._engines.options(method_name="stream", stream=True, session_id=key)
        batches: Any = engines.remote(call)
        try:
            with _losing():
                async for batch in batches:
                    yield batch
        except (asyncio.CancelledError, GeneratorExit):
            batches.cancel()
            raise

    async def every(self, call: relay.Call) -> list[relay.Answer | None]:
        with _losing():
            pending = self._engines.broadcast("answer", call)
            results = await pending.results_async(return_exceptions=True)
        return [result if isinstance(result, relay.Answer) else None for result in results]


@contextlib.contextmanager
def _losing() -> Iterator[None]:
    try:
        yield
    except (RayError, RayServeException) as error:
        # Ray's own message has addresses and a traceback in it.
        message = f"a replica is lost or not ready ({type(error).__name__}); try again"
        raise EngineClosedError(message) from error
