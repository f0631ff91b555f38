"""Prompts of a given length, cut from a text."""

import sys
from typing import Any

from mlx_lm.utils import load_tokenizer

from kvmem_core.chat.format import ChatFormat
from kvmem_core.errors import InvalidRequestError
from kvmem_core.model.files import locate
from kvmem_core.options import Options

Messages = list[dict[str, Any]]


class Prompts:
    """Passages of a text. Each call gives another, so that no cache has seen it."""

    def __init__(self, model: str, text: str) -> None:
        self.tokenizer = load_tokenizer(locate(model))
        self.tokenizer.model_max_length = sys.maxsize  # or it warns of the text's length
        self.ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False)
        self._format = ChatFormat(self.tokenizer, len(self.tokenizer))
        self._start = 0

    def passage(self, tokens: int) -> str:
        if tokens >= len(self.ids):
            raise InvalidRequestError(
                f"the text has {len(self.ids)} tokens, and {tokens} are needed"
            )
        self._start = (self._start + 1009) % (len(self.ids) - tokens)
        return self.tokenizer.decode(self.ids[self._start : self._start + tokens]).strip()

    def briefing(self, tokens: int) -> Messages:
        """Return a system message and a question, about `tokens` long once rendered."""
        question = {"role": "user", "content": "Retell all of this at great length."}
        overhead = len(self.encode([{"role": "system", "content": ""}, question]))
        return [{"role": "system", "content": self.passage(max(1, tokens - overhead))}, question]

    def encode(self, messages: Messages, **options: Any) -> list[int]:
        """Return the tokens that kvmem gives the model, so that a peer reads the same."""
        return self._format.prompt(messages, Options.parse(options)).tokens.tolist()

    def encode_history(self, history: Messages) -> list[int]:
        """Return the tokens that any prompt starts with, if it adds a question to `history`."""
        first, second = (self.encode([*history, {"role": "user", "content": c}]) for c in "ab")
        return first[: next(i for i, token in enumerate(first) if token != second[i])]
