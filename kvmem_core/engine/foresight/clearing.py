"""Learning how an app clears or shortens its older messages, such as tool results."""

import os
from dataclasses import dataclass

from kvmem_core.cache.messages import Message, Messages, text_of

_LEAST_KEPT_CHARS = 16  # a shorter common start is chance


@dataclass(frozen=True)
class Clearing:
    """Each message of `role` but the last `spared` is cut to `kept_chars`, and gets `ending`."""

    role: str
    spared: int
    kept_chars: int
    ending: str

    @classmethod
    def between(cls, before: Message, new: Messages, index: int) -> "Clearing":
        """Return the rule by which `before` became `new[index]`, the last message to change."""
        text = text_of(new[index])
        common = os.path.commonprefix([text_of(before), text])  # noqa: RUF071  by characters
        kept = len(common) if len(common) >= _LEAST_KEPT_CHARS else 0
        spared = sum(message["role"] == before["role"] for message in new[index + 1 :])
        return cls(before["role"], spared, kept, text[kept:])

    def apply(self, messages: Messages, coming: int = 0) -> Messages:
        """Clear the older messages, given that `coming` more of the role will follow."""
        indices = [index for index, message in enumerate(messages) if message["role"] == self.role]
        cleared = list(messages)
        for index in indices[: max(0, len(indices) + coming - self.spared)]:
            text = text_of(messages[index])
            if len(text) > self.kept_chars:
                cleared[index] = messages[index] | {
                    "content": text[: self.kept_chars] + self.ending
                }
        return cleared
