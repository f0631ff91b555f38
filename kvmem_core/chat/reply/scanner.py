"""Splits a reply, token by token, into reasoning, answer and tool calls."""

import codecs
import re
from collections.abc import Collection

from kvmem_core.chat.reply.expectation import Expectation, Phase
from kvmem_core.chat.reply.reader import RawCall
from kvmem_core.chat.reply.trailing import TrailingCalls
from kvmem_core.chat.template.vocabulary import alternation

Fragment = tuple[Phase, str]

_RECIPIENT = re.compile("to=(?:functions\\.)?([^\\s\ud800-\udfff]+)")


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
    """Yields marked text. A call that lacks its outer tag comes out with the tag put back."""

    def __init__(self, expectation: Expectation) -> None:
        self.phase: Phase = expectation.phase
        self.ended = False
        self.reasoning_tokens = 0  # without the markers around them
        self._expectation = expectation
        self._markup = markup = expectation.markup
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._thought = self._aside = self._owes_answer = False
        self._triggers = _triggers(expectation)
        spec, channels = expectation.spec, markup.channels
        # Inside constrained JSON, a tag is only text.
        tag = expectation.syntax.trigger if self._triggers and spec.schema is None else ""
        self._text_ends = Markers(list(filter(None, [tag, channels.end if channels else ""])))
        self._reasoning_ends = Markers([channels.end if channels else markup.think_close])
        self._trailing = TrailingCalls(expectation) if spec.callable else None
        self._trailing_phase: Phase = "text"

    @property
    def may_end(self) -> bool:
        """False from the start of reasoning until an answer or a call has come of it."""
        owed = self.phase == "reasoning" or self._owes_answer
        return not owed or bool(self._trailing and self._trailing.calls())

    @property
    def free(self) -> bool:
        """In prose, or at a point where prose could start."""
        return self.phase in ("start", "text")

    @property
    def inside_character(self) -> bool:
        """Whether the last token ended with only some of a character's bytes."""
        pending, _ = self._decoder.getstate()
        return bool(pending)

    def feed(self, token: int) -> list[Fragment]:
        vocabulary = self._markup.vocabulary
        if token in self._markup.end_tokens:
            self.ended = True
            return []
        if symbol := vocabulary.symbols.get(token):
            self._held += self._decoder.decode(b"", final=True) + symbol
        else:
            self._held += self._decoder.decode(vocabulary.piece(token))
        fragments: list[Fragment] = []
        first = self.phase
        while not self.ended:
            phase = self.phase
            text = self._advance()
            fragments += self._fragments(phase, text)
            if self.phase == phase and not (text and self._held):
                break
        self.reasoning_tokens += first == self.phase == "reasoning"
        if self.phase in ("reasoning", "text", "call"):
            self._owes_answer = self.phase == "reasoning"
        return fragments

    def flush(self, *, cut: bool) -> tuple[list[Fragment], list[RawCall]]:
        """Return the fragments that were held back, and the calls that end the prose or reasoning.

        A character that was cut in half is dropped.
        """
        held, self._held = self._held, ""
        fragments: list[Fragment] = []
        if self.phase != "start":
            fragments = self._fragments(self.phase, "" if self.phase == "header" else held)
        elif not self._expectation.spec.required:
            fragments = self._fragments("text", self._trimmed(held))
        if self._trailing is None:
            return fragments, []
        if not cut and (calls := self._trailing.calls()):
            return fragments, calls
        return [*fragments, (self._trailing_phase, self._trailing.release())], []

    def _fragments(self, phase: Phase, text: str) -> list[Fragment]:
        """Pass prose and reasoning by the search for a call at the reply's end."""
        trailing, fragments = self._trailing, []
        if trailing and (text or self.phase == "call") and phase != self._trailing_phase:
            fragments.append((self._trailing_phase, trailing.release()))
            trailing = self._trailing = TrailingCalls(self._expectation)
            self._trailing_phase = phase
        searched = phase == "reasoning" or (phase == "text" and not self._expectation.spec.forced)
        fragments.append((phase, trailing.feed(text) if trailing and searched and text else text))
        return [fragment for fragment in fragments if fragment[1]]

    def _advance(self) -> str:
        """Return the text that is now known to belong to the current phase."""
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
            if marker in self._triggers and text:
                self._held = marker + self._held  # it is judged by the text before it
            elif marker in self._triggers and self._quoting:
                text = marker
            elif marker in self._triggers:
                self.phase, self._held = "call", marker + self._held
            elif marker:
                self.phase, self.ended = "header", not self._aside
        return text

    @property
    def _quoting(self) -> bool:
        return bool(self._trailing and self._trailing_phase == "text" and self._trailing.quoting)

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
    """Map each text that opens a reply with a call to the same start in the proper syntax."""
    syntax, spec = expectation.syntax, expectation.spec
    if not spec.callable or expectation.calls_in_headers:
        return {}
    triggers = {syntax.trigger: syntax.trigger} if syntax.trigger else {}
    if not (spec.forced and syntax.trigger):
        for name in spec.callable:
            triggers |= syntax.bare_triggers(name)
    return triggers
