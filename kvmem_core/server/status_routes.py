"""Health, metrics and the dashboard."""

import collections
from importlib import resources

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from kvmem_core.server.caller import Caller, WithEngines
from kvmem_core.server.responses import as_json
from kvmem_core.types import AgentInfo, Stats

router = APIRouter()

SHOWN_AGENTS = 200
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_ASSETS = {"page.js": "text/javascript", "page.css": "text/css", "icon.svg": "image/svg+xml"}


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    """Needs no key, and does not wait for the engine's step."""
    if request.scope["kvmem.caller"].service.models.closed:
        return as_json({"status": "closed"}, 503)
    return as_json({"status": "ok"})


@router.get("/metrics")
async def metrics(caller: WithEngines) -> Response:
    stats, agents = await run_in_threadpool(_survey, caller)
    return Response(caller.activity.metrics(stats, agents), media_type=METRICS_TYPE)


@router.get("/v1/dashboard")
async def overview(caller: WithEngines) -> Response:
    stats, agents = await run_in_threadpool(_survey, caller)
    return as_json(
        {
            "model": caller.engine.model,
            "namespace": caller.tied,
            "stats": stats,
            "tiers": collections.Counter(agent.tier for agent in agents),
            "agents": agents[:SHOWN_AGENTS],
            "turns": list(caller.activity.turns),
        }
    )


# The page holds no data, so it needs no key: it is what asks for one.
@router.get("/")
def page() -> Response:
    return _file("index.html", "text/html")


@router.get("/dashboard/{name}")
def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404)
    return _file(name, _ASSETS[name])


def _file(name: str, media_type: str) -> Response:
    file = resources.files("kvmem_core.server") / "dashboard" / name
    return Response(file.read_bytes(), media_type=media_type)


def _survey(caller: Caller) -> tuple[Stats, list[AgentInfo]]:
    agents = caller.visible_agents()
    return caller.stats(agents), agents
