"""Working out a `volatile` pattern from a few versions of one system prompt.

The versions may agree on more than the app's own text, as when two searches find one passage.
So a pattern is anchored on a tag, a label or a heading, and rather moves too much than too little.
"""

import os
import re
from collections.abc import Iterator

_ANCHOR_CHARS = 40
_MOST_PARTS = 4
_MOVED = "\0"
_OPENING_TAG = re.compile(r"<([A-Za-z][\w-]{0,40})[^<>]{0,80}>")
_LABEL = re.compile(r"(?:^|(?<=[.!?] ))[^\n:.!?\0]{1,40}: ?(?=[^\n]*\Z)", re.MULTILINE)
_HEADING = re.compile(r":[ \t]*\n+|^#[^\n]*\n+|^[^\n:.\0]{1,40}: ", re.MULTILINE)
_SENTENCE_END = re.compile(r"\n+|[.!?] ")


def volatile_pattern(versions: list[list[str]]) -> str:
    """Return a pattern that matches all that differs. A version is a call's system messages."""
    parts: list[str] = []
    for texts in zip(*versions, strict=False):
        parts += _parts(list(texts))
    shortest = min(map(len, versions))
    if any(len(version) > shortest for version in versions):  # a message that comes and goes
        parts += _parts([version[shortest] for version in versions if len(version) > shortest])
    return "(?s)" + ("|".join(dict.fromkeys(parts)) or ".+")


def _parts(texts: list[str]) -> list[str]:
    parts: list[str] = []
    while len(set(left := _without(parts, texts))) > 1:
        candidates = (part for part in _candidates(left) if _gains([*parts, part], texts, left))
        part = next(candidates, None)
        if part is None or len(parts) == _MOST_PARTS:
            return [_after(_anchor(_common_start(texts))) + ".+"]
        parts.append(part)
    return parts


def _without(parts: list[str], texts: list[str]) -> list[str]:
    return [re.sub("(?s)" + "|".join(parts), _MOVED, text) for text in texts] if parts else texts


def _gains(parts: list[str], texts: list[str], before: list[str]) -> bool:
    """Whether the texts now agree to their end, or on a whole line after one more moved part."""
    after = _without(parts, texts)
    moved_before = _common_start(before).count(_MOVED)
    pieces = _common_start(after).split(_MOVED)
    if len(pieces) <= moved_before + 1:
        return False
    return len(set(after)) == 1 or bool(re.search(r"\n\s*[^\n]+[:\n]", pieces[-1]))


def _candidates(texts: list[str]) -> Iterator[str]:
    """Yield patterns for the first difference, the narrowest first."""
    start = _common_start(texts)
    for tag in reversed(list(_OPENING_TAG.finditer(start))):
        if f"</{tag[1]}>" not in start[tag.end() :]:
            yield f"{_literal(tag[0])}.*?</{tag[1]}>"
    if label := _LABEL.search(start):
        yield _literal(label[0]) + r"[^\n]*"
    anchor = _anchor(start)
    end = _common_start([text[::-1] for text in texts])[::-1]
    tail = end[end.find("\n") :].lstrip() if "\n" in end else ""
    if len(tail) > max(map(len, texts)) - len(anchor) - len(tail):  # more than what changes
        yield f"{_after(anchor)}.*?(?={_literal(tail[:_ANCHOR_CHARS])})"
    yield f"{_after(anchor)}.+"


def _anchor(start: str) -> str:
    """Cut the common start back to its last heading, or else to its last whole sentence."""
    ends = list(_HEADING.finditer(start)) or list(_SENTENCE_END.finditer(start))
    return start[: ends[-1].end()] if ends else ""


def _after(anchor: str) -> str:
    text = anchor.rpartition(_MOVED)[2]
    if len(text) > _ANCHOR_CHARS:
        end = text[-_ANCHOR_CHARS:]
        text = end.partition(" ")[2] or end  # it reads better from the start of a word
    return f"(?<={_literal(text)})" if text else "^"


def _common_start(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071  by characters, on purpose


def _literal(text: str) -> str:
    """Spell a text so that it can be pasted between any quotes, and printed on a terminal."""

    def spelt(character: str) -> str:
        if character == "\n":
            return r"\n"
        if character in "\"'\\" or not character.isprintable():
            return "."
        return "\\" + character if character in ".^$*+?{}[]|()" else character

    return "".join(map(spelt, text))
