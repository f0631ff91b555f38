"""Sampled tokens to text."""

from typing import Any

from kvmem_core.types import Chunk, InvalidToolCall, ToolCall


class ReplyParser:
    def __init__(self, tokenizer: Any, stop: tuple[str, ...]) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        self._tokens: list[int] = []
        self.done = False
        self.text = self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self.invalid_tool_calls: list[InvalidToolCall] = []

    def feed(self, token: int) -> Chunk | None:
        if token in self._tokenizer.eos_token_ids:
            self.done = True
        else:
            self._tokens.append(token)
        return self._emit(max(map(len, self._stop), default=1) - 1)

    def finish(self) -> Chunk | None:
        return self._emit(0)

    def _emit(self, held: int) -> Chunk | None:
        text = self._tokenizer.decode(self._tokens).rstrip("\ufffd")
        cuts = [at for stop in self._stop if (at := text.find(stop)) >= 0]
        self.done |= bool(cuts)
        new = text[len(self.text) : min(cuts, default=max(len(text) - held, 0))]
        self.text += new
        return Chunk(text=new) if new else None
