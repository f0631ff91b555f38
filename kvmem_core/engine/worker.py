"""The one thread that owns MLX. Other threads reach the engine only through its inbox."""

import atexit
import contextlib
import functools
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from kvmem_core import limits
from kvmem_core.config import Config
from kvmem_core.engine.request import Request
from kvmem_core.errors import EngineClosedError, QueueFullError, StorageError
from kvmem_core.remote.tier import SharedTier
from kvmem_core.store.database import NewerFormatError
from kvmem_core.store.store import Store
from kvmem_core.store.threads import settle

if TYPE_CHECKING:
    from kvmem_core.engine.core import Core

log = logging.getLogger("kvmem")

T = TypeVar("T")

_TRIM_AFTER_SECONDS = 2.0
_RETRY_SECONDS = 0.25

_workers: set["Worker"] = set()


@atexit.register
def _close_all() -> None:
    interrupted = getattr(sys, "last_type", None) is KeyboardInterrupt
    for worker in list(_workers):
        worker.stop(hurry=interrupted)
        worker.join()


def _open_store(config: Config) -> Store:
    if config.disk_budget:
        if config.cache_dir.is_file():
            raise StorageError(f"cache_dir {config.cache_dir} is a file, not a folder")
        try:
            return Store(config.cache_dir, config.disk_budget)
        except NewerFormatError:
            raise
        except StorageError as error:
            log.warning("%s. Replies go on from memory, but are not being saved.", error)
    return Store(None, 0)


def _open_shared(config: Config, store: Store) -> SharedTier | None:
    if not config.remote_cache:
        return None
    try:
        if not store.folder:
            raise StorageError(
                "remote_cache passes through the disk, so it needs a cache_dir that can be "
                "written and a disk_budget above 0"
            )
        return SharedTier(config.remote_cache, store)
    except BaseException:
        store.close()
        raise


def _release_device() -> None:
    if mx := sys.modules.get("mlx.core"):
        mx.clear_cache()
        mx.clear_streams()  # a thread must end its own


class Worker:
    core: "Core"

    def __init__(self, model: str, config: Config) -> None:
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed: str | None = None
        # Whoever is waiting on this thread, so that its death reaches them all.
        self._requests: set[Request] = set()
        self._futures: set[Future[Any]] = set()
        self._last_save: Future[None] | None = None
        self._hurry = False
        self.store = _open_store(config)
        self.shared = _open_shared(config, self.store)
        loaded: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._main, args=(model, config, loaded), name="kvmem-worker", daemon=True
        )
        self._thread.start()
        try:
            loaded.result()
        except BaseException:
            self.stop()
            raise
        _workers.add(self)

    @property
    def closed(self) -> bool:
        return bool(self._closed) or not self._thread.is_alive()

    def check_open(self) -> None:
        if self.closed:
            raise EngineClosedError(self._closed or "an engine cannot be used after os.fork")

    def open_core(self) -> "Core":
        """For reading what never changes after the load."""
        with self._lock:
            self.check_open()
            return self.core

    def submit(self, request: Request) -> None:
        with self._lock:
            self.check_open()
            self._requests = {other for other in self._requests if not other.answered}
            if len(self._requests) >= limits.MAX_QUEUED_REQUESTS:
                raise QueueFullError(f"{len(self._requests)} requests are already in the queue")
            self._requests.add(request)
            self._inbox.put(lambda: self.core.add(request))

    def cancel(self, request: Request) -> None:
        if not request.answered:
            request.cancelled = True
            self._inbox.put(lambda: None)

    def begin(self, start: "Callable[[Core, Future[T]], None]") -> T:
        """Run `start` between two steps, and wait until it, or what it began, sets the future."""
        future: Future[T] = Future()
        with self._lock:
            self.check_open()
            self._futures.add(future)
            self._inbox.put(lambda: start(self.core, future))
        try:
            return future.result()
        finally:
            with self._lock:
                self._futures.discard(future)

    def call(self, function: "Callable[[Core], T]") -> T:
        return self.begin(lambda core, future: settle(future, functools.partial(function, core)))

    def stop(self, *, hurry: bool = False) -> None:
        """Takes no lock, since the garbage collector may call it anywhere."""
        self._closed = self._closed or "the engine is closed"
        self._inbox.put(functools.partial(self._wind_down, hurry))

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _wind_down(self, hurry: bool) -> None:
        for request in self.core.scheduler.requests:
            if request.emit or hurry:
                self.core.abandon(request, EngineClosedError("the engine was closed"))
        self._hurry |= hurry
        self._last_save = Future()
        self.core.flush(self._last_save)

    def _main(self, model: str, config: Config, loaded: "Future[None]") -> None:
        try:
            from kvmem_core.engine.core import Core  # this is what loads MLX

            self.core = Core(model, config, self.store, self.shared, self._inbox.put)
        except BaseException as error:  # noqa: BLE001  raised again in the constructor
            self._close_stores()
            _release_device()
            loaded.set_exception(error)
            return
        if self.shared:
            self.shared.start()
        loaded.set_result(None)
        try:
            self._loop()
        except BaseException as error:
            log.exception("the engine's worker has died")
            self._closed = f"the engine's worker has died: {error!r}"
        finally:
            self._clean_up()

    def _loop(self) -> None:
        core = self.core
        trim_at, trimmed_for = None, 0
        while True:
            pause = core.scheduler.idle_in  # read first, in case it ends during the step
            if busy := core.step():
                trim_at, trimmed_for = None, -1
            waits = [core.saver.tick()]
            if self._last_save and self._last_save.done():
                return
            if core.scheduler.requests:
                waits.append(0 if busy else pause or _RETRY_SECONDS)
            elif core.pages.used != trimmed_for:
                trim_at = trim_at or time.monotonic() + _TRIM_AFTER_SECONDS
                waits.append(max(0, trim_at - time.monotonic()))
                if waits[-1] == 0:
                    core.pages.relax()
                    trim_at, trimmed_for = None, core.pages.used
            with contextlib.suppress(queue.Empty):
                task = self._inbox.get(
                    timeout=min((w for w in waits if w is not None), default=None)
                )
                core.scheduler.blocked = False
                for _ in range(self._inbox.qsize()):
                    task()
                    task = self._inbox.get_nowait()
                task()
                del task
            if not busy:
                core.scheduler.blocked = False

    def _clean_up(self) -> None:
        with self._lock:
            for request in self._requests:
                if not request.answered:
                    request.send(EngineClosedError(self._closed))
            for future in self._futures:
                if not future.done():
                    future.set_exception(EngineClosedError(self._closed))
            self._requests.clear()
        self.core.close()
        del self.core
        _release_device()
        if self.shared and not self._hurry:
            self.shared.flush()
        self._close_stores()
        _workers.discard(self)

    def _close_stores(self) -> None:
        if self.shared:
            self.shared.close()
        self.store.close()
