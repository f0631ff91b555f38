"""What each token stands for: bytes of text, or a control token.

In *marked* text each control token is one lone surrogate, its symbol. Decoded text and checked
input never hold one, so a marker that is merely spelt out cannot pass for the real token.
"""

import re
from collections.abc import Iterable
from typing import Any

from kvmem_core.chat.lazy import lazy
from kvmem_core.chat.values import SURROGATE

_FIRST_SYMBOL, _LAST_SYMBOL = 0xD800, 0xDFFF
_BRACKETED = re.compile(r"<.+>|\[.+\]|｜.+｜")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_COMMON_MARKERS = "<think></think><tool_call></tool_call><tool_response></tool_response>"


class Vocabulary:
    def __init__(self, tokenizer: Any, template_source: str) -> None:
        self._tokenizer = tokenizer
        self.added: dict[int, Any] = dict(tokenizer.added_tokens_decoder)
        known = (
            f"{template_source}{_COMMON_MARKERS}{tokenizer.think_start}{tokenizer.think_end}"
            f"{tokenizer.tool_call_start}{tokenizer.tool_call_end}"
        )
        self.controls: dict[str, int] = {
            added.content: token for token, added in self.added.items() if _controls(added, known)
        }
        self.control_pattern = re.compile(alternation(self.controls))
        # Reserved tokens can outnumber the symbols. Those left over share the last one.
        ranked = sorted(self.controls, key=lambda text: (text not in known, self.controls[text]))
        self.symbols: dict[int, str] = {
            self.controls[text]: chr(min(_FIRST_SYMBOL + at, _LAST_SYMBOL))
            for at, text in enumerate(ranked)
        }
        self.tokens_by_symbol = {symbol: token for token, symbol in self.symbols.items()}
        self._pieces: dict[int, bytes] = {}

    def mark(self, text: str) -> str:
        return self.control_pattern.sub(lambda found: self.symbols[self.controls[found[0]]], text)

    def spell(self, marked: str) -> str:
        return SURROGATE.sub(
            lambda found: self.added[self.tokens_by_symbol[found[0]]].content, marked
        )

    def piece(self, token: int) -> bytes:
        """Empty for the ids that only pad the logits."""
        if token not in self._pieces:
            known = 0 <= token < self.size
            name = self._tokenizer.convert_ids_to_tokens(token) if known else None
            self._pieces[token] = self._bytes(token, name)
        return self._pieces[token]

    def pieces(self) -> list[bytes]:
        names = self._tokenizer.convert_ids_to_tokens(list(range(self.size)))
        return [self._bytes(token, name) for token, name in enumerate(names)]

    @lazy
    def size(self) -> int:
        return max(len(self._tokenizer), max(self.added, default=0) + 1)

    @lazy
    def space(self) -> str:
        """How token names write a space, which tells byte-level BPE from SentencePiece."""
        tokens = self._tokenizer.encode("a b", add_special_tokens=False)
        names = "".join(map(str, self._tokenizer.convert_ids_to_tokens(tokens)))
        return next((space for space in "Ġ▁" if space in names), " ")

    def _bytes(self, token: int, name: str | None) -> bytes:
        if name is None:
            return b""
        if self.space == "▁" and token not in self.symbols:
            byte = _BYTE_TOKEN.fullmatch(name)
            return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()
        if token in self.added:
            return self.added[token].content.encode()
        if self.space == "Ġ":
            return name.translate(_BYTE_LEVEL).encode("latin-1", "replace")
        return self._tokenizer.decode([token]).encode()


def _controls(added: Any, known: str) -> bool:
    """Qwen and DeepSeek do not flag all their control tokens, and Gemma adds plain HTML tags."""
    text = added.content
    if len(text.strip()) < 2 or _BYTE_TOKEN.fullmatch(text):
        return False
    looks_like_one = _BRACKETED.fullmatch(text) and (text in known or "|" in text or "｜" in text)
    return bool(added.special or looks_like_one)


def alternation(texts: Iterable[str]) -> str:
    """A regex for the longest of the texts, shaped as a trie: there may be thousands."""
    tails: dict[str, list[str]] = {}
    for text in texts:
        tails.setdefault(text[:1], []).append(text[1:])
    if not tails:
        return "(?!)"
    branches = [
        re.escape(head) + (re.escape(rest[0]) if len(rest) == 1 else alternation(rest))
        for head, rest in tails.items()
        if head
    ]
    if "" in tails:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


# Byte-level BPE names each unprintable byte by the next code point from 256.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_LEVEL = [*range(256), *_UNPRINTABLE]  # with a gap, `translate` would raise at each letter
