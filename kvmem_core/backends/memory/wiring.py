"""Keeping the weights in physical memory on a Mac.

A large model that is not wired may be paged out between steps, but wiring everything can starve the
system. MLX wires buffers until its limit is reached. So the limit is raised by the size of the
weights, at a moment when nothing else is allocated.
"""

import threading
import weakref

import mlx.core as mx

from kvmem_core.backends.memory.allowance import Resident

_ROUNDING = 1.01  # buffers take whole pages

_lock = threading.RLock()  # a finalizer may run at any point
_wired: dict[int, int] = {}
_others_limit = 0  # what the program had wired before us


def wire(weights: Resident) -> None:
    """Wire these weights for as long as they live, within the recommended working set."""
    global _others_limit
    with _lock:
        if id(weights) in _wired:
            return
        mx.clear_cache()
        if not _wired:
            _others_limit = mx.set_wired_limit(0)
        _wired[id(weights)] = int(weights.nbytes * _ROUNDING)
        weakref.finalize(weights, _unwire, id(weights)).atexit = False
        _apply()


def _unwire(key: int) -> None:
    with _lock:
        del _wired[key]
        _apply()


def _apply() -> None:
    most = mx.device_info()["max_recommended_working_set_size"]
    mx.set_wired_limit(max(_others_limit, min(_others_limit + sum(_wired.values()), most)))
