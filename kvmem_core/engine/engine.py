"""`Engine`: what a program holds. It prepares requests on the caller's thread."""

import asyncio
import contextlib
import functools
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Generator, Mapping
from types import TracebackType
from typing import Any, Self, Unpack

from kvmem_core.config import Config, EngineArguments
from kvmem_core.engine.agents import Agents
from kvmem_core.engine.prepare import prepare
from kvmem_core.engine.request import Event, Request
from kvmem_core.engine.worker import Worker
from kvmem_core.errors import (
    StorageError,
    UnsupportedModelError,
)
from kvmem_core.options import ChatArguments, Messages, Options
from kvmem_core.types import Chunk, Reply, Stats


class Engine:
    """One model, and the caches of the agents that use it. Safe from any thread.

    `model` is a Hugging Face id or a local folder. docs/api.md lists the options.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Unpack[EngineArguments]) -> None:
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise UnsupportedModelError(f"model must be a hub id or a folder, not {model!r}")
        config = Config.parse(options)
        self.model = os.fspath(model)
        self.namespace = config.namespace
        self._worker = worker = Worker(self.model, config)
        self.context_length: int = worker.core.model.context_length
        self._chat = worker.core.chat
        self.agents = Agents(worker, config.namespace, self.prime)
        # An engine that nobody holds any more saves its turns and frees the model.
        weakref.finalize(self, worker.stop).atexit = False

    @property
    def closed(self) -> bool:
        return self._worker.closed

    def chat(self, messages: Messages, **options: Unpack[ChatArguments]) -> Reply:
        return self._wait(self._prepare(messages, options))

    async def achat(self, messages: Messages, **options: Unpack[ChatArguments]) -> Reply:
        return await self._wait_async(messages, options)

    def stream(
        self, messages: Messages, **options: Unpack[ChatArguments]
    ) -> Generator[Chunk, None, None]:
        """Leaving the loop cancels the request."""
        request = self._prepare(messages, options)
        request.streaming = True
        return self._events(request)

    async def astream(
        self, messages: Messages, **options: Unpack[ChatArguments]
    ) -> AsyncGenerator[Chunk, None]:
        request = await asyncio.to_thread(self._prepare, messages, options)
        request.streaming = True
        async with contextlib.aclosing(self._events_async(request)) as chunks:
            async for chunk in chunks:
                yield chunk

    def prime(self, messages: Messages, **options: Unpack[ChatArguments]) -> Reply:
        """Compute and store these messages without generating. The reply has no text."""
        return self._wait(self._prepare(messages, options, generate=False))

    def count_tokens(self, messages: Messages, **options: Unpack[ChatArguments]) -> int:
        """The `prompt_tokens` that `chat` would report."""
        return len(self._chat.prompt(messages, Options.parse(options)).tokens)

    def stats(self) -> Stats:
        disk_bytes, uploads, store, shared = 0, 0, self._worker.store, self._worker.shared
        with contextlib.suppress(StorageError):
            self._worker.check_open()
            disk_bytes = store.usage() if store.folder else 0
            uploads = shared.pending() if shared else 0
        return self._worker.call(
            lambda core: Stats(
                memory_bytes=core.pages.used,
                memory_budget=core.pages.budget,
                disk_bytes=disk_bytes,
                disk_budget=core.config.disk_budget,
                running=sum(bool(request.emit) for request in core.scheduler.running),
                waiting=sum(bool(request.emit) for request in core.scheduler.waiting),
                pending_uploads=uploads,
            )
        )

    def flush(self) -> None:
        """Wait until every finished turn is on disk. Raises StorageError if one cannot be.

        With a shared tier, also wait for the uploads, unless it is down.
        """
        self._worker.begin(lambda core, done: core.flush(done))
        if self._worker.shared:
            self._worker.shared.flush()

    def close(self) -> None:
        """Save every finished turn and free the model. Requests still running get an error."""
        self._worker.stop()
        self._worker.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._worker.stop(hurry=kind is KeyboardInterrupt)
        self._worker.join()

    def _prepare(
        self, messages: Messages, arguments: Mapping[str, Any], *, generate: bool = True
    ) -> Request:
        return prepare(self._worker.open_core(), messages, arguments, generate=generate)

    def _wait(self, request: Request) -> Reply:
        *_, last = self._events(request)
        assert last.reply
        return last.reply

    async def _wait_async(
        self, messages: Messages, arguments: Mapping[str, Any], *, generate: bool = True
    ) -> Reply:
        """The server also primes through this, since a task can be cancelled."""
        request = await asyncio.to_thread(self._prepare, messages, arguments, generate=generate)
        chunks = [chunk async for chunk in self._events_async(request)]
        assert chunks[-1].reply
        return chunks[-1].reply

    def _events(self, request: Request) -> Generator[Chunk, None, None]:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        request.emit = events.put
        try:
            self._worker.submit(request)
            while not (chunk := _unwrap(events.get())).reply:
                yield chunk
            yield chunk
        finally:
            self._worker.cancel(request)

    async def _events_async(self, request: Request) -> AsyncGenerator[Chunk, None]:
        events: asyncio.Queue[Event] = asyncio.Queue()
        request.emit = functools.partial(_deliver, asyncio.get_running_loop(), events, request)
        try:
            self._worker.submit(request)
            while not (chunk := _unwrap(await events.get())).reply:
                yield chunk
            yield chunk
        finally:
            self._worker.cancel(request)


def _deliver(
    loop: asyncio.AbstractEventLoop, events: "asyncio.Queue[Event]", request: Request, event: Event
) -> None:
    try:
        loop.call_soon_threadsafe(events.put_nowait, event)
    except RuntimeError:  # the loop has closed, so nobody is listening
        request.cancelled = True


def _unwrap(event: Event) -> Chunk:
    if isinstance(event, BaseException):
        raise event
    return event
