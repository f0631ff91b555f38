"""A conversation as the model will see it."""

import itertools
from dataclasses import dataclass, field

from kvmem_core.chat.lazy import lazy
from kvmem_core.chat.prompt.renderer import Renderer
from kvmem_core.chat.prompt.volatile import Move, system_prompt, with_pointers
from kvmem_core.chat.reply.expectation import Expectation
from kvmem_core.chat.values import Json
from kvmem_core.options import Options
from kvmem_core.prompt import Prompt


@dataclass
class ChatPrompt(Prompt):
    """A prompt with what it was rendered from. `messages` and `tools` are clean copies."""

    options: Options
    messages: list[Json]
    tools: list[Json]
    moves: list[Move]  # the parts of the system prompt that are shown last
    today: str | None  # the real date, in ISO form, if the template printed it
    opening: str  # the schema line, if it opens the last message
    renderer: Renderer = field(repr=False)
    expectation: Expectation = field(repr=False)

    @lazy
    def stable_messages(self) -> list[Json]:
        """The messages as later prompts will show them: with pointers for the text that moved."""
        return with_pointers(self.messages, self.moves)

    @lazy
    def end(self) -> int:
        """`tokens[:end]` has no generation prompt: any longer conversation starts with it."""
        return self.renderer.settled(self.tokens, self.stable_messages)

    @lazy
    def system_end(self) -> int:
        """How many tokens are shared with any prompt that has the same system text and tools."""
        return self.renderer.shared(self.tokens, system_prompt(self.stable_messages), "user")

    @lazy
    def input_start(self) -> int:
        """How many tokens are shared with any prompt that differs only in its last message."""
        *earlier, last = self.stable_messages
        return self.renderer.shared(self.tokens, earlier, last["role"], self.opening)

    @property
    def last_reply_start(self) -> int:
        """How many tokens are shared with any prompt that differs only in its last two messages."""
        return self.renderer.shared(self.tokens, self.stable_messages[:-2], "assistant")

    @lazy
    def input_end(self) -> int:
        """As `end`, for a request that is sent again: its schema line is then still there."""
        if not self.opening:
            return self.end
        *earlier, last = self.stable_messages
        last = last | {"content": self.opening + self.renderer.pictures.text_of(last["content"])}
        return self.renderer.settled(self.tokens, [*earlier, last])

    @lazy
    def keeps_old_reasoning(self) -> bool:
        """Whether a reply's reasoning stays in the prompt once the next question has come."""
        return self.renderer.keeps_old_reasoning()

    def checkpoints(self) -> tuple[int, ...]:
        """The positions at which later prompts are likely to part from this one."""
        return self.system_end, self.input_start, self.end, self.input_end, *self._oldest_image()

    def _oldest_image(self) -> tuple[int, ...]:
        """Where a prompt will part from this one if it drops that image, or its whole message."""
        messages = self.stable_messages
        for index, message in enumerate(messages if self.placeholders else ()):
            if not isinstance(message["content"], str):
                blocks = itertools.takewhile(lambda b: b["type"] == "text", message["content"])
                openings = {"", "".join(block["text"] for block in blocks)}
                shared = self.renderer.shared
                earlier = messages[:index]
                return tuple(shared(self.tokens, earlier, message["role"], o) for o in openings)
        return ()


@dataclass
class History(Prompt):
    """A conversation with its reply, and as much of the next prompt as can be foreseen."""

    messages: list[Json]
    stem: int  # as `ChatPrompt.end`, for these tokens
    # False after an answer to a schema. The next request may well be another input for that
    # schema, so these tokens, which lack the schema line, must not displace the prompt's own.
    replaces_prompt: bool
