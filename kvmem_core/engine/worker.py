"""The one thread that owns MLX. Other threads change the engine only through its inbox.

A caller's thread takes no lock of ours, and never touches the store. So a signal handler may raise
anywhere in a call, or call the engine itself, and leave nothing half done.
"""

import contextlib
import functools
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from kvmem_core import limits
from kvmem_core.cache.pages import Pages
from kvmem_core.config import Config
from kvmem_core.engine import lifetime
from kvmem_core.engine.progress import announcing_load
from kvmem_core.engine.read_ahead import reading_ahead
from kvmem_core.engine.request import Priority, Request, Status
from kvmem_core.errors import EngineClosedError, QueueFullError, StorageError
from kvmem_core.gil import collector_paused
from kvmem_core.remote.tier import SharedTier
from kvmem_core.store.store import Store
from kvmem_core.threads import Background, settle

if TYPE_CHECKING:
    from kvmem_core.engine.core import Core

log = logging.getLogger("kvmem")

T = TypeVar("T")

_TRIM_AFTER_SECONDS = 2.0  # idle for this long, the pools give back their spare memory
_RETRY_SECONDS = 0.25  # between tries to admit a request that does not fit
_STORE_THREADS = 4


class Worker:
    store: Store
    shared: SharedTier | None = None

    def __init__(self, model: str, config: Config) -> None:
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._core: Core | None = None  # while the model is loaded
        self._closed: str | None = None  # why it takes no more calls
        # Whoever is waiting on this thread, so that its end reaches them all.
        self._requests: set[Request] = set()
        self._waiters: set[queue.SimpleQueue[Any]] = set()
        self._last_save: Future[None] | None = None
        self._thread: threading.Thread | None = None
        self._hurry = False
        self._loaded = False
        self._ended = False

        def launch(loaded: "Future[None]") -> None:
            main = functools.partial(self._main, model, config, loaded)
            self._thread = threading.Thread(target=main, name="kvmem-worker", daemon=True)
            self._thread.start()

        lifetime.register(self)
        try:
            with announcing_load(config.progress):
                self._wait(launch)
        except BaseException:
            self.stop(hurry=True)
            raise

    @property
    def closed(self) -> bool:
        return bool(self._closed) or lifetime.is_forked()

    def check_open(self) -> None:
        if self.closed:
            raise EngineClosedError(self._closed or lifetime.FORKED)

    @property
    def core(self) -> "Core":
        """The core, for the worker's own thread."""
        assert self._core
        return self._core

    def open_core(self) -> "Core":
        """Return the core, for another thread to read what is safe to read there."""
        core = self._core  # before the check, since closing drops it
        self.check_open()
        assert core
        return core

    def submit(self, request: Request) -> None:
        self._requests -= {r for r in self._requests.copy() if r.status is Status.FINISHED}
        if len(self._requests) >= limits.MAX_QUEUED_REQUESTS:
            raise QueueFullError(f"{len(self._requests)} requests are already in the queue")
        self._requests.add(request)  # before the check, so that the worker's end cannot miss it
        self.check_open()
        self._inbox.put(lambda: None if self._closed else self.core.add(request))

    def unfinished(self) -> list[Request]:
        """Return the callers' requests that have been submitted, and have not ended."""
        return [r for r in self._requests.copy() if r.status is not Status.FINISHED]

    def cancel(self, request: Request) -> None:
        self._requests.discard(request)
        if request.status is not Status.FINISHED:
            request.cancelled = True
            self._inbox.put(lambda: None)  # wakes the worker

    def call(self, function: "Callable[[Core], T]") -> T:
        """Run a function on the worker, between two steps, and return its result."""
        return self.begin(lambda core, future: settle(future, functools.partial(function, core)))

    def begin(self, start: "Callable[[Core, Future[T]], None]") -> T:
        """Run `start` between two steps, and wait until it, or what it began, sets the future."""
        return self._wait(lambda future: self._inbox.put(lambda: start(self.core, future)))

    def offload(self, task: Callable[[], T]) -> T:
        """Run a task that uses the store on a thread of ours, and return its result."""
        return self._wait(functools.partial(self._helpers.run, task))

    def wait_for_uploads(self) -> None:
        """Wait for the shared tier, on threads that nothing quicker has to share."""
        if self.shared:
            flush = functools.partial(self.shared.flush, give_up=lambda: self.closed)
            self._wait(functools.partial(self._flushers.run, flush))

    def stop(self, *, hurry: bool = False) -> None:
        """Start to close. `hurry` skips idle prefills and uploads, but no finished turn."""
        self._closed = self._closed or "the engine is closed"
        self._hurry |= hurry
        self._inbox.put(self._wind_down)

    def close(self, *, hurry: bool = False) -> None:
        """Stop, and wait until every finished turn is saved."""
        self.stop(hurry=hurry)
        if lifetime.is_forked() or threading.current_thread() is self._thread:
            return
        # A load that was interrupted has nothing to save, and may be a long download.
        give_up = time.monotonic() + lifetime.PATIENCE_SECONDS
        lifetime.wait_for(
            lambda: self._ended or (not self._loaded and time.monotonic() > give_up),
            functools.partial(self.stop, hurry=True),
        )
        if self._ended and self._thread:
            self._thread.join()

    def _wait(self, send: "Callable[[Future[T]], object]") -> T:
        future: Future[T] = Future()
        outcome: queue.SimpleQueue[Future[T] | None] = queue.SimpleQueue()
        future.add_done_callback(outcome.put)
        self._waiters.add(outcome)
        try:
            self.check_open()
            send(future)
            if not outcome.get():
                raise EngineClosedError(self._closed)
        finally:
            self._waiters.discard(outcome)
        return future.result()

    def _main(self, model: str, config: Config, loaded: "Future[None]") -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._end)
            try:
                self._open(model, config, stack)
            except BaseException as error:  # noqa: BLE001  raised again in the constructor
                stack.close()
                loaded.set_exception(error)
                return
            loaded.set_result(None)
            stack.callback(self._tell_callers)
            try:
                self._loop()
            except BaseException as error:
                log.exception("the engine's worker has died")
                self._closed = f"the engine's worker has died: {error!r}"
                with contextlib.suppress(BaseException):
                    self._save_what_is_left()

    def _save_what_is_left(self) -> None:
        self._hurry = True
        scheduler = self.core.scheduler
        for request in scheduler.requests:
            scheduler.fail(request, EngineClosedError(self._closed))
        self._wind_down()
        self._loop()

    def _open(self, model: str, config: Config, stack: contextlib.ExitStack) -> None:
        """Open the stores and load the model. `stack` closes them, in the reverse order."""
        folder = config.cache_dir if config.disk_budget else None
        if folder and os.path.isfile(folder):
            raise StorageError(f"cache_dir {folder} is a file, not a folder")
        if config.remote_cache and not folder:
            raise StorageError("remote_cache passes through the disk: disk_budget must be above 0")
        self.store = Store(folder, config.disk_budget, may_wait=True)
        stack.callback(self.store.close)
        if config.remote_cache:
            self.shared = SharedTier(config.remote_cache, self.store)
            stack.callback(self.shared.close)
            stack.callback(self._finish_uploads)
        with reading_ahead(self.store):
            with collector_paused():  # these load MLX, which `import kvmem` does not
                from kvmem_core.engine.core import Core
                from kvmem_core.engine.streams import worker_streams

            stack.enter_context(worker_streams())
            self._core = Core(model, config, self.store, self.shared, self._inbox.put)
        self._loaded = True
        stack.callback(self._free_model)
        self._helpers = Background("kvmem-store", _STORE_THREADS)
        stack.callback(self._helpers.close)
        if self.shared:
            self._flushers = Background("kvmem-flush", _STORE_THREADS)
            stack.callback(self._flushers.close)
            self.shared.start()

    def _loop(self) -> None:
        """Take steps and run the inbox, until the last save is done."""
        core = self.core
        scheduler = core.scheduler
        trimmer = _Trimmer(core.pages)
        while True:
            pause = scheduler.idle_in  # read first, in case it ends during the step
            busy = core.step()
            waits = [core.idle.tick(), core.tiers.tick()]
            if self._last_save and self._last_save.done():
                if error := self._last_save.exception():
                    log.warning("the engine has closed, and %s", error)
                return
            if busy:
                trimmer.restart()
            if scheduler.requests:
                waits.append(0 if busy else pause or _RETRY_SECONDS)
            else:
                waits.append(trimmer.tick())
            timeout = min((wait for wait in waits if wait is not None), default=None)
            if self._run_inbox(timeout) or not busy:
                scheduler.retry_admission()

    def _run_inbox(self, timeout: float | None) -> bool:
        """Wait for a task, and run those that are there by then. Returns whether there was any."""
        try:
            tasks = [self._inbox.get(timeout=timeout)]
        except queue.Empty:
            return False
        tasks += (self._inbox.get() for _ in range(self._inbox.qsize()))
        while tasks:
            tasks.pop(0)()  # dropped as soon as it has run, since it may hold many pages' bytes
        return True

    def _wind_down(self) -> None:
        """End the callers' requests, and begin the last save."""
        core = self.core
        for request in core.scheduler.requests:
            if request.priority is Priority.CALL:
                core.scheduler.abort(request, EngineClosedError("the engine was closed"))
        if self._hurry:
            core.idle.cancel()
        if not self._last_save:
            done = self._last_save = Future[None]()
            keeper = core.tiers.keeper
            core.idle.drain(
                lambda: keeper.save_all(lambda _: settle(done, keeper.raise_if_refused))
            )

    def _tell_callers(self) -> None:
        for request in self.unfinished():
            request.emit(EngineClosedError(self._closed))
        self._requests.clear()
        for waiter in list(self._waiters):
            waiter.put(None)

    def _free_model(self) -> None:
        self.core.close()
        self._core = None

    def _finish_uploads(self) -> None:
        if self._loaded and self.shared:
            self.shared.flush(give_up=lambda: self._hurry)

    def _end(self) -> None:
        self._ended = True
        lifetime.workers.discard(self)


class _Trimmer:
    """Gives back the pools' spare memory once the engine has been idle for a while."""

    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._due: float | None = None
        self._trimmed_at: int | None = 0  # the bytes in use at the last trim

    def restart(self) -> None:
        self._due = None
        self._trimmed_at = None

    def tick(self) -> float | None:
        """Trim if it is time. Returns the seconds until it will be, if ever."""
        if self._pages.used == self._trimmed_at:
            return None
        self._due = self._due or time.monotonic() + _TRIM_AFTER_SECONDS
        wait = self._due - time.monotonic()
        if wait > 0:
            return wait
        self._pages.relax()
        self._due = None
        self._trimmed_at = self._pages.used
        return None
