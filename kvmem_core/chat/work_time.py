"""The clock that limits the work on a caller's schema, grammar or pattern."""

import gc
import threading
import time


class _Reading(threading.local):
    total = 0.0
    thread_time = 0.0
    collections = -1


_last = _Reading()


def work_time() -> float:
    """Return this thread's CPU time, less each interval that held a full garbage collection.

    With a few frameworks imported, one collection takes longer than any of these limits, and
    would make a valid call invalid.
    """
    collections = _full_collections()
    now = time.thread_time()
    if _full_collections() == _last.collections:  # read again: the first reading may start one
        _last.total += now - _last.thread_time
    _last.thread_time = now
    _last.collections = collections
    return _last.total


def _full_collections() -> int:
    return gc.get_stats()[-1]["collections"]
