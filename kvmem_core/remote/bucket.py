"""The objects under one URL. Every call ends in time, even on a dead network mount."""

import collections
import functools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from kvmem_core.remote.connect import RemoteError, connect, folder_of, translate
from kvmem_core.threads import Background

T = TypeVar("T")

PATIENCE_SECONDS = 5.0
# Bytes a second. A user waits for a download, and nobody for an upload.
SLOWEST_DOWNLOAD = 8 << 20
SLOWEST_UPLOAD = 256 << 10
_IN_FLIGHT = 8  # requests of one transfer
_THREADS = 32
_PAGE = 1000  # objects in one request to list or delete


class Bucket:
    """Its methods raise RemoteError."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._store = connect(url)
        self._folder = folder_of(url)
        self._threads = Background("kvmem-remote", _THREADS)
        self.closed = False

    def close(self) -> None:
        self.closed = True
        self._threads.close(wait=False)

    def get(
        self, wanted: Iterable[tuple[str, int]], *, sized: bool = True
    ) -> Generator[memoryview | None, None, None]:
        """Takes paths with their sizes, or else with limits. An object that passes its limit comes
        back empty, and a missing one as None."""
        tasks = ((functools.partial(self._get, *item), item[1] * sized) for item in wanted)
        return self._stream(tasks, SLOWEST_DOWNLOAD)

    def put(self, objects: Iterable[tuple[str, bytes]]) -> None:
        """Each appears whole or not at all. They are taken from `objects` only as they are sent."""
        put = functools.partial(self._store.put, use_multipart=False)
        tasks = ((functools.partial(put, path, data), len(data)) for path, data in objects)
        collections.deque(self._stream(tasks, SLOWEST_UPLOAD), maxlen=0)

    def list(self, prefix: str) -> Iterator[tuple[str, int, float]]:
        """Each object's path, size and time of writing."""
        pages = self._call(lambda: iter(self._store.list(prefix, chunk_size=_PAGE)))
        while page := self._call(lambda: next(pages, None)):
            yield from ((o["path"], o["size"], o["last_modified"].timestamp()) for o in page)

    def written_at(self, path: str) -> float | None:
        """By the store's own clock."""
        found = self._call(lambda: _unless_missing(self._store.head, path))
        return found and found["last_modified"].timestamp()

    def delete(self, paths: Sequence[str]) -> None:
        # In a folder, one missing file would end a whole batch.
        step = 1 if self._folder else _PAGE
        batches = (paths[start : start + step] for start in range(0, len(paths), step))
        tasks = (
            (functools.partial(_unless_missing, self._store.delete, batch), len(batch))
            for batch in batches
        )
        collections.deque(self._stream(tasks, rate=50), maxlen=0)

    def _get(self, path: str, limit: int) -> memoryview | None:
        def read() -> memoryview:
            result = self._store.get(path)
            return memoryview(result.bytes() if result.meta["size"] <= limit else b"")

        return _unless_missing(read)

    def _call(self, task: Callable[[], T]) -> T:
        (result,) = self._stream([(task, 0)], 1)
        return result

    def _stream(
        self, tasks: Iterable[tuple[Callable[[], T], int]], rate: float
    ) -> Generator[T, None, None]:
        """Run tasks of known sizes in parallel, and give up once they fall behind `rate`."""
        tasks = iter(tasks)
        flying: collections.deque[tuple[Future[T], float]] = collections.deque()
        credit = PATIENCE_SECONDS
        try:
            while not self.closed:
                while len(flying) < _IN_FLIGHT and (task := next(tasks, None)):
                    future = self._threads.run(functools.partial(self._attempt, task[0]))
                    flying.append((future, task[1] / rate))
                    credit += task[1] / rate
                if not flying:
                    return
                # A fast start earns no patience for a later stall.
                credit = min(credit, PATIENCE_SECONDS + sum(seconds for _, seconds in flying))
                started = time.monotonic()
                result = flying[0][0].result(max(0, credit))
                credit -= time.monotonic() - started
                flying.popleft()
                yield result
        except TimeoutError:
            raise RemoteError(f"cannot use the shared tier {self.url}: it is too slow") from None
        finally:
            for future, _ in flying:
                future.cancel()
        raise RemoteError(f"the shared tier {self.url} was closed")

    def _attempt(self, task: Callable[[], T]) -> T:
        try:
            # obstore would take a lost mount for an empty folder, and write below it.
            if not self._folder or self._folder.is_dir():
                return task()
            failure = RemoteError(f"cannot use the shared tier {self.url}: the folder is gone")
        except BaseException as error:  # noqa: BLE001  a panic in Rust is no Exception
            failure = translate(self.url, error)
        raise failure  # out here, so that it does not carry the original's text along


def _unless_missing(function: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return function(*arguments)
    except FileNotFoundError as error:
        if "NoSuchBucket" in str(error):
            raise
        return None
