"""Rendered prompts to token ids: always those of a fresh encoding, mostly without making one."""

import collections
import itertools
import math
import re
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvmem_core.chat.lazy import lazy
from kvmem_core.chat.template.vocabulary import Vocabulary, alternation
from kvmem_core.chat.values import SURROGATE

Tokens = NDArray[np.int32]

# Letters and digits survive whatever a template does to a string: trim, tojson, repr.
_BREAK = "kvmem" + secrets.token_hex(12)
_ANCHOR = _BREAK + "0"  # keeps SentencePiece from adding the space that starts a text
_CACHED_CHARS = 8_000_000
_ENTRY_CHARS = 150  # what an entry costs beside its text
# A tokenizer needs up to 350 bytes for each byte of text, so long texts are counted in pieces.
_PIECE_CHARS = 16_384
_BATCH_CHARS = 4 * _PIECE_CHARS
_SEAM_CHARS = 256  # on each side of a cut: those whose tokens the cut may change
_SLACK = 4  # tokens by which a count in pieces is allowed to be off, for each cut
_NORMALIZER_PROBE = " Ae\u0301\u2460\n"


class TooManyTokensError(Exception):
    """A text is longer than its limit. It was not encoded to its end."""


class _StretchCache:
    """The tokens of recent stretches. It has two generations, since an LRU would need a lock."""

    def __init__(self) -> None:
        self._young: dict[str, Tokens] = {}
        self._old: dict[str, Tokens] = {}
        self._young_chars = 0

    def get(self, stretch: str) -> Tokens | None:
        tokens = self._young.get(stretch)
        if tokens is None:
            tokens = self._old.get(stretch)
            if tokens is not None:
                self.put(stretch, tokens)
        return tokens

    def put(self, stretch: str, tokens: Tokens) -> None:
        size = len(stretch) + _ENTRY_CHARS
        if size > _CACHED_CHARS // 2:
            return
        if self._young_chars + size > _CACHED_CHARS // 2:
            self._old = self._young
            self._young = {}
            self._young_chars = 0
        self._young[stretch] = tokens
        self._young_chars += size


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
        self._cache = _StretchCache()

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

    def encode(self, text: str, limit: float = math.inf) -> Tokens:
        """Return a text's tokens. Raises TooManyTokensError as soon as they pass the limit."""
        cache = self._cache  # if `forget` runs meanwhile, the new cache gets none of this text
        stretches = self._stretches(text)
        repeats = collections.Counter(stretches)
        known = {s: tokens for s in repeats if (tokens := cache.get(s)) is not None}
        room = limit - sum(len(tokens) * repeats[s] for s, tokens in known.items())
        for batch in _batches(stretch for stretch in repeats if stretch not in known):
            # Counting first doubles the work. A byte is at most one token, so most texts skip it.
            doubtful = [s for s in batch if _has_more_bytes(s, max(4 * _BATCH_CHARS, room))]
            if room < 0 or self.surely_exceeds(doubtful, room):
                raise TooManyTokensError
            for stretch, tokens in self._encode_afresh(batch).items():
                known[stretch] = tokens
                cache.put(stretch, tokens)
                room -= len(tokens) * repeats[stretch]
        return np.concatenate([known[stretch] for stretch in stretches])

    def count(self, text: str) -> int:
        """Count a text's tokens in little memory, however long it is."""
        stretches = self._stretches(text)
        short = "".join(stretch for stretch in stretches if len(stretch) <= _BATCH_CHARS)
        long = [stretch for stretch in stretches if len(stretch) > _BATCH_CHARS]
        return len(self.encode(short)) + sum(sum(self._piece_counts(s)) for s in long)

    def surely_exceeds(self, texts: Iterable[str], limit: float) -> bool:
        """Whether texts have more tokens than a limit. It reads no further than it must."""
        counts = (count - _SLACK for text in texts for count in self._piece_counts(text))
        return any(total > limit for total in itertools.accumulate(counts))

    def forget(self) -> None:
        """Drop all the text that is cached here and in the tokenizer."""
        self._cache = _StretchCache()
        if self._backend is not None and hasattr(self._backend.model, "_clear_cache"):
            self._backend.model._clear_cache()  # of words; the twin shares this model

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

    def _stretches(self, text: str) -> list[str]:
        starts = [found.start() for found in self._added.finditer(text) if found[0] in self._cuts]
        return [text[start:end] for start, end in itertools.pairwise([0, *starts, len(text)])]

    def _piece_counts(self, text: str) -> Iterator[int]:
        """Yield how many tokens each piece of a text adds to the text before it."""
        counts: dict[str, int] = {}  # a huge text often repeats itself
        for start, end in itertools.pairwise(_piece_edges(text)):
            seam = text[_outside_breaks(text, max(start - _SEAM_CHARS, 0)) : start]
            joined = seam + text[start:end]
            if joined not in counts:
                tokens = self._encode_afresh([seam, joined])
                counts[joined] = len(tokens[joined]) - len(tokens[seam])
            yield counts[joined]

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

    @lazy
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
                _BREAK + added.content if token in self._vocabulary.symbols else added.content,
                single_word=added.single_word,
                lstrip=added.lstrip,
                rstrip=added.rstrip,
                normalized=added.normalized,
            )
        twin.add_tokens(list(renamed.values()))
        ids = ((twin.token_to_id(added.content), token) for token, added in renamed.items())
        return twin, {new: token for new, token in ids if new is not None}


def _has_more_bytes(text: str, limit: float) -> bool:
    return len(text) > limit or len(text.encode(errors="surrogatepass")) > limit


def _piece_edges(text: str) -> list[int]:
    return [*(_outside_breaks(text, at) for at in range(0, len(text), _PIECE_CHARS)), len(text)]


def _outside_breaks(text: str, position: int) -> int:
    """Move a position that is inside one of `escape`'s marks to the mark's start."""
    found = text.find(_BREAK, max(position - len(_BREAK) + 1, 0), position + len(_BREAK) - 1)
    return position if found < 0 else found


def _batches(stretches: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for stretch in stretches:
        batch.append(stretch)
        size += len(stretch)
        if size >= _BATCH_CHARS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
