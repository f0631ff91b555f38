"""One answer from those of all replicas."""

import collections
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fastapi import Response
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from kvmem_core.errors import EngineClosedError
from kvmem_core.server.activity import RECENT_TURNS
from kvmem_core.server.http.answers import as_json
from kvmem_core.server.replicas.relay import Answer
from kvmem_core.server.routes.status import METRICS_TYPE, SHOWN_AGENTS

Json = dict[str, Any]


def merged(route: str, answers: Sequence[Answer | None]) -> Response:
    """A read makes do with the replicas that answer. A change must have reached them all."""
    given = [answer for answer in answers if answer]
    done = [answer for answer in given if answer.status == 200]
    failed = [answer for answer in given if answer.status not in (200, 404)]
    read = _READS.get(route)
    if read and done:
        return read(done)
    lost = len(answers) - len(given)
    if lost:
        raise EngineClosedError(f"{lost} of {len(answers)} replicas did not answer; try again")
    first = (failed or done or given)[0]
    return Response(first.body, first.status, media_type="application/json")


def _bodies(answers: Sequence[Answer]) -> list[Json]:
    return [json.loads(answer.body) for answer in answers]


def _latest(agents: Iterable[Json]) -> list[Json]:
    """An agent that has moved is known to several replicas."""
    found: dict[tuple[str, str], Json] = {}
    for agent in sorted(agents, key=lambda agent: (-agent["last_used"], -agent["memory_bytes"])):
        found.setdefault((agent["namespace"], agent["id"]), agent)
    return list(found.values())


def _sums(counts: Iterable[Json]) -> Json:
    total: collections.Counter[str] = collections.Counter()
    for each in counts:
        total.update(each)
    return dict(total)


def _agents(answers: Sequence[Answer]) -> Response:
    agents = _latest(agent for body in _bodies(answers) for agent in body["data"])
    return as_json({"object": "list", "data": agents})


def _dashboard(answers: Sequence[Answer]) -> Response:
    bodies = _bodies(answers)

    def recent(kind: str) -> list[Json]:
        items = (item for body in bodies for item in body.get(kind, ()))
        return sorted(items, key=lambda item: -item["time"])[:RECENT_TURNS]

    listed = [agent for body in bodies for agent in body["agents"]]
    agents = _latest(listed)
    unlisted = sum(body.get("matching", 0) for body in bodies) - len(listed)
    whole = {
        "loaded": sorted({name for body in bodies for name in body.get("loaded", ())}),
        "stats": _sums(body["stats"] for body in bodies),
        "tiers": _sums(body["tiers"] for body in bodies),
        "agents": agents[: bodies[0].get("limit", SHOWN_AGENTS)],
        "matching": len(agents) + max(0, unlisted),
        "turns": recent("turns"),
        "failures": recent("failures"),
    }
    return as_json(bodies[0] | whole)


class _Labelled(Collector):
    """Each replica keeps its own series: a summed counter would fall when one is lost."""

    def __init__(self, answers: Sequence[Answer]) -> None:
        self._answers = answers

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for answer in self._answers:
            for part in text_string_to_metric_families(answer.body.decode()):
                family = Metric(part.name, part.documentation, part.type)
                families.setdefault(part.name, family).samples.extend(
                    sample._replace(labels=sample.labels | {"replica": answer.replica})
                    for sample in part.samples
                )
        return families.values()


def _metrics(answers: Sequence[Answer]) -> Response:
    registry = CollectorRegistry()
    registry.register(_Labelled(answers))
    return Response(generate_latest(registry), media_type=METRICS_TYPE)


_READS: dict[str, Callable[[Sequence[Answer]], Response]] = {
    "GET /metrics": _metrics,
    "GET /v1/dashboard": _dashboard,
    "GET /v1/engine/stats": lambda answers: as_json(_sums(_bodies(answers))),
    "GET /v1/agents": _agents,
    "POST /v1/agents/get": lambda answers: as_json(_latest(_bodies(answers))[0]),
}
# Any replica may hold a copy of an agent, from before it moved.
_CHANGES = ("agents/delete", "agents/evict", "agents/pin", "agents/unpin", "engine/flush")

FOR_EVERY_REPLICA = frozenset([*_READS, *(f"POST /v1/{path}" for path in _CHANGES)])
