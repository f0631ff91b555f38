"""What all of a server's requests share."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import anyio

from kvmem_core.server.access import Access
from kvmem_core.server.activity import Activity, AgentName
from kvmem_core.server.models import Models
from kvmem_core.token_files import TokenFiles

_STATUS_THREADS = 4


class Service:
    """Only the event loop's thread changes it."""

    def __init__(
        self, models: Models, access: Access, max_requests: int, defaults: Mapping[str, Any]
    ) -> None:
        self.models = models
        self.access = access
        self.max_requests = max_requests
        self.defaults = defaults
        self.token_files = TokenFiles(access.token)
        # None sees everything. A namespace has a view of its own only if a key is tied to it.
        self.activity = {view: Activity() for view in (None, *access.namespaces)}
        self.streaming_responses: dict[str, Any] = {}  # by id, since a client may delete one
        # Flushes and exports can take every shared thread, and must not hold up a scrape.
        self.status_threads = anyio.CapacityLimiter(_STATUS_THREADS)
        self._watchers: dict[object, set[AgentName]] = {}

    def views(self, namespace: str | None) -> list[Activity]:
        return [self.activity[view] for view in {None, namespace} if view in self.activity]

    def forget(self, agent: AgentName) -> None:
        """Remove a deleted agent from the recent requests, and keep its running ones out."""
        for view in self.activity.values():
            view.forget({agent})
        for deleted in self._watchers.values():
            deleted.add(agent)

    @contextlib.contextmanager
    def watching_deletions(self) -> Iterator[set[AgentName]]:
        """Yield a set that collects the agents that are deleted until the block ends."""
        key = object()
        self._watchers[key] = set()
        try:
            yield self._watchers[key]
        finally:
            del self._watchers[key]
