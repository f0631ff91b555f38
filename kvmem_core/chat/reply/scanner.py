"""Splits a reply, token by token, into reasoning, answer and tool calls."""

import codecs
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from kvmem_core.chat.spec import OutputSpec
from kvmem_core.chat.template.markup import Markup
from kvmem_core.chat.template.syntax import Syntax
from kvmem_core.chat.template.vocabulary import alternation

# "start" lasts until the reply shows what it is, and comes again after reasoning.
Phase = Literal["start", "header", "reasoning", "text", "call"]
Span = tuple[Phase, str]

_RECIPIENT = re.compile("to=(?:functions\\.)?([^\\s\ud800-\udfff]+)")


@dataclass(frozen=True)
class Expectation:
    """What the reply to one prompt may hold, and the phase in which the prompt leaves it."""

    markup: Markup
    spec: OutputSpec
    syntax: Syntax
    phase: Phase
    may_think: bool
    prefilled: bool

    @property
    def calls_in_headers(self) -> bool:
        return self.markup.channels is not None and self.syntax is not self.markup.builtin


class Markers:
    """Finds any of some strings in text that arrives in pieces."""

    def __init__(self, markers: Collection[str]) -> None:
        self._markers = markers
        self._longest = max(map(len, markers), default=0)
        self._whole = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))))
        self._initial = re.compile(alternation({marker[0] for marker in markers}))

    def split(self, text: str) -> tuple[str, str, str]:
        """Like `partition`. With no marker, the last part is what might yet become one."""
        if self._markers and (found := self._whole.search(text)):
            return text[: found.start()], found[0], text[found.end() :]
        for initial in self._initial.finditer(text, max(len(text) - self._longest + 1, 0)):
            tail = text[initial.start() :]
            if any(marker.startswith(tail) for marker in self._markers):
                return text[: initial.start()], "", tail
        return text, "", ""


class Scanner:
    """Spans are marked text. A call that lacks its outer tag comes out with the tag put back."""

    def __init__(self, expectation: Expectation) -> None:
        self.phase: Phase = expectation.phase
        self.ended = False
        self._expectation = expectation
        self._markup = markup = expectation.markup
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._thought = self._aside = False
        self._triggers = _triggers(expectation)
        # Inside constrained JSON, or in the middle of prose, a brace is only a brace.
        inline = [trigger for trigger in self._triggers if trigger[0] not in "{["]
        if expectation.spec.schema is not None:
            inline = []
        channels = markup.channels
        self._text_ends = Markers([*inline, channels.end] if channels else inline)
        self._reasoning_ends = Markers([channels.end if channels else markup.think_close])

    @property
    def free(self) -> bool:
        """In prose, or at a point where prose could start."""
        return self.phase in ("start", "text")

    def feed(self, token: int) -> list[Span]:
        vocabulary = self._markup.vocabulary
        if token in self._markup.end_tokens:
            self.ended = True
            return []
        if symbol := vocabulary.symbols.get(token):
            self._held += self._decoder.decode(b"", final=True) + symbol
        else:
            self._held += self._decoder.decode(vocabulary.piece(token))
        spans: list[Span] = []
        while not self.ended:
            phase = self.phase
            if text := self._advance():
                spans.append((phase, text))
            if self.phase == phase:
                break
        return spans

    def flush(self) -> list[Span]:
        """A character that was cut in half is dropped."""
        held, self._held = self._held, ""
        if self.phase == "header" or not held:
            return []
        if self.phase == "start":
            return [] if self._expectation.spec.required else [("text", self._trimmed(held))]
        return [(self.phase, held)]

    def _advance(self) -> str:
        """Returns the text that is now known to belong to the current phase."""
        text = ""
        if self.phase == "start":
            self._begin()
        elif self.phase == "header":
            self._read_header()
        elif self.phase == "call":
            text, self._held = self._held, ""
        elif self.phase == "reasoning":
            text, marker, self._held = self._reasoning_ends.split(self._held)
            if marker:
                self.phase = "header" if self._markup.channels else "start"
                self._thought = True
                if self._expectation.spec.forced:
                    self._held = ""  # the rest of this token was sampled with no mask
        else:
            text, marker, self._held = self._text_ends.split(self._held)
            if marker in self._triggers:
                self.phase, self._held = "call", self._triggers[marker] + self._held
            elif marker:
                self.phase, self.ended = "header", not self._aside
        return text

    def _begin(self) -> None:
        markup = self._markup
        text = self._held.lstrip()
        openers = [markup.think_open, markup.think_close, *self._triggers]
        opener = next((opener for opener in openers if text.startswith(opener)), None)
        if opener is None:
            if any(opener.startswith(text) for opener in openers):
                return
            if text[0] in markup.vocabulary.tokens_by_symbol and self._triggers:
                self._held = text[1:]  # such as Llama's <|python_tag|>, which may precede a call
                self._begin()
            else:
                self.phase, self._held = "text", self._trimmed(self._held)
        elif opener in self._triggers:
            self.phase, self._held = "call", self._triggers[opener] + text[len(opener) :]
        else:
            self.phase = "reasoning"
            self._held = text.removeprefix(markup.think_open)

    def _trimmed(self, text: str) -> str:
        return text.lstrip() if self._thought or self._expectation.spec.forced else text

    def _read_header(self) -> None:
        channels, expectation = self._markup.channels, self._expectation
        assert channels is not None
        header, found, rest = self._held.partition(channels.body)
        if not found:
            return
        self._held = rest
        recipient = _RECIPIENT.search(header)
        name = recipient[1] if recipient else ""
        self._aside = "commentary" in header
        declared = name in expectation.spec.callable
        if not declared and name in ("", "self", "user", "commentary"):
            self.phase = "reasoning" if name == "self" or "analysis" in header else "start"
        elif expectation.spec.callable and expectation.calls_in_headers:
            head = expectation.syntax.open + expectation.syntax.head(name)
            self.phase, self._held = "call", head.partition(found)[0] + found + rest
        else:
            self.phase = "reasoning"  # addressed to a tool that is not there, so not to the user


def _triggers(expectation: Expectation) -> dict[str, str]:
    """Each text that starts a call, and the same start in the model's proper syntax."""
    syntax, spec = expectation.syntax, expectation.spec
    if not spec.callable or expectation.calls_in_headers:
        return {}
    triggers = {syntax.trigger: syntax.trigger} if syntax.trigger else {}
    if not (spec.forced and syntax.trigger):
        for name in spec.callable:
            triggers |= syntax.bare_triggers(name)
    return triggers
