"""Graphs that are traced once for each shape, since a GPU waits for the host."""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import TypeVar

import mlx.core as mx

from kvmem_core.backends import device

T = TypeVar("T")

_numbers = itertools.count()


def traced(function: Callable[..., T]) -> Callable[..., T]:
    """Compile a function that may not live as long as the process."""
    # MLX knows a function by its address, which a later one may get. The number is unique.
    return functools.partial(mx.compile(lambda _, *args: function(*args)), next(_numbers))


@functools.lru_cache(maxsize=64)
def compiled(function: Callable[..., mx.array], shape: Hashable) -> Callable[..., mx.array]:
    """Bind a function's first argument, which must settle the shapes of its arrays, and fuse it."""
    bound = functools.partial(function, shape)
    return bound if device.kind() == "cpu" else traced(bound)  # a CPU would need a C++ compiler
