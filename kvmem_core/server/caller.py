"""The engines as one request may use them. Every route takes its namespace from here."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Coroutine,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Request, Response

from kvmem_core import limits
from kvmem_core.cache.naming import scoped_agent
from kvmem_core.engine.all_agents import AllAgents
from kvmem_core.engine.engine import Engine
from kvmem_core.engine.handle import Handle
from kvmem_core.errors import QueueFullError, RequestTimeoutError
from kvmem_core.options import Options, check_name
from kvmem_core.server.activity import Activity, AgentName, Failure, TurnSummary
from kvmem_core.server.http.answers import while_connected
from kvmem_core.server.http.bodies import read_object
from kvmem_core.server.http.failures import RefusedError
from kvmem_core.server.models import TOTALS
from kvmem_core.server.service import Service
from kvmem_core.types import AgentInfo, Chunk, Reply, Stats


class Stream(NamedTuple):
    """A request that has been submitted. Closing `chunks` cancels it."""

    prompt_tokens: int
    agent: str
    chunks: AsyncGenerator[Chunk, None]


@dataclass
class Caller:
    service: Service
    exits: contextlib.ExitStack  # closed when the response has ended
    route: str
    tied: str | None = None  # the namespace that the caller's key is tied to
    model: str | None = None  # the served model that the request asks for, once that is known
    deleted: set[AgentName] = field(default_factory=set)  # while the request was in the queue
    asked: Mapping[str, Any] = field(default_factory=dict)  # the options, checked or not
    engine: Engine = field(init=False)  # set by `use` or `use_all`
    engines: Sequence[Engine] = ()  # set by `use_all`

    @property
    def activity(self) -> Activity:
        return self.service.activity[self.tied]

    @property
    def agents(self) -> AllAgents:
        return AllAgents(self.engines, self.engine)

    async def use(self, model: str | None) -> None:
        """Choose `engine` by name, and wait until it is loaded, within the options' `timeout`."""
        try:
            async with asyncio.timeout(self.asked.get("timeout")):
                self.engine = await self.service.models.use(model, self.exits)
        except TimeoutError:
            raise RequestTimeoutError("the request timed out before its model had loaded") from None

    async def use_all(self, model: str | None) -> None:
        """Hold every loaded engine in `engines`. Only a model that is named is loaded for it."""
        if model is not None:
            await self.use(model)
        self.engines = await self.service.models.use_loaded(self.exits)
        if model is None:
            self.engine = self.engines[0]

    def namespace(self, asked: Any = None) -> str:
        if asked is None:
            return self.tied or self.service.models.namespace
        if self.tied not in (None, check_name("namespace", asked)):
            message = f"this API key is tied to the namespace {self.tied!r}"
            raise RefusedError(message, 403, "namespace_not_allowed", param="namespace")
        return asked

    def admit(self) -> None:
        """Take a place in the queue until the response ends, or raise `QueueFullError`."""
        count = self.service.activity[None].in_flight
        if count >= self.service.max_requests:
            raise QueueFullError(f"the queue is full, with {count} requests; try again shortly")
        self.exits.enter_context(self._in_flight())
        self.deleted = self.exits.enter_context(self.service.watching_deletions())

    def failed(self, status: int, code: str) -> None:
        """Record that the request was refused, failed or was cancelled."""
        namespace = self.tied or _name(self.asked.get("namespace")) or self.namespace()
        agent = _name(self.asked.get("agent"))
        if agent:
            scope = (_name(self.asked.get(option)) for option in ("user", "cache_salt"))
            agent = scoped_agent(agent, *scope)
        route = self.route[: limits.MAX_NAME_CHARS]
        failure = Failure(time.time(), namespace, agent, route, status, code, self.model)
        asked_a_model = route.startswith("POST ") and not route.startswith("POST /v1/agents/")
        for view in self.service.views(self.tied):
            view.count_failure(status)
            if asked_a_model and failure.name not in self.deleted:
                view.failures.appendleft(failure)

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Check a request's options, and fill in the namespace and the server's defaults."""
        self.asked = given
        Options.parse(given)  # a name such as `self` must not reach a call's keywords
        options = {**given, "namespace": self.namespace(given.get("namespace"))}
        for name, default in self.service.defaults.items():
            if options.get(name) is None:
                options[name] = default
        self.asked = options
        return options

    async def chat(self, messages: Any, given: Mapping[str, Any]) -> Reply:
        options = self.options(given)
        return self._finished(options, await (await self._submit(messages, options)))

    async def prime(self, messages: Any, given: Mapping[str, Any]) -> Reply:
        options = self.options(given)
        return self._finished(options, await (await self._submit(messages, options, prime=True)))

    async def count_tokens(self, messages: Any, given: Mapping[str, Any]) -> int:
        return await asyncio.to_thread(self.engine.count_tokens, messages, **self.options(given))

    async def stream(
        self, messages: Any, given: Mapping[str, Any], *, pieces: bool = True
    ) -> Stream:
        """Submit a request before the response starts, so that a bad one gets its own status.

        Without `pieces`, only a chunk with the reply comes.
        """
        options = self.options(given)
        handle = await self._submit(messages, options)

        async def recorded() -> AsyncGenerator[Chunk, None]:
            with handle:
                if not pieces:
                    yield Chunk(reply=self._finished(options, await handle))
                    return
                async with contextlib.aclosing(aiter(handle)) as chunks:
                    async for chunk in chunks:
                        if chunk.reply:
                            self._finished(options, chunk.reply)
                        yield chunk

        return Stream(handle.prompt_tokens, handle.agent, recorded())

    def visible_agents(self) -> list[AgentInfo]:
        return self.agents.list(namespace=self.tied)

    def stats(self, agents: Sequence[AgentInfo] | None = None) -> Stats:
        """Sum the engines' stats. A tied key gets its own share, so as not to see the others'."""
        each = [engine.stats() for engine in self.engines]
        summed = ("memory_bytes", "memory_budget", "running", "waiting", *TOTALS)
        sums = {name: sum(getattr(one, name) for one in each) for name in summed}
        sums["waiting"] += self.service.models.waiting
        for name in TOTALS:
            sums[name] += self.service.models.unloaded_totals[name]
        stats = dataclasses.replace(each[0], **sums)  # the disk's figures are shared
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
            guessed_tokens=0,
            used_guessed_tokens=0,
        )

    async def _submit(self, messages: Any, options: dict[str, Any], prime: bool = False) -> Handle:
        """Submit a request, which is cancelled when the response ends."""
        return self.exits.enter_context(await self.engine.asubmit(messages, prime=prime, **options))

    def _finished(self, options: Mapping[str, Any], reply: Reply) -> Reply:
        namespace = options["namespace"]
        turn = TurnSummary(
            time.time(), namespace, reply.usage, reply.timing, reply.cache, reply.model
        )
        for view in self.service.views(namespace):
            view.count_turn(turn)
            if turn.name not in self.deleted:
                view.turns.appendleft(turn)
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


def _name(value: object) -> str | None:
    """Bound a name that the request gave and that may not have been checked."""
    return value[: limits.MAX_NAME_CHARS] if isinstance(value, str) else None


async def _authenticated(request: Request) -> Caller:
    caller: Caller = request.scope["kvmem.caller"]
    caller.tied = caller.service.access.authenticate(request.headers)
    return caller


Authenticated = Annotated[Caller, Depends(_authenticated)]


async def _with_engines(caller: Authenticated, model: str | None = None) -> Caller:
    await caller.use_all(model)
    return caller


# For routes that look at every loaded engine. They load one only if the query's `model` names it.
WithEngines = Annotated[Caller, Depends(_with_engines)]


async def check_owner(request: Request) -> None:
    """A dependency of the routes that show or change the stored agents."""
    request.scope["kvmem.caller"].service.access.authenticate_owner(request.headers)


def queued(
    handler: Callable[[Request, Caller, dict[str, Any]], Coroutine[Any, Any, Response]],
) -> Callable[[Request, Caller], Awaitable[Response]]:
    """Make a route that takes a place in the queue, and is cancelled if its caller leaves.

    `handler` gets the JSON body as its third argument.
    """

    async def route(request: Request, caller: Authenticated) -> Response:
        caller.admit()  # first, so that a full queue costs neither memory nor tokenizing
        body = await read_object(request)
        named = request.query_params.get("model", body.get("model"))
        caller.model = caller.service.models.find(named)
        return await while_connected(request.receive, handler(request, caller, body))

    return route
