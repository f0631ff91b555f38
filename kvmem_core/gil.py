"""Rendering or saving a conversation without keeping the GIL from the worker.

A step lets go of the GIL several times. While another thread runs Python, the worker then waits
a whole switch interval, 5 ms by default, to get it back each time. A long conversation takes tens
of milliseconds to render, so a 2 ms step would take about as long.
"""

import contextlib
import gc
import math
import sys
from collections.abc import Iterator

_SHORT_SECONDS = 1e-4

# There is no lock, since a signal handler may render too. The worst that a race can do is to end
# the short interval early.
_renderers: set[object] = set()
_usual_seconds = sys.getswitchinterval()


@contextlib.contextmanager
def sharing_the_gil() -> Iterator[None]:
    """Shorten the interpreter's switch interval while any thread is inside this block."""
    global _usual_seconds
    renderer = object()
    try:
        _renderers.add(renderer)
        interval = sys.getswitchinterval()
        if not _is_ours(interval):
            _usual_seconds = interval
            sys.setswitchinterval(_SHORT_SECONDS)
        yield
    finally:
        _renderers.discard(renderer)
        if not _renderers and _is_ours(sys.getswitchinterval()):
            sys.setswitchinterval(_usual_seconds)


def _is_ours(interval: float) -> bool:
    return math.isclose(interval, _SHORT_SECONDS, abs_tol=2e-6)  # it is kept in microseconds


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Importing, or parsing a tokenizer, makes enough objects to set off many full collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
