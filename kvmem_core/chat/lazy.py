"""`functools.cached_property` without its lock, as it is from Python 3.12 on.

A signal handler may call `chat` while the thread that it interrupted holds a lock, and then wait
for another thread that needs it. So this package takes no lock that the engine's threads need.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    """An attribute that is computed on first use. Two threads may both compute it."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
