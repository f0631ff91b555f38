"""A conversation as the model will see it."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

from kvmem_core.chat.prompt.encoder import Tokens
from kvmem_core.chat.prompt.renderer import Renderer
from kvmem_core.chat.reply.expectation import Expectation
from kvmem_core.chat.values import Json
from kvmem_core.options import Options


@dataclass
class Prompt:
    """`messages` and `tools` are clean copies: rendered again, they give the same tokens."""

    tokens: Tokens
    options: Options
    messages: list[Json]
    tools: list[Json]
    renderer: Renderer = field(repr=False)
    expectation: Expectation = field(repr=False)

    @cached_property
    def end(self) -> int:
        """`tokens[:end]` has no generation prompt: any longer conversation starts with it."""
        return self.renderer.settled(self.tokens, self.messages)

    def boundaries(self) -> tuple[int, int]:
        """How many tokens are shared with two kinds of prompt.

        First, any with the same system text and tools. Second, any that differs only in its last
        message.
        """
        return self._boundaries

    @cached_property
    def _boundaries(self) -> tuple[int, int]:
        *earlier, last = self.messages
        system = list(takewhile(lambda message: message["role"] == "system", self.messages))
        return (
            self.renderer.shared(self.tokens, system, "user"),
            self.renderer.shared(self.tokens, earlier, last["role"]),
        )


@dataclass
class History:
    """A conversation with its reply, and as much of the next prompt as can be foreseen."""

    tokens: Tokens
    messages: list[Json]
