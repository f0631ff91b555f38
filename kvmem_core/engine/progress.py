"""Progress bars for long prefills."""

import sys

from tqdm import tqdm

from kvmem_core.engine.request import Priority, Request

DELAY_SECONDS = 0.3  # a quicker prefill shows no bar


class _Bar(tqdm):
    monitor_interval = 0  # or tqdm would start a thread that outlives the engine


class Progress:
    def __init__(self, enabled: bool | None) -> None:
        self._enabled = bool(sys.stderr and sys.stderr.isatty()) if enabled is None else enabled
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
