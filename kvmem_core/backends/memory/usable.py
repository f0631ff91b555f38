"""How much of this machine's memory the weights and caches may take."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import psutil

from kvmem_core.backends import device
from kvmem_core.backends.memory import cgroup

_FREED_BUFFER_BYTES = 2 << 30
_SHARE = 0.85  # of a device, for weights and caches
_SHARE_WITH_ACTIVATIONS = 0.92


class UsableMemory(NamedTuple):
    """Bytes for weights and caches together. They leave room for activations and other programs."""

    planned: int  # what idle agents may fill, on a machine that does nothing else
    limit: int  # what running requests may raise that to
    available: Callable[[], float] = lambda: math.inf  # what the system can spare at this moment


def usable_memory(integrated: bool = False) -> UsableMemory:
    """Measure the default device's memory. An `integrated` NVIDIA GPU uses the host's."""
    kind = device.kind()
    if kind == "metal":
        working_set = mx.device_info()["max_recommended_working_set_size"]
        return UsableMemory(int(_SHARE * working_set), int(0.9 * working_set), _host_available)
    if kind == "cuda" and not integrated:
        free = int(_SHARE * mx.device_info()["free_memory"])
        return UsableMemory(free, free)
    # An integrated GPU's own figure would count the page cache as used.
    total = min(psutil.virtual_memory().total, cgroup.memory_limit())
    limit = int(_SHARE * total)
    return UsableMemory(limit if integrated else int(total // 2), limit, _host_available)


def _host_available() -> float:
    host = psutil.virtual_memory()
    return host.available - host.total // 10


@functools.cache  # once, before kvmem has taken any memory
def limit_mlx(integrated: bool = False) -> None:
    """Bound what MLX holds beside the weights and caches. A lower limit of yours stays."""
    usable = usable_memory(integrated).limit
    # MLX keeps freed buffers, and with ever-changing shapes they would fill the device.
    _lower(mx.set_cache_limit, min(_FREED_BUFFER_BYTES, usable // 16))
    if device.kind() == "cuda":
        # At this limit MLX frees those buffers, and waits before it queues more work. Its default
        # is 95% of the whole card, which it never reaches if a desktop holds more than the rest.
        room = int(usable / _SHARE * _SHARE_WITH_ACTIVATIONS)
        _lower(mx.set_memory_limit, mx.get_active_memory() + room)


def _lower(set_limit: Callable[[int], int], limit: int) -> None:
    previous = set_limit(limit)
    if previous < limit:
        set_limit(previous)
