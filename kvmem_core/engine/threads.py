"""Threads for disk work, which report back to the worker."""

import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
Post = Callable[[Callable[[], None]], None]  # runs a function on the worker


def settle(future: "Future[T]", function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except Exception as error:  # noqa: BLE001  whoever waits gets it
        future.set_exception(error)


class Background:
    """Not `ThreadPoolExecutor`, which refuses work at interpreter exit: our last save is then."""

    def __init__(self, name: str, count: int, post: Post) -> None:
        self._post = post
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, task: Callable[[], T], then: "Callable[[Future[T]], None]") -> None:
        """`then` runs on the worker, with the outcome."""
        self._tasks.put((task, then))

    def close(self) -> None:
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while item := self._tasks.get():
            future: Future[Any] = Future()
            settle(future, item[0])
            self._post(functools.partial(item[1], future))
            del item, future  # they hold pages' worth of bytes
