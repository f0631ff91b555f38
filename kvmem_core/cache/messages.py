"""Comparing conversations by their messages. That never decides what is reused."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kvmem_core.images import fingerprint

Message = dict[str, Any]
Messages = list[Message]

_REPLIES_TRIED = 3  # a client may have split a reply, or have added one of its own


def text_of(message: Message) -> str:
    """Return a message's text, with a short name in the place of each attachment."""
    content = message.get("content") or ""
    return "".join(map(_block_text, content)) if isinstance(content, list) else str(content)


def _block_text(block: dict[str, Any]) -> str:
    if "image_url" in block:
        return f"[image {fingerprint(block['image_url']['url'])}]"
    return block.get("text", f"[{block['type']}]")


def images_of(message: Message) -> list[str]:
    content = message.get("content")
    blocks = content if isinstance(content, list) else ()
    return [_block_text(block) for block in blocks if "image_url" in block]


def calls_of(message: Message) -> list[Any]:
    return [call.get("function") for call in message.get("tool_calls") or ()]


def same(a: Message, b: Message) -> bool:
    return a["role"] == b["role"] and text_of(a) == text_of(b) and calls_of(a) == calls_of(b)


def common_messages(a: Messages, b: Messages) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if not same(x, y)), min(len(a), len(b)))


def reply_indices(messages: Messages) -> list[int]:
    """Return where the latest few replies stand, latest first."""
    found = []
    for index in range(len(messages) - 1, 0, -1):
        if messages[index]["role"] == "assistant":
            found.append(index)
            if len(found) == _REPLIES_TRIED:
                break
    return found


def find_reply(old: Messages, new: Messages) -> int | None:
    """Return where `new` has the reply that ended `old`, whatever has changed before it."""
    if len(old) < 2 or old[-1]["role"] != "assistant":
        return None
    # A client may reword the reply, or clear the input before it, but hardly both.
    for index in reply_indices(new):
        if same(new[index], old[-1]) or same(new[index - 1], old[-2]):
            return index
    return None


def stable_messages(messages: Messages, rendering: Mapping[str, Any]) -> Messages:
    """Return the messages without their volatile text, which later prompts will not repeat."""
    return spliced(messages, rendering.get("moved", ()), "")


def spliced(messages: Messages, moves: Sequence[Sequence[int]], filler: str) -> Messages:
    """Put `filler` in the place of each move, which is a message's index, a start and an end."""
    messages = list(messages)
    for index, start, end in reversed(moves):
        text = messages[index]["content"]
        messages[index] = messages[index] | {"content": text[:start] + filler + text[end:]}
    return messages


def options_of(rendering: Mapping[str, Any]) -> dict[str, Any]:
    """Return the request options in a branch's `rendering`, without its notes."""
    return {name: value for name, value in rendering.items() if name not in ("today", "moved")}


def arguments_for(messages: Any, rendering: Mapping[str, Any]) -> dict[str, Any]:
    """Return the request options that render a branch's messages again, however old its clocks."""
    texts = (messages[at]["content"][start:end] for at, start, end in rendering.get("moved", ()))
    arguments = options_of(rendering)
    if pattern := "|".join(map(re.escape, texts)):
        arguments.setdefault("volatile", pattern)
    return arguments
