"""Sampled tokens to the text, reasoning and tool calls of a reply."""

import json

from kvmem_core.chat.reply.calls import CallParser
from kvmem_core.chat.reply.expectation import Expectation
from kvmem_core.chat.reply.scanner import Fragment, Markers, Scanner
from kvmem_core.chat.schema.validation import Validator
from kvmem_core.chat.values import SURROGATE
from kvmem_core.types import Chunk


class ReplyParser:
    """The chunks that `feed` and `finish` return join to exactly the public attributes."""

    def __init__(self, expectation: Expectation, stop: tuple[str, ...], drop_space: bool) -> None:
        self.done = False
        self.text = ""
        self.reasoning = ""
        self.stop_string: str | None = None
        self._spec = spec = expectation.spec
        self._validator = Validator()
        self._calls = CallParser(expectation, self._validator)
        self.tool_calls, self.invalid_tool_calls = self._calls.valid, self._calls.invalid
        vocabulary, syntax = expectation.markup.vocabulary, expectation.syntax
        stop = () if spec.forced else stop
        self._scanner = Scanner(expectation)
        self._stops = Markers(stop)
        self._stop_tokens = {vocabulary.controls[s]: s for s in stop if s in vocabulary.controls}
        # Control tokens leave no text, except those of a call that is only mentioned.
        mentioned = spec.callable and not expectation.calls_in_headers
        self._spellings = {s: vocabulary.spell(s) for s in syntax.symbols} if mentioned else {}
        self._drop_space = drop_space
        self._held_text = self._held_reasoning = ""
        self._stop_token: str | None = None
        self._finished = False

    @property
    def reasoning_tokens(self) -> int:
        return self._scanner.reasoning_tokens

    def feed(self, token: int) -> Chunk | None:
        """Return what a sampled token adds to the reply, if anything yet."""
        if self.done or self._finished:
            return None
        seen = self._lengths()
        if token in self._stop_tokens and self._scanner.free:
            self.done, self._stop_token = True, self._stop_tokens[token]
            return None
        self._take(self._scanner.feed(token))
        self.done = self.stop_string is not None or self._scanner.ended
        return self._since(seen)

    def finish(self) -> Chunk | None:
        """Return what was held back. Unless `done`, the reply counts as cut."""
        if self._finished:
            return None
        self._finished = True
        seen = self._lengths()
        fragments, trailing = self._scanner.flush(cut=not self.done)
        self._take(fragments)
        if prose := self._calls.finish(cut=not self.done):
            self._add_text(("\n" if self.text else "") + prose.strip())
        for call in trailing if self.stop_string is None else ():
            self._held_text = self._held_text.rstrip()
            self._calls.deliver(call)
        self.text += self._held_text
        self.stop_string = self.stop_string or self._stop_token
        self.done |= self.stop_string is not None
        return self._since(seen)

    def schema_error(self) -> str:
        """Return why the finished text fails `response_format`, or nothing if it does not."""
        schema = self._spec.schema
        if schema is None or self.tool_calls:
            return ""
        try:
            value = json.loads(self.text)
        except (ValueError, RecursionError):
            return "the reply is not whole JSON"
        return self._validator.violation(value, schema) or ""

    def _take(self, fragments: list[Fragment]) -> None:
        for phase, text in fragments:
            if self.stop_string is not None:
                return
            if phase == "text":
                self._add_text(text)
            elif phase == "reasoning":
                self._add_reasoning(text)
            else:
                self.text += self._held_text.rstrip()
                self._held_text = ""
                self._calls.feed(text)

    def _add_text(self, marked: str) -> None:
        text = self._plain(marked)
        if self._drop_space and text:
            text, self._drop_space = text.removeprefix(" "), False
        text, stop, held = self._stops.split(self._held_text + text)
        if stop:
            self.stop_string, held = stop, ""
        elif self._spec.callable:
            # Space before a call belongs to the call.
            kept = text.rstrip()
            text, held = kept, text[len(kept) :] + held
        self.text += text
        self._held_text = held

    def _add_reasoning(self, marked: str) -> None:
        text = self._held_reasoning + self._plain(marked)
        text = text if self.reasoning else text.lstrip()
        kept = text.rstrip()
        self.reasoning += kept
        self._held_reasoning = text[len(kept) :]

    def _plain(self, marked: str) -> str:
        return SURROGATE.sub(lambda symbol: self._spellings.get(symbol[0], ""), marked)

    def _lengths(self) -> tuple[int, ...]:
        return tuple(map(len, (self.text, self.reasoning, self.tool_calls, self._calls.deltas)))

    def _since(self, seen: tuple[int, ...]) -> Chunk | None:
        if seen == self._lengths():
            return None
        return Chunk(
            self.text[seen[0] :],
            self.reasoning[seen[1] :],
            self.tool_calls[seen[2] :],
            tool_call_deltas=self._calls.deltas[seen[3] :],
        )
