"""Rendered prompts to token ids: always those of a fresh encoding, mostly without making one."""

import re
import secrets
import threading
from collections import OrderedDict
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvmem_core.chat.template.vocabulary import Vocabulary, alternation
from kvmem_core.chat.values import SURROGATE

Tokens = NDArray[np.int32]

# Letters and digits survive whatever a template does to a string: trim, tojson, repr.
_BREAK = "kvmem" + secrets.token_hex(12)
_ANCHOR = _BREAK + "0"  # keeps SentencePiece from adding the space that starts a text
_CACHED_CHARS = 8_000_000
_ENTRY_CHARS = 150  # what an entry costs beside its text
_NORMALIZER_PROBE = " Ae\u0301\u2460\n"


class Encoder:
    """A tokenizer never merges across a control token, so the stretches between them are cached."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        # This call also turns off any padding and truncation that were saved with the tokenizer.
        tokenizer.encode("a", add_special_tokens=False)
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._cuts = self._safe_cuts()
        self._added = re.compile(alternation(a.content for a in vocabulary.added.values()))
        # Without the last character: a template may supply it, as in `<parameter=KEY>`.
        self._typed = re.compile(alternation({text[:-1] or text for text in vocabulary.controls}))
        self._cache: OrderedDict[str, Tokens] = OrderedDict()
        self._cached_chars = 0
        self._lock = threading.Lock()

    def escape(self, value: Any) -> Any:
        """Break up the control tokens in every string, so that `encode` reads them as text."""
        if isinstance(value, str):
            parts, done = [], 0
            while found := self._typed.search(value, done):
                parts.append(value[done : found.start() + 1])
                done = found.start() + 1
            return _BREAK.join([*parts, value[done:]]) if parts else value
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self._escape_key(key): self.escape(item) for key, item in value.items()}
        return value

    @staticmethod
    def unescape(text: str) -> str:
        return text.replace(_BREAK, "")

    def _escape_key(self, key: str) -> str:
        """Some templates write a schema's keys as tags."""
        controls = self._vocabulary.controls
        if f"<{key}>" in controls or f"</{key}>" in controls:
            return _BREAK + key
        return self.escape(key)

    def encode(self, text: str) -> Tokens:
        starts = [found.start() for found in self._added.finditer(text) if found[0] in self._cuts]
        stretches = [text[start:end] for start, end in pairwise([0, *starts, len(text)])]
        with self._lock:
            known = {s: self._cache[s] for s in stretches if s in self._cache}
            for stretch in known:
                self._cache.move_to_end(stretch)
        missing = [stretch for stretch in dict.fromkeys(stretches) if stretch not in known]
        if missing:
            fresh = self._encode_afresh(missing)
            self._remember(fresh)
            known |= fresh
        return np.concatenate([known[stretch] for stretch in stretches])

    def encode_text(self, text: str) -> list[int]:
        """Text from the middle of a reply, in which nothing is a control token."""
        if self._backend is None:
            return self._encode_escaped(self.escape(text))
        return self._encode_renamed(_ANCHOR + text)[1:]

    def encode_marked(self, marked: str) -> list[int]:
        """Encode marked text from the middle of a reply."""
        by_symbol, tokens = self._vocabulary.tokens_by_symbol, []
        for part in filter(None, re.split(f"({SURROGATE.pattern})", marked)):
            tokens += [by_symbol[part]] if part in by_symbol else self.encode_text(part)
        return tokens

    def _safe_cuts(self) -> set[str]:
        """The control tokens that are found the same way whatever stands before them."""
        if self._backend is None:
            return set()
        normalizer = self._backend.normalizer
        inert = not normalizer or normalizer.normalize_str(_NORMALIZER_PROBE) == _NORMALIZER_PROBE
        return {
            added.content
            for added in map(self._vocabulary.added.__getitem__, self._vocabulary.symbols)
            if not (added.lstrip or added.single_word) and (inert or not added.normalized)
        }

    def _encode_afresh(self, stretches: list[str]) -> dict[str, Tokens]:
        ids = {}
        if self._backend is not None:
            ordinary = [stretch for stretch in stretches if _BREAK not in stretch]
            # The batch call releases the GIL, so a long document does not stall the engine.
            encodings = self._backend.encode_batch_fast(ordinary, add_special_tokens=False)
            ids = {s: encoding.ids for s, encoding in zip(ordinary, encodings, strict=True)}
        return {
            s: np.array(ids[s] if s in ids else self._encode_escaped(s), np.int32)
            for s in stretches
        }

    def _encode_escaped(self, text: str) -> list[int]:
        parts = text.split(_BREAK)
        if self._backend is None:
            encode = self._tokenizer.encode
            return [token for part in parts for token in encode(part, add_special_tokens=False)]
        rename = self._vocabulary.control_pattern.sub
        return self._encode_renamed("".join(rename(_BREAK + r"\g<0>", part) for part in parts))

    def _encode_renamed(self, text: str) -> list[int]:
        twin, originals = self._twin
        tokens = []
        for token in twin.encode_batch_fast([text], add_special_tokens=False)[0].ids:
            if token in originals:
                tokens.append(originals[token])
            elif token in self._vocabulary.symbols and token != self._tokenizer.unk_token_id:
                # Some vocabularies also reach a control token by ordinary merges.
                spelling = self._vocabulary.added[token].content
                tokens += [part.id for letter in spelling for part in twin.model.tokenize(letter)]
            else:
                tokens.append(token)
        return tokens

    @cached_property
    def _twin(self) -> tuple[Any, dict[int, int]]:
        """The same tokenizer with its control tokens renamed, and a map back to the real ids."""
        from tokenizers import AddedToken, Tokenizer

        assert self._backend is not None
        twin = Tokenizer(self._backend.model)
        twin.normalizer = self._backend.normalizer
        twin.pre_tokenizer = self._backend.pre_tokenizer
        renamed = {-1: AddedToken(_ANCHOR, normalized=False)}
        for token, added in self._vocabulary.added.items():
            renamed[token] = AddedToken(
                _BREAK * (token in self._vocabulary.symbols) + added.content,
                single_word=added.single_word,
                lstrip=added.lstrip,
                rstrip=added.rstrip,
                normalized=added.normalized,
            )
        twin.add_tokens(list(renamed.values()))
        ids = ((twin.token_to_id(added.content), token) for token, added in renamed.items())
        return twin, {new: token for new, token in ids if new is not None}

    def _remember(self, fresh: dict[str, Tokens]) -> None:
        with self._lock:
            for stretch, tokens in fresh.items():
                if stretch not in self._cache and len(stretch) <= _CACHED_CHARS // 2:
                    self._cache[stretch] = tokens
                    self._cached_chars += len(stretch) + _ENTRY_CHARS
            while self._cached_chars > _CACHED_CHARS:
                oldest, _ = self._cache.popitem(last=False)
                self._cached_chars -= len(oldest) + _ENTRY_CHARS


def shared_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    differs = np.flatnonzero(a[:length] != b[:length])
    return int(differs[0]) if len(differs) else length
