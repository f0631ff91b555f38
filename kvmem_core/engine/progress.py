"""What a terminal shows while the model loads, and during long prefills."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from tqdm import tqdm

from kvmem_core.engine.request import Priority, Request

DELAY_SECONDS = 0.3  # a quicker prefill shows no bar
LOAD_DELAY_SECONDS = 1.0


def _wanted(enabled: bool | None) -> bool:
    return bool(sys.stderr and sys.stderr.isatty()) if enabled is None else enabled


@contextlib.contextmanager
def announcing_load(enabled: bool | None) -> Iterator[None]:
    """Say that the model is loading, unless that is over at once."""
    if not _wanted(enabled):
        yield
        return
    line = "Loading the model. Its first start on a machine also compiles kernels."
    timer = threading.Timer(LOAD_DELAY_SECONDS, tqdm.write, [line, sys.stderr])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


class _Bar(tqdm):
    monitor_interval = 0  # or tqdm would start a thread that outlives the engine


class Progress:
    def __init__(self, enabled: bool | None) -> None:
        self._enabled = _wanted(enabled)
        self._bars: dict[Request, tqdm] = {}

    def show(self, running: list[Request]) -> None:
        """Keep one bar for each call that is in the middle of its prefill."""
        if not self._enabled:
            return
        calls = [request for request in running if request.priority is Priority.CALL]
        reading = [request for request in calls if request.turn.sequence.remaining > 1]
        for request in self._bars.keys() - reading:
            self._bars.pop(request).close()
        for request in reading:
            done = request.turn.sequence.length
            if request not in self._bars:
                self._bars[request] = _Bar(
                    desc="Reading the prompt",
                    unit=" tokens",
                    total=len(request.turn.chain),
                    initial=done,
                    delay=DELAY_SECONDS,
                    leave=False,
                )
            self._bars[request].update(done - self._bars[request].n)
