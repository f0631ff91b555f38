"""Wrappers of `mx.compile`. A traced graph saves host time, which a GPU would spend waiting."""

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
    # MLX keys its cache by the function's address, which a later function may reuse. The extra
    # argument makes the key unique.
    return functools.partial(mx.compile(lambda _, *args: function(*args)), next(_numbers))


@functools.lru_cache(maxsize=64)
def compiled(function: Callable[..., mx.array], shape: Hashable) -> Callable[..., mx.array]:
    """Bind `shape` as a function's first argument, and compile it. It must fix all array shapes."""
    bound = functools.partial(function, shape)
    return bound if device.kind() == "cpu" else traced(bound)  # a CPU would need a C++ compiler
