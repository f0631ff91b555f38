"""Notices a reply that will never end, for requests that set no token limit."""

_WINDOW = 1536
_LONGEST_PERIOD = 192
_EVERY = 64


class LoopDetector:
    """Only exact, long repetition counts: quoting earlier text is what agents do."""

    def __init__(self) -> None:
        self.looping = False
        self._tokens: list[int] = []

    def accept(self, token: int) -> None:
        self._tokens.append(token)
        if len(self._tokens) >= _WINDOW + _EVERY:
            last = self._tokens = self._tokens[-_WINDOW:]
            self.looping = any(last[n:] == last[:-n] for n in range(1, _LONGEST_PERIOD + 1))
