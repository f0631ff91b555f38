"""An agent's conversations, and which of them a prompt continues."""

import functools
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import xxhash

from kvmem_core.cache.keys import Chain, Entries, Fences, Tokens, common_length, root_id
from kvmem_core.cache.messages import Messages, stable_messages, text_of
from kvmem_core.cache.naming import Name

_LABEL_CHARS = 80

# A prompt is compared with this many of its agent's branches, however many there are.
MATCHING = 4  # those that share the most messages with it
RECENT = 6  # and the latest, in case its first messages were edited


@dataclass(frozen=True, eq=False)
class Branch:
    """One conversation as its last turn left it. The next turn replaces it under the same id."""

    name: Name
    tag: str
    salt: str
    tokens: Tokens
    stem: int  # a prompt that shares this many tokens continues the branch, or retries it
    checkpoints: tuple[int, ...]  # where layers that cannot rewind can resume
    entries: Entries  # what the branch keeps alive; some of it may be gone
    messages: Messages
    rendering: dict[str, Any]  # the options, such as tools, that shaped the prompt
    last_used: float
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    resumed: bool = True  # False until a second turn has continued it
    fences: Fences = ()

    def chain(self) -> Chain:
        return Chain(root_id(self.tag, self.name.namespace, self.salt), self.tokens, self.fences)

    @functools.cached_property
    def digests(self) -> list[int]:
        return message_digests(self.name, self.tag, self.messages, self.rendering)

    @property
    def stable_messages(self) -> Messages:
        return stable_messages(self.messages, self.rendering)

    @property
    def label(self) -> str:
        """The opening words of the first message, for an agent whose id says nothing."""
        if not self.name.is_default:
            return ""
        opening = text_of(self.messages[0])[: 4 * _LABEL_CHARS]
        return " ".join(opening.split())[:_LABEL_CHARS]


def message_digests(
    name: Name, tag: str, messages: Messages, rendering: Mapping[str, Any]
) -> list[int]:
    """Hash the first message, the first two, and so on, up to the last that is not a reply.

    Digests only suggest which branches to compare with. Tokens decide what is reused.
    """
    digests = []
    count = 1
    digest = xxhash.xxh3_64_intdigest(f"{tag} {name.digest}".encode())
    for message in stable_messages(messages, rendering):
        text = f"{message['role']}\0{text_of(message)}"
        # SQLite's integers are signed.
        digest = xxhash.xxh3_64_intdigest(text.encode(errors="replace"), digest) >> 1
        digests.append(digest)
        if message["role"] != "assistant":
            count = len(digests)
    return digests[:count]


def continued(branches: Sequence[Branch], tokens: Tokens) -> list[Branch]:
    """Return the branches that a turn with these tokens replaces, longest first."""
    matches = [b for b in branches if common_length(b.tokens, tokens) >= b.stem]
    return sorted(matches, key=lambda branch: -branch.stem)
