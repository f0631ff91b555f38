"""Messages to tokens and tokens to replies, for one model."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvmem_core.chat.grammar import Constraint
from kvmem_core.chat.parser import ReplyParser
from kvmem_core.chat.prompt import History, Prompt
from kvmem_core.errors import InvalidRequestError
from kvmem_core.options import Messages, Options


class ChatFormat:
    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer = tokenizer

    def prompt(self, messages: Messages, options: Options) -> Prompt:
        if not isinstance(messages, list | tuple) or not messages:
            raise InvalidRequestError("messages must be a non-empty list")
        clean = [{"role": m["role"], "content": m["content"]} for m in messages]
        tokens = self._encode(clean, True)
        return Prompt(tokens, options, clean, [], len(self._encode(clean, False)))

    def constraint(self, prompt: Prompt) -> Constraint | None:
        return None

    def parser(self, prompt: Prompt) -> ReplyParser:
        return ReplyParser(self._tokenizer, prompt.options.stop)

    def history(self, prompt: Prompt, parser: ReplyParser) -> History | None:
        messages = [*prompt.messages, {"role": "assistant", "content": parser.text}]
        return History(self._encode(messages, False), messages)

    def _encode(self, messages: list[dict[str, Any]], generate: bool) -> NDArray[np.int32]:
        ids = self._tokenizer.apply_chat_template(messages, add_generation_prompt=generate)
        return np.array(ids, np.int32)
