"""Progress bars for long prefills."""

import sys

from tqdm import tqdm

from kvmem_core.engine.request import Request

DELAY_SECONDS = 0.3  # a quicker prefill shows no bar


class Progress:
    def __init__(self, enabled: bool | None) -> None:
        self._enabled = bool(sys.stderr and sys.stderr.isatty()) if enabled is None else enabled
        self._bars: dict[Request, tqdm] = {}

    def advance(self, request: Request, count: int) -> None:
        sequence = request.sequence
        if not sequence.remaining:
            self.close(request)
        elif request in self._bars:
            self._bars[request].update(count)
        elif self._enabled and request.emit:
            self._bars[request] = tqdm(
                desc="Reading the prompt",
                total=len(request.chain),
                initial=sequence.length,
                unit=" tokens",
                leave=False,
                delay=DELAY_SECONDS,
            )

    def close(self, request: Request) -> None:
        if request in self._bars:
            self._bars.pop(request).close()
