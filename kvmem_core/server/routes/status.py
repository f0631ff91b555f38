"""Health, metrics and the dashboard."""

import collections
import time
from importlib import resources

import anyio.to_thread
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from pydantic import PositiveInt

from kvmem_core.server.activity import Activity
from kvmem_core.server.caller import Caller, WithEngines, check_owner
from kvmem_core.server.http.answers import as_json
from kvmem_core.types import AgentInfo, Stats
from kvmem_core.validation import validate

router = APIRouter()

SHOWN_AGENTS = 200
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SCRIPTS = ("page.js", "actions.js", "api.js", "dom.js", "focus.js", "view.js")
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
    """Needs no token: it names no agent, and a scraper could not follow a token's changes."""
    stats, agents = await _survey(caller)
    return Response(caller.activity.metrics(stats, agents), media_type=METRICS_TYPE)


@router.get("/v1/dashboard", dependencies=[Depends(check_owner)])
async def overview(caller: WithEngines, search: str = "", pages: str = "1") -> Response:
    """List the latest agents that match `search`, `pages` times 200 of them."""
    limit = SHOWN_AGENTS * validate(PositiveInt, pages, "pages")
    began = time.time()
    stats, agents = await _survey(caller)
    if stats.disk_budget:
        _forget_vanished(caller.activity, agents, began)
    usual = caller.namespace()
    found = [agent for agent in agents if _matches(agent, search.casefold(), usual)]
    return as_json(
        {
            "model": caller.engine.model,
            "models": caller.service.models.names,
            "loaded": list(caller.service.models.loaded),
            "namespace": caller.tied,
            "default_namespace": usual,
            "needs_key": bool(caller.service.access.keys),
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
async def page() -> Response:
    return _file("index.html", "text/html")


@router.get("/dashboard/{name}")
async def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404)
    return _file(name, _ASSETS[name])


def _file(name: str, media_type: str) -> Response:
    file = resources.files("kvmem_core.server") / "dashboard" / name
    return Response(file.read_bytes(), media_type=media_type)


async def _survey(caller: Caller) -> tuple[Stats, list[AgentInfo]]:
    def survey() -> tuple[Stats, list[AgentInfo]]:
        agents = caller.visible_agents()
        return caller.stats(agents), agents

    return await anyio.to_thread.run_sync(survey, limiter=caller.service.status_threads)


def _matches(agent: AgentInfo, search: str, default_namespace: str) -> bool:
    """Search only what the page shows, which leaves out the default namespace."""
    shown = [agent.id, agent.label]
    if agent.namespace != default_namespace:
        shown.append(agent.namespace)
    return any(search in text.casefold() for text in shown)


def _forget_vanished(activity: Activity, agents: list[AgentInfo], listed_at: float) -> None:
    """Drop the requests of agents that are gone: another process may have deleted them."""
    stored = {(agent.namespace, agent.id) for agent in agents}
    newer = {turn.name for turn in activity.turns if turn.time >= listed_at}
    activity.forget({turn.name for turn in activity.turns} - newer - stored)
