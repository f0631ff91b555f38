"""The engine as one request may use it. Every route takes its namespace from here."""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request

from kvmem_core.engine.engine import Engine
from kvmem_core.errors import QueueFullError
from kvmem_core.options import Options, check_name
from kvmem_core.server.access import Access
from kvmem_core.server.activity import Activity
from kvmem_core.server.failures import RefusedError
from kvmem_core.types import AgentInfo, Chunk, Reply, Stats


class Service:
    """What all requests share. Only the event loop's thread changes it."""

    def __init__(self, engine: Engine, access: Access, max_requests: int) -> None:
        self.engine = engine
        self.access = access
        self.max_requests = max_requests
        # None sees everything. A namespace has a view of its own only if a key is tied to it.
        self.activity = {view: Activity() for view in (None, *access.namespaces)}

    def views(self, namespace: str | None) -> list[Activity]:
        return [self.activity[view] for view in {None, namespace} if view in self.activity]


@dataclass
class Caller:
    service: Service
    exits: contextlib.ExitStack  # closed when the response has ended
    tied: str | None = None

    @property
    def engine(self) -> Engine:
        return self.service.engine

    @property
    def activity(self) -> Activity:
        return self.service.activity[self.tied]

    def namespace(self, asked: Any = None) -> str:
        if asked is None:
            return self.tied or self.engine.namespace
        if self.tied not in (None, check_name("namespace", asked)):
            message = f"this API key is tied to the namespace {self.tied!r}"
            raise RefusedError(message, 403, "namespace_not_allowed", param="namespace")
        return asked

    def admit(self) -> None:
        """Before the body is read, so that a full queue costs neither memory nor tokenizing."""
        if (count := self.service.activity[None].in_flight) >= self.service.max_requests:
            raise QueueFullError(f"the queue is full, with {count} requests; try again shortly")
        self.exits.enter_context(self._in_flight())

    def failed(self, status: int) -> None:
        for view in self.service.views(self.tied):
            view.failed(status)

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        Options.parse(given)  # a name such as `self` must not reach a call's keywords
        return {**given, "namespace": self.namespace(given.get("namespace"))}

    async def chat(self, messages: Any, given: Mapping[str, Any]) -> Reply:
        options = self.options(given)
        return self._finished(options, await self.engine.achat(messages, **options))

    async def prime(self, messages: Any, given: Mapping[str, Any]) -> Reply:
        options = self.options(given)
        reply = await self.engine._wait_async(messages, options, generate=False)
        return self._finished(options, reply)

    async def stream(self, messages: Any, given: Mapping[str, Any]) -> AsyncGenerator[Chunk, None]:
        options = self.options(given)
        async with contextlib.aclosing(self.engine.astream(messages, **options)) as chunks:
            async for chunk in chunks:
                if chunk.reply:
                    self._finished(options, chunk.reply)
                yield chunk

    def visible_agents(self) -> list[AgentInfo]:
        return self.engine.agents._list(self.tied, None)

    def stats(self, agents: Sequence[AgentInfo] | None = None) -> Stats:
        """For a tied key, its own share: the totals would show what the others are doing."""
        stats = self.engine.stats()
        if not self.tied:
            return stats
        agents = self.visible_agents() if agents is None else agents
        return dataclasses.replace(
            stats,
            memory_bytes=sum(agent.memory_bytes for agent in agents),
            disk_bytes=sum(agent.disk_bytes for agent in agents),
            running=self.activity.in_flight,
            waiting=0,
            pending_uploads=0,
        )

    def _finished(self, options: Mapping[str, Any], reply: Reply) -> Reply:
        for view in self.service.views(options["namespace"]):
            view.finished(options["namespace"], reply)
        return reply

    @contextlib.contextmanager
    def _in_flight(self) -> Iterator[None]:
        views = self.service.views(self.tied)
        for view in views:
            view.in_flight += 1
        try:
            yield
        finally:
            for view in views:
                view.in_flight -= 1


async def _authenticated(request: Request) -> Caller:
    caller: Caller = request.scope["kvmem.caller"]
    caller.tied = caller.service.access.authenticate(request.headers)
    return caller


Authenticated = Annotated[Caller, Depends(_authenticated)]
