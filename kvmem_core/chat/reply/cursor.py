"""Reads marked text as it arrives, and transcodes the values in it to JSON.

Readers are generators. They yield when they need more text, and raise Mismatch on other text.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from kvmem_core.chat.values import dumps

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], Any]

_PARTIAL, _NO_MATCH = -1, -2
_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:}]*")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPE_LENGTHS = {"u": 6, "x": 4, "U": 10}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Mismatch(Exception):
    """The text is not what the reader expects."""


class Cursor:
    """A position in text that grows until it is `closed`. `spell` writes out control tokens."""

    def __init__(self, spell: Callable[[str], str]) -> None:
        self.text = ""
        self.at = 0
        self.closed = False
        self.spell = spell

    def more(self) -> Reading[None]:
        if self.closed:
            raise Mismatch
        yield

    def at_end(self) -> Reading[bool]:
        """Return whether only space is left, once that is known."""
        while _SPACE.fullmatch(self.text, self.at):
            if self.closed:
                return True
            yield
        return False

    def choose(self, options: Iterable[str]) -> Reading[str]:
        """Read the longest of the options. Space may differ, and what trails is not read."""
        while True:
            ends = {o: end for o in options if (end := self._match(o)) != _NO_MATCH}
            if self.closed or _PARTIAL not in ends.values():
                break
            options = ends
            yield
        best = max(ends, key=lambda o: (ends[o], self.text.startswith(o, self.at)), default=None)
        if best is None or ends[best] == _PARTIAL:
            raise Mismatch
        self.at = ends[best]
        return best

    def until(self, closer: Any, write: Write) -> Reading[None]:
        """Write out the text before the first match of a `regex` pattern, and stop there."""
        while True:
            found = closer.search(self.text, self.at, partial=True)
            end = found.start() if found else len(self.text)
            write(self.spell(self.text[self.at : end]))
            self.at = end
            if found and not found.partial:
                return
            yield from self.more()

    def value(self, write: Write, raw_quote: str = "") -> Reading[None]:
        """Write out one value as JSON, from JSON, Python, or raw strings and bare keys."""
        stack: list[str] = []
        last = ""
        while True:
            space = yield from self._run(_SPACE)
            write(space if stack else "")
            first, in_object = self.text[self.at], stack[-1:] == ["{"]
            if first in ('"', "'", raw_quote):
                yield from self._string(write, first, escapes=first != raw_quote)
            elif first in "[{" or (stack and first in "]},:"):
                self.at += 1
                write(first)
                stack = [*stack, first] if first in "[{" else stack[: -1 if first in "]}" else None]
            elif raw_quote and in_object and last in "{,":
                write(dumps((yield from self._run(_BARE_KEY)).strip()))
            elif word := (yield from self._run(_WORD)):
                write(_PYTHON_WORDS.get(word, word))
            else:
                raise Mismatch
            last = first
            if not stack:
                return

    def _match(self, literal: str) -> int:
        text, at, in_word = self.text, self.at, False
        for character in literal:
            if not character.isspace():
                while not (in_word and character.isalnum()) and text[at : at + 1].isspace():
                    at += 1
                if at == len(text):
                    return _PARTIAL
                if text[at] != character:
                    return _NO_MATCH
                at += 1
            in_word = character.isalnum()
        return at

    def _run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Read all that a pattern matches, which is known once something else follows."""
        start = self.at
        while True:
            self.at += len(pattern.match(self.text, self.at)[0])  # type: ignore[index]
            if self.at < len(self.text):
                return self.text[start : self.at]
            yield from self.more()

    def _string(self, write: Write, quote: str, *, escapes: bool) -> Reading[None]:
        plain = re.compile(f"[^{quote}\\\\]*" if escapes else f"[^{quote}]*")
        self.at += 1
        write('"')
        while True:
            run = plain.match(self.text, self.at)[0]  # type: ignore[index]
            self.at += len(run)
            write(dumps(self.spell(run))[1:-1])
            ahead = self.text[self.at : self.at + 10]
            if ahead[:1] == quote:
                self.at += 1
                write('"')
                return
            if len(ahead) < _ESCAPE_LENGTHS.get(ahead[1:2], 2):
                yield from self.more()
            elif found := _ESCAPE.match(ahead):
                self.at += found.end()
                write(self._escape(found[1]))

    def _escape(self, code: str) -> str:
        """As in Python, a backslash that starts no escape stays."""
        if code in '"\\/bfnrt' or (code[0] == "u" and code[1:]):
            return "\\" + code
        if code[1:]:
            return dumps(chr(int(code[1:], 16))).encode(errors="backslashreplace").decode()[1:-1]
        return code if code == "'" else dumps("\\" + self.spell(code))[1:-1]
