"""Health, metrics and the dashboard."""

import collections
from importlib import resources

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import PositiveInt

from kvmem_core.server.caller import Caller, WithEngines, check_owner
from kvmem_core.server.http.answers import as_json
from kvmem_core.types import AgentInfo, Stats
from kvmem_core.validation import validate

router = APIRouter()

SHOWN_AGENTS = 200
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SCRIPTS = ("page.js", "actions.js", "api.js", "dom.js", "view.js")
_ASSETS = dict.fromkeys(_SCRIPTS, "text/javascript")
_ASSETS |= {"page.css": "text/css", "icon.svg": "image/svg+xml"}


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


@router.get("/v1/dashboard", dependencies=[Depends(check_owner)])
async def overview(caller: WithEngines, search: str = "", pages: str = "1") -> Response:
    """List the latest agents whose id or namespace has `search` in it, `pages` times 200."""
    limit = SHOWN_AGENTS * validate(PositiveInt, pages, "pages")
    stats, agents = await run_in_threadpool(_survey, caller)
    text, models = search.casefold(), caller.service.models
    found = [a for a in agents if text in a.id.casefold() or text in a.namespace.casefold()]
    return as_json(
        {
            "model": caller.engine.model,
            "models": models.names,
            "loaded": list(models.loaded),
            "namespace": caller.tied,
            "stats": stats,
            "tiers": collections.Counter(agent.tier for agent in agents),
            "agents": found[:limit],
            "matching": len(found),
            "limit": limit,
            "turns": list(caller.activity.turns),
            "failures": list(caller.activity.failures),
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
