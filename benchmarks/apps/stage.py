"""What an app runs against: a real engine whose replies are dictated, a person, and a tool."""

import collections
import json
import random
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kvmem import Engine, Reply
from kvmem_core.bench.instruments import Instruments
from kvmem_core.bench.prompts import Messages, Prompts
from kvmem_core.model.files import locate

Message = dict[str, Any]
Script = Callable[[Messages, dict[str, Any]], Message]

_ANSWER_WORDS = 120
_RESULT_WORDS = 300
_QUESTION_WORDS = 20


def tiny_model(source: str, architecture: str, folder: Path) -> str:
    """Build a random model with the tokenizer and the chat template of `source`."""
    from mlx_lm.utils import load_tokenizer

    from tests import tiny

    original = locate(source)
    size = len(load_tokenizer(original))
    tiny.build(folder, architecture, vocab_size=size, max_position_embeddings=65536)
    for pattern in ("tokenizer*", "*.jinja", "special_tokens_map.json"):
        for file in original.glob(pattern):
            shutil.copyfile(file, folder / file.name)
    return str(folder)


class Stage(Engine):
    """An engine that runs the whole model, and then says what `script` returns for the call.

    It takes one call at a time.
    """

    def __init__(self, prompts: Prompts, text: str, turns: int, pause: float, **options: Any):
        super().__init__(speculate=False, **options)
        self.turns = turns
        self.script: Script = self.answer_or_search
        self.replies: list[Reply] = []
        self._prompts = prompts
        self._pause = pause
        self._words = [word for word in text.split() if word.isascii() and word.isalpha()]
        self._random = random.Random(0)
        self._tokens: list[int] = []
        self._questions = 0
        self._by_prompt: dict[tuple[int, ...], list[int]] = collections.defaultdict(
            lambda: self._tokens
        )
        instruments = Instruments(self)
        instruments.dictate(self._by_prompt)
        self.steps = instruments.record_steps()

    def prose(self, words: int) -> str:
        start = self._random.randrange(len(self._words) - words)
        return " ".join(self._words[start : start + words]) + "."

    def questions(self) -> Iterator[str]:
        """Yield a person's questions. The person takes time over each but the first."""
        for turn in range(self.turns):
            if turn:
                time.sleep(self._pause)
            self._questions += 1
            yield self.prose(_QUESTION_WORDS)

    def search_tool(self) -> Callable[[str], str]:
        def search(query: str) -> str:
            """Search the web, and return the best passages."""
            time.sleep(self._pause / 2)
            return self.prose(_RESULT_WORDS)

        return search

    def say(self, text: str | None = None) -> Message:
        return {"role": "assistant", "content": text or self.prose(_ANSWER_WORDS)}

    def answer_or_search(self, messages: Messages, options: dict[str, Any]) -> Message:
        """The default script: every other question takes one search, if there is such a tool."""
        tools = [tool["function"]["name"] for tool in options.get("tools") or ()]
        has_result = any(message["role"] == "tool" for message in messages[-2:])
        if "search" not in tools or has_result or self._questions % 2 == 0:
            return self.say()
        function = {"name": "search", "arguments": json.dumps({"query": self.prose(5)})}
        call = {"id": "1", "type": "function", "function": function}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    def chat(self, messages: Any, **options: Any) -> Reply:
        said = self.script(messages, options)
        self._tokens = self._spelling(said, options.get("tools"))
        self._by_prompt.clear()  # a prompt that comes twice gets another reply
        reply = super().chat(messages, **options)
        expected = (said["content"], len(said.get("tool_calls", ())))
        if (reply.text, len(reply.tool_calls)) != expected:
            raise RuntimeError(f"the model was to say {said}, and said {reply}")
        self.replies.append(reply)
        return reply

    async def achat(self, messages: Any, **options: Any) -> Reply:
        return self.chat(messages, **options)

    def settle(self) -> None:
        """Wait for the work that follows the last reply, so that it is counted."""
        time.sleep(self._pause)
        self.flush()

    def _spelling(self, said: Message, tools: Any) -> list[int]:
        """Return the tokens in which this model's template writes a reply, up to its end."""
        question = {"role": "user", "content": "."}
        following = question
        if "tool_calls" in said:
            following = {"role": "tool", "tool_call_id": "1", "content": "."}
        start = len(self._prompts.encode([question], tools=tools))
        rest = self._prompts.encode([question, said, following], tools=tools)[start:]
        ends = self._prompts.tokenizer.eos_token_ids
        return rest[: 1 + next(at for at, token in enumerate(rest) if token in ends)]
