"""Engines and their process: its exit, its signals and its forks."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.util
import os
import sys
import time
from collections.abc import Callable
from typing import Protocol

from kvmem_core.errors import EngineClosedError

FORKED = (
    "kvmem cannot run in a process that was forked after an engine had started, since MLX's "
    "threads and devices do not survive a fork. Use multiprocessing's 'spawn' start method"
)
PATIENCE_SECONDS = 5.0


class Closable(Protocol):
    def stop(self, *, hurry: bool = False) -> None: ...
    def close(self, *, hurry: bool = False) -> None: ...


workers: set[Closable] = set()
_started_in: int | None = None  # the process in which the first engine started


def is_forked() -> bool:
    return _started_in not in (None, os.getpid())


def register(worker: Closable) -> None:
    """Have a worker closed at exit. Raises EngineClosedError in a child of an engine's process."""
    global _started_in
    if is_forked():
        raise EngineClosedError(FORKED)
    if _started_in is None and multiprocessing.parent_process():
        # Such a process may end with `os._exit`, which skips `atexit`.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
    _started_in = os.getpid()
    workers.add(worker)


def wait_for(ended: Callable[[], bool], hurry: Callable[[], None]) -> None:
    """Wait, and hold back what a signal handler raises meanwhile, such as KeyboardInterrupt.

    Leaving early would lose the last turns, and Python would abort on the thread that saves them.
    Another interruption, some seconds after the first, does end the wait.
    """
    first: BaseException | None = None
    since = 0.0
    while True:
        try:
            if first:
                hurry()
            while not ended():
                time.sleep(0.001)  # an interrupted `Thread.join` would take the thread for dead
            break
        except BaseException as interruption:
            if first and time.monotonic() - since > PATIENCE_SECONDS:
                raise
            if not first:
                first = interruption
                since = time.monotonic()
    if first:
        raise first


@atexit.register
def _close_all() -> None:
    hurry = getattr(sys, "last_type", None) is KeyboardInterrupt
    for worker in list(workers):
        worker.stop(hurry=hurry)
    for worker in list(workers):
        with contextlib.suppress(BaseException):  # the program is ending as it is
            worker.close(hurry=hurry)
