"""Progress bars for long prefills."""

import sys

from tqdm import tqdm

from kvmem_core.engine.request import Kind, Request

DELAY_SECONDS = 0.3  # a quicker prefill shows no bar


class Progress:
    def __init__(self, enabled: bool | None) -> None:
        self._enabled = bool(sys.stderr and sys.stderr.isatty()) if enabled is None else enabled
        self._bars: dict[Request, tqdm] = {}

    def show(self, running: list[Request]) -> None:
        """Keep one bar for each call that is in the middle of its prefill."""
        calls = (request for request in running if self._enabled and request.kind is Kind.CALL)
        reading = [request for request in calls if request.turn.sequence.remaining > 1]
        for request in self._bars.keys() - reading:
            self._bars.pop(request).close()
        for request in reading:
            done, total = request.turn.sequence.length, len(request.turn.chain)
            if request not in self._bars:
                self._bars[request] = tqdm(
                    desc="Reading the prompt",
                    unit=" tokens",
                    total=total,
                    initial=done,
                    delay=DELAY_SECONDS,
                    leave=False,
                )
            self._bars[request].update(done - self._bars[request].n)
