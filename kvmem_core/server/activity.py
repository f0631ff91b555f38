"""What the server has done: recent requests for the dashboard, and Prometheus metrics."""

import collections
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from kvmem_core.types import AgentInfo, CacheInfo, Stats, Tier, Timing, Usage

RECENT_TURNS = 100

AgentName = tuple[str, str | None]  # a namespace and an id

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_GAUGES = {
    "memory_bytes": ("memory_bytes", "Cache memory in use."),
    "memory_budget": ("memory_budget_bytes", "The budget for cache memory."),
    "disk_bytes": ("disk_bytes", "Disk in use."),
    "disk_budget": ("disk_budget_bytes", "The budget for the cache folder."),
    "running": ("requests_running", "Requests in the batch."),
    "waiting": ("requests_waiting", "Requests in the queue."),
    "pending_uploads": ("pending_uploads", "Saved branches that the shared tier still lacks."),
}
_TOTALS = {
    "guessed_tokens": ("guessed_tokens", "Tokens computed ahead for guessed prompts."),
    "used_guessed_tokens": ("guessed_tokens_used", "Guessed tokens that a request then used."),
}


@dataclass(frozen=True)
class TurnSummary:
    """A finished request. It holds none of the conversation."""

    time: float
    namespace: str
    usage: Usage
    timing: Timing
    cache: CacheInfo
    model: str

    @property
    def name(self) -> AgentName:
        return self.namespace, self.cache.agent


@dataclass(frozen=True)
class Failure:
    """A request that was refused, failed or was cancelled.

    It has the error's code and not its message, which can quote the conversation.
    """

    time: float
    namespace: str
    agent: str | None
    route: str
    status: int
    code: str
    model: str | None

    @property
    def name(self) -> AgentName:
        return self.namespace, self.agent


class Activity:
    """One view of the traffic. No label takes its value from a request, so none can grow."""

    def __init__(self) -> None:
        self.turns: collections.deque[TurnSummary] = collections.deque(maxlen=RECENT_TURNS)
        # Apart from the turns, or a client that retries would push them all out.
        self.failures: collections.deque[Failure] = collections.deque(maxlen=RECENT_TURNS)
        self.in_flight = 0
        registry = CollectorRegistry()
        self._registry = registry

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"kvmem_{name}", text, labels, registry=registry)

        def seconds(name: str, text: str, *labels: str) -> Histogram:
            return Histogram(f"kvmem_{name}", text, labels, registry=registry, buckets=_SECONDS)

        self._turns = counter("turns", "Finished turns.", "source", "match")
        self._failures = counter("failures", "Refused, failed or abandoned requests.", "status")
        self._tokens = counter("tokens", "Tokens of finished turns.", "kind")
        self._drafted = counter("drafted_tokens", "Tokens that drafting proposed.")
        self._accepted = counter("accepted_tokens", "Drafted tokens that the model kept.")
        self._first_token = seconds("first_token_seconds", "Time to first token.", "source")
        self._total = seconds("turn_seconds", "Time for a whole turn.")
        self._totals = {field: counter(name, text) for field, (name, text) in _TOTALS.items()}
        self._counted = dict.fromkeys(_TOTALS, 0)
        self._agents = Gauge("kvmem_agents", "Agents.", ["tier"], registry=registry)
        self._gauges = {
            field: Gauge(f"kvmem_{name}", text, registry=registry)
            for field, (name, text) in _GAUGES.items()
        }

    def count_turn(self, turn: TurnSummary) -> None:
        usage = turn.usage
        self._turns.labels(turn.cache.source, turn.cache.match).inc()
        self._tokens.labels("reused").inc(usage.cached_tokens)
        self._tokens.labels("computed").inc(usage.prompt_tokens - usage.cached_tokens)
        self._tokens.labels("generated").inc(usage.completion_tokens)
        self._drafted.inc(usage.drafted_tokens)
        self._accepted.inc(usage.accepted_tokens)
        self._first_token.labels(turn.cache.source).observe(turn.timing.first_token)
        self._total.observe(turn.timing.total)

    def count_failure(self, status: int) -> None:
        self._failures.labels(status).inc()

    def forget(self, agents: Collection[AgentName]) -> None:
        """Drop these agents' recent requests. The metrics name no agent, so they stay."""
        turns = (turn for turn in self.turns if turn.name not in agents)
        self.turns = collections.deque(turns, RECENT_TURNS)
        failures = (failure for failure in self.failures if failure.name not in agents)
        self.failures = collections.deque(failures, RECENT_TURNS)

    def metrics(self, stats: Stats, agents: Sequence[AgentInfo]) -> bytes:
        for field, gauge in self._gauges.items():
            gauge.set(getattr(stats, field))
        for field, counter in self._totals.items():
            total = max(getattr(stats, field), self._counted[field])  # scrapes may overlap
            counter.inc(total - self._counted[field])
            self._counted[field] = total
        for tier in get_args(Tier):
            self._agents.labels(tier).set(sum(agent.tier == tier for agent in agents))
        return generate_latest(self._registry)
