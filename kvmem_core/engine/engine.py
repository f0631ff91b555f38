"""`Engine`: what a program holds. It renders on the caller's thread, and has a worker."""

import asyncio
import contextlib
import dataclasses
import os
import weakref
from collections.abc import AsyncGenerator, Generator, Hashable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self, Unpack

from kvmem_core.config import Config, EngineArguments
from kvmem_core.engine import saving
from kvmem_core.engine.agents import Agents
from kvmem_core.engine.handle import Handle
from kvmem_core.engine.request import Request, Status
from kvmem_core.engine.worker import Worker
from kvmem_core.errors import StorageError, UnsupportedModelError
from kvmem_core.options import ChatArguments, Messages
from kvmem_core.types import Chunk, Reply, Stats


class Engine:
    """One model, and the caches of the agents that use it. Safe from any thread.

    `model` is a Hugging Face id or a local folder. docs/api.md lists the options.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Unpack[EngineArguments]) -> None:
        self.model = _model_name(model)
        config = Config.parse(options)
        self.namespace = config.namespace
        self._worker = worker = Worker(self.model, config)
        self._preparer = worker.open_core().preparer
        self.context_length = self._preparer.context_length
        # An engine that nobody holds any more saves its turns and frees the model.
        weakref.finalize(self, worker.stop).atexit = False

    @staticmethod
    def settings_key(model: str | os.PathLike[str], **options: Unpack[EngineArguments]) -> Hashable:
        """Return a key that is equal for arguments that would open the same engine.

        Defaults and `KVMEM_*` variables are filled in, and paths resolved. Nothing is loaded.
        """
        name = _model_name(model)
        config = Config.parse(options)
        folder = os.path.expanduser(name)
        if os.path.isdir(folder):
            name = os.path.realpath(folder)
        elif config.revision is None:
            config = dataclasses.replace(config, revision="main")
        settings = vars(config).values()
        return name, *(os.path.realpath(s) if isinstance(s, Path) else s for s in settings)

    @property
    def closed(self) -> bool:
        """Whether it takes no more calls: it was closed, or its worker has died."""
        return self._worker.closed

    @property
    def capacity(self) -> int:
        """The most tokens of a prompt and its reply that fit the context and the memory budget."""
        return self._preparer.capacity

    @property
    def sees(self) -> bool:
        """Whether the model takes images."""
        return self._preparer.sees

    @property
    def agents(self) -> Agents:
        """List, move and erase the agents."""
        # Made on each use: it holds the engine, so keeping it here would make a cycle, and an
        # engine that nobody holds would stay loaded until the garbage collector came.
        return Agents(self._worker, self.namespace, self.prime)

    def submit(
        self, messages: Messages, *, prime: bool = False, **options: Unpack[ChatArguments]
    ) -> Handle:
        """Check, render and queue a request, and return its handle without waiting.

        With `prime`, the messages are computed and stored, and nothing is generated.
        """
        return Handle(self._prepare(messages, options, prime), self._worker, self)

    async def asubmit(
        self, messages: Messages, *, prime: bool = False, **options: Unpack[ChatArguments]
    ) -> Handle:
        """Submit a request, and render it off the event loop. Cancelled, it queues nothing."""
        request = await asyncio.to_thread(self._prepare, messages, options, prime)
        return Handle(request, self._worker, self)

    def chat(self, messages: Messages, **options: Unpack[ChatArguments]) -> Reply:
        """Generate the reply to a conversation, reusing whatever is cached of it.

        Send the whole conversation each turn, in OpenAI's shape. `agent` names the cache's owner.
        Raises InvalidRequestError for a bad argument, and ContextLengthError or CapacityError
        if the prompt cannot fit.
        """
        with self.submit(messages, prime=False, **options) as handle:
            return handle.result()

    async def achat(self, messages: Messages, **options: Unpack[ChatArguments]) -> Reply:
        """Generate a reply, as `chat` does. Cancelling the task cancels the request."""
        with await self.asubmit(messages, prime=False, **options) as handle:
            return await handle

    def stream(
        self, messages: Messages, **options: Unpack[ChatArguments]
    ) -> Generator[Chunk, None, None]:
        """Yield a reply in chunks. The last has `reply`. Leaving the loop cancels the request."""
        # A bad request is refused here, but a stream that is never read must not run.
        return self._chunks(self._prepare(messages, options))

    async def astream(
        self, messages: Messages, **options: Unpack[ChatArguments]
    ) -> AsyncGenerator[Chunk, None]:
        """Yield a reply in chunks, as `stream` does."""
        with await self.asubmit(messages, prime=False, **options) as handle:
            async with contextlib.aclosing(aiter(handle)) as chunks:
                async for chunk in chunks:
                    yield chunk

    def prime(self, messages: Messages, **options: Unpack[ChatArguments]) -> Reply:
        """Compute and store these messages without generating. The reply has no text."""
        with self.submit(messages, prime=True, **options) as handle:
            return handle.result()

    def count_tokens(self, messages: Messages, **options: Unpack[ChatArguments]) -> int:
        """Return the `prompt_tokens` that `chat` would report for these arguments."""
        return self._preparer.count_tokens(messages, options)

    def render(self, messages: Messages, **options: Unpack[ChatArguments]) -> str:
        """Return the text of the prompt that `chat` would give the model for these arguments."""
        return self._preparer.render(messages, options)

    def stats(self) -> Stats:
        """Return the memory and disk in use against their budgets, and the requests in flight.

        It does not wait for the step that the model is in.
        """
        core = self._worker.open_core()
        store = self._worker.store
        shared = self._worker.shared
        disk_bytes = uploads = 0
        with contextlib.suppress(StorageError):
            if store.path:
                disk_bytes = self._worker.offload(store.budget.usage)
            if shared:
                uploads = self._worker.offload(shared.pending)
        statuses = [request.status for request in self._worker.unfinished()]
        waiting = statuses.count(Status.WAITING)
        return Stats(
            memory_bytes=core.pages.used,
            memory_budget=core.share.budget,
            disk_bytes=disk_bytes,
            disk_budget=core.config.disk_budget,
            running=len(statuses) - waiting,
            waiting=waiting,
            pending_uploads=uploads,
            guessed_tokens=core.tiers.guesses.guessed_tokens,
            used_guessed_tokens=core.tiers.guesses.used_tokens,
        )

    def flush(self) -> None:
        """Wait until every turn since the last flush would be restored after a restart.

        Raises StorageError, which names the agents, if the disk refuses a turn or `disk_budget`
        cannot hold it. With a shared tier, also waits for the uploads, unless it is down.
        """
        saving.flush(self._worker)

    def close(self) -> None:
        """Save every finished turn and free the model. Requests still running get an error.

        Ctrl-C is held back until the turns are saved. It also runs at interpreter exit.
        """
        self._worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._worker.close(hurry=kind is KeyboardInterrupt)

    def _prepare(
        self, messages: Messages, arguments: Mapping[str, Any], prime: bool = False
    ) -> Request:
        self._worker.check_open()
        return self._preparer.request(messages, arguments, prime)

    def _chunks(self, request: Request) -> Generator[Chunk, None, None]:
        with Handle(request, self._worker, self) as handle:
            yield from handle


def _model_name(model: object) -> str:
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise UnsupportedModelError(f"model must be a hub id or a folder, not {model!r}")
    return os.fspath(model)
