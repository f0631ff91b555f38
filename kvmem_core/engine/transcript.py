"""What a turn needs from the chat template after its prompt has been rendered."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from kvmem_core.gil import sharing_the_gil

if TYPE_CHECKING:
    from kvmem_core.chat.format import ChatFormat
    from kvmem_core.chat.prompt.prompt import ChatPrompt, History
    from kvmem_core.chat.reply.parser import ReplyParser

# Runs a task on a rendering thread, and then a callback with its outcome on the worker.
Offload = Callable[[Callable[[], Any], Callable[[Future[Any]], None]], None]


class Transcript:
    """A conversation with its reply, as its branch will keep it and the next turn will send it.

    The `render` methods run the template, so the worker never calls them.
    """

    def __init__(self, chat: "ChatFormat", prompt: "ChatPrompt", parser: "ReplyParser") -> None:
        self._chat = chat
        self._prompt = prompt
        self._parser = parser

    def messages(self) -> list[dict[str, Any]]:
        """Return the messages with the finished reply. After `render_stem`, it renders nothing."""
        return self._chat.with_reply(self._prompt, self._parser)

    @sharing_the_gil()
    def render_stem(self) -> int:
        """Return how many tokens the next turn will share. It can run while the reply is made."""
        if self._prompt.expectation.markup.reasoning_field:
            _ = self._prompt.keeps_old_reasoning  # the prompt keeps it, for `messages`
        return self._prompt.end

    @sharing_the_gil()
    def render_history(self) -> "History | None":
        """Return how the next prompt will start, or None if that should not be prefilled."""
        history = self._chat.history(self._prompt, self._parser)
        return history if history and history.replaces_prompt else None
