"""Sampled tokens to the text, reasoning and tool calls of a reply."""

from kvmem_core.chat.reply.calls import Call, CallReader
from kvmem_core.chat.reply.scanner import Expectation, Markers, Scanner, Span
from kvmem_core.chat.values import SURROGATE
from kvmem_core.types import Chunk, InvalidToolCall, ToolCall


class ReplyParser:
    """The chunks that `feed` and `finish` return join to exactly the public attributes."""

    def __init__(self, expectation: Expectation, stop: tuple[str, ...], drop_space: bool) -> None:
        self.done = False
        self.text = ""
        self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self.invalid_tool_calls: list[InvalidToolCall] = []
        spec, controls = expectation.spec, expectation.markup.vocabulary.controls
        stop = () if spec.forced else stop
        self._scanner = Scanner(expectation)
        self._reader = CallReader(expectation)
        self._stops = Markers(stop)
        self._stop_tokens = {controls[text] for text in stop if text in controls}
        self._drop_space = drop_space
        self._may_call = bool(spec.callable)
        self._held_text = self._held_reasoning = ""
        self._stopped = self._finished = False

    def feed(self, token: int) -> Chunk | None:
        if self.done or self._finished:
            return None
        seen = self._lengths()
        if token in self._stop_tokens and self._scanner.free:
            self.done = True
            return None
        self._take(self._scanner.feed(token))
        self.done = self._stopped or self._scanner.ended
        return self._since(seen)

    def finish(self) -> Chunk | None:
        if self._finished:
            return None
        self._finished = True
        seen = self._lengths()
        self._take(self._scanner.flush())
        calls, prose = self._reader.finish(cut=not self.done)
        self._add_calls(calls)
        if prose:
            self._add_text(("\n" if self.text else "") + prose.strip())
        self.text += self._held_text
        self.done |= self._stopped
        return self._since(seen)

    def _take(self, spans: list[Span]) -> None:
        for phase, text in spans:
            if self._stopped:
                return
            if phase == "text":
                self._add_text(text)
            elif phase == "reasoning":
                self._add_reasoning(text)
            else:
                self.text += self._held_text.rstrip()
                self._held_text = ""
                self._add_calls(self._reader.feed(text))

    def _add_text(self, marked: str) -> None:
        text = SURROGATE.sub("", marked)
        if self._drop_space and text:
            text, self._drop_space = text.removeprefix(" "), False
        text, stop, held = self._stops.split(self._held_text + text)
        if stop:
            self._stopped, held = True, ""
        elif self._may_call:
            # Space before a call belongs to the call.
            kept = text.rstrip()
            text, held = kept, text[len(kept) :] + held
        self.text += text
        self._held_text = held

    def _add_reasoning(self, marked: str) -> None:
        text = self._held_reasoning + SURROGATE.sub("", marked)
        text = text if self.reasoning else text.lstrip()
        kept = text.rstrip()
        self.reasoning += kept
        self._held_reasoning = text[len(kept) :]

    def _add_calls(self, calls: list[Call]) -> None:
        for call in calls:
            if isinstance(call, ToolCall):
                self.tool_calls.append(call)
            else:
                self.invalid_tool_calls.append(call)

    def _lengths(self) -> tuple[int, int, int]:
        return len(self.text), len(self.reasoning), len(self.tool_calls)

    def _since(self, seen: tuple[int, int, int]) -> Chunk | None:
        if seen == self._lengths():
            return None
        return Chunk(self.text[seen[0] :], self.reasoning[seen[1] :], self.tool_calls[seen[2] :])
