"""Finds calls in prose or reasoning, where they count only if the reply ends with them."""

import re

from kvmem_core.chat.reply.expectation import Expectation
from kvmem_core.chat.reply.reader import JsonReader, RawCall, Reader, SyntaxReader

_MID_SENTENCE = re.compile(r"""([\w,] |['"(“‘])\Z""")
_FENCE = re.compile(r"\s*(```|~~~)")


class TrailingCalls:
    """Holds back text for as long as it may be calls, and releases it once it cannot.

    A call with an outer tag may start anywhere. One that has neither tag must start a line.
    """

    def __init__(self, expectation: Expectation) -> None:
        self.held = ""
        self._expectation = expectation
        self._own = [] if expectation.calls_in_headers else [expectation.syntax]
        initials = {"{", "["} | {t[:1] for s in self._own for t in (s.open, s.inner_open)}
        self._initial = re.compile(f"[{re.escape(''.join(initials))}]")
        self._readers: list[Reader] = []
        self._line = ""
        self._fenced = False

    @property
    def quoting(self) -> bool:
        """Whether a tag that came next would be in code, in quotes or in mid-sentence."""
        line = self._line
        in_code = self._fenced or line.count("`") % 2
        return bool(self.held or in_code or _MID_SENTENCE.search(line[-2:]))

    def feed(self, text: str) -> str:
        """Return the text that is now known to be no call."""
        self.held += text
        self._readers = [reader for reader in self._readers if reader.feed(text)]
        released, start = "", int(len(self.held) > len(text))
        while not self._readers and (initial := self._initial.search(self.held, start)):
            released += self._release(initial.start())
            self._readers = [reader for reader in self._new_readers() if reader.feed(self.held)]
            start = 1
        return released if self._readers else released + self.release()

    def calls(self) -> list[RawCall]:
        """Return the calls that the held text comes to if the reply ends here."""
        if not any(r.calls and r.calls[-1].arguments.endswith("}") for r in self._readers):
            return []
        whole = (r.calls for r in self._new_readers() if r.feed(self.held, last=True))
        return next(whole, [])

    def release(self) -> str:
        """Return all the held text, as no call."""
        self._readers = []
        return self._release(len(self.held))

    def _new_readers(self) -> list[Reader]:
        expectation, starts_line = self._expectation, not self._line.strip()
        readers: list[Reader] = [
            SyntaxReader(
                expectation,
                syntax,
                bare_open=starts_line or syntax.optional_tags,
                bare_close=starts_line,
            )
            for syntax in self._own
            if starts_line or syntax.trigger
        ]
        if starts_line:
            pythonic = expectation.markup.pythonic
            readers.append(JsonReader(expectation))
            readers.append(SyntaxReader(expectation, pythonic, bare_open=True, bare_close=True))
        return readers

    def _release(self, length: int) -> str:
        text, self.held = self.held[:length], self.held[length:]
        *lines, self._line = (self._line + text).split("\n")
        self._fenced ^= sum(bool(_FENCE.match(line)) for line in lines) % 2 == 1
        return text
