"""`Handle`: the caller's side of a request that has been submitted."""

import asyncio
import contextlib
import functools
import queue
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from typing import Any, Self

from kvmem_core.engine.request import Event, Request
from kvmem_core.engine.worker import Worker
from kvmem_core.errors import KVMemError
from kvmem_core.types import Chunk, Reply

Wake = Callable[[], object]


class Handle:
    """A request that is queued, running or finished. Safe from any thread or event loop.

    Wait for its reply with `result()` or `await`, or read its chunks with `for` or `async for`.
    Every loop starts at the first chunk. As a context manager, it cancels the request on exit.
    """

    def __init__(self, request: Request, worker: Worker, engine: object) -> None:
        self.prompt_tokens = len(request.prompt.tokens)
        self.agent = request.name.agent
        self._request = request
        self._worker = worker
        self._engine = engine  # which would close if nothing held it
        self._output = _Output()
        request.emit = self._output.put
        worker.submit(request)

    @property
    def done(self) -> bool:
        """Whether the request has ended, with a reply or an error."""
        return self._output.ending is not None

    def result(self) -> Reply:
        """Wait for the reply, or raise the error that ended the request."""
        *_, last = self._read(chunks=False)
        assert last.reply
        return last.reply

    def cancel(self) -> None:
        """End the request, unless it has ended. What it has computed stays in the cache."""
        self._abort(KVMemError("the request was cancelled"))

    def __await__(self) -> Generator[Any, None, Reply]:
        return self._result_async().__await__()

    def __iter__(self) -> Generator[Chunk, None, None]:
        return self._read(chunks=True)

    def __aiter__(self) -> AsyncGenerator[Chunk, None]:
        return self._read_async(chunks=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.cancel()

    def _abort(self, error: KVMemError) -> None:
        self._output.put(error)
        self._worker.cancel(self._request)

    async def _result_async(self) -> Reply:
        *_, last = [chunk async for chunk in self._read_async(chunks=False)]
        assert last.reply
        return last.reply

    def _read(self, *, chunks: bool) -> Generator[Chunk, None, None]:
        # Unlike an Event, a SimpleQueue holds no lock that a signal handler could run into.
        wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        with self._output.follow(functools.partial(wakeups.put, None), chunks) as output:
            for chunk in output:
                if chunk:
                    yield chunk
                    continue
                try:
                    wakeups.get(timeout=self._request.time_left)
                except queue.Empty:  # the worker may be in the middle of a long step
                    self._abort(self._request.timed_out())

    async def _read_async(self, *, chunks: bool) -> AsyncGenerator[Chunk, None]:
        loop = asyncio.get_running_loop()
        arrived = asyncio.Event()
        request = self._request

        def wake() -> None:
            try:
                loop.call_soon_threadsafe(arrived.set)
            except RuntimeError:  # the loop has closed, so nobody is listening
                request.cancelled = True

        with self._output.follow(wake, chunks) as output:
            for chunk in output:
                if chunk:
                    yield chunk
                    continue
                try:
                    async with asyncio.timeout(request.time_left):
                        await arrived.wait()
                except TimeoutError:
                    self._abort(request.timed_out())
                arrived.clear()


class _Output:
    """What a request has emitted, and who waits for more. Each change is atomic, with no lock."""

    def __init__(self) -> None:
        self._chunks: list[Chunk] = []
        self._endings: list[Event] = []  # the worker and a cancel may race, and the first counts
        self._readers: dict[Wake, bool] = {}  # whether each is woken for every chunk

    @property
    def ending(self) -> Event | None:
        """The last chunk, or the error."""
        return self._endings[0] if self._endings else None

    def put(self, event: Event) -> None:
        if self._endings:
            return
        if isinstance(event, Chunk) and not event.reply:
            self._chunks.append(event)
        else:
            self._endings.append(event)
        for wake, wants_chunks in self._readers.copy().items():
            if wants_chunks or self._endings:
                wake()

    @contextlib.contextmanager
    def follow(self, wake: Wake, chunks: bool) -> Iterator[Iterator[Chunk | None]]:
        """Give an iterator over the chunks, or over only the last. None means: wait for `wake`."""
        self._readers[wake] = chunks
        try:
            yield self._events(chunks)
        finally:
            del self._readers[wake]

    def _events(self, chunks: bool) -> Iterator[Chunk | None]:
        position = 0
        while True:
            ending = self.ending  # read first, so that no chunk before it is missed
            if chunks and position < len(self._chunks):
                yield self._chunks[position]
                position += 1
            elif ending is None:
                yield None
            elif isinstance(ending, BaseException):
                raise ending
            else:
                yield ending
                return
