"""Threads for slow work, which report back to the worker or through a future."""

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

    def __init__(self, name: str, count: int, post: Post = lambda call: call()) -> None:
        self._post = post
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, task: Callable[[], T], then: "Callable[[Future[T]], None]") -> None:
        """`then` runs on the worker, with the outcome."""
        future: Future[T] = Future()
        future.add_done_callback(lambda done: self._post(functools.partial(then, done)))
        self._tasks.put((task, future))

    def run(self, task: Callable[[], T], future: "Future[T] | None" = None) -> "Future[T]":
        future = future or Future()
        self._tasks.put((task, future))
        return future

    def close(self, *, wait: bool = True) -> None:
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads if wait else ():
            thread.join()

    def _serve(self) -> None:
        while item := self._tasks.get():
            if item[1].set_running_or_notify_cancel():
                settle(item[1], item[0])
            del item  # it holds pages' worth of bytes
