"""What a grammar cannot say: JSON must come to an end."""

import re

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]

# JSON puts no bound on digits. These are the most that a 64-bit integer or a double can use.
_NUMBER_PARTS = (
    (re.compile(rb"\d[eE][+-]?(\d*)\Z"), 2),
    (re.compile(rb"\d\.(\d*)\Z"), 15),
    (re.compile(rb"(\d+)\Z"), 20),
)
_PATIENCE = 0.75  # of the token limit
_USUAL_LIMIT = 2048
_WINDOW = 48
_REPEATED = 0.9
_LONG_STRING = 32


class TokenKinds:
    """The tokens of one vocabulary, by what they do to JSON."""

    def __init__(self, pieces: list[bytes], ends: list[int]) -> None:
        def matching(pattern: bytes) -> Mask:
            search = re.compile(pattern).search
            return np.array([search(piece) is not None for piece in pieces])

        self.ends = np.isin(np.arange(len(pieces)), ends)
        self.unfinished = np.array([bool(piece) for piece in pieces]) & ~self.ends
        self.leading_digits = np.array([len(p) - len(p.lstrip(b"0123456789")) for p in pieces])
        self.letters = matching(rb"\A[aA]\Z")
        self.quote = matching(rb'\A"\Z')
        self.closers = matching(rb"\A[]}]\Z")
        self.null = matching(rb"\A ?n(u|ul|ull)?\Z")
        self.commas = matching(rb",")
        self.quote_then_comma = matching(rb'".*,')


class Brake:
    """Bounds numbers, and winds up a reply that repeats itself as it nears its token limit.

    Both conditions must hold. A list that is merely too long has to end as `length`: closed early,
    it would pass for complete.
    """

    def __init__(self, kinds: TokenKinds, max_tokens: int | None) -> None:
        self._kinds = kinds
        self._patience = _PATIENCE * (max_tokens or _USUAL_LIMIT)
        self._tokens = ""  # a character a token, for substring search
        self._tail = b""
        self._since_quote = 0
        self._winding_up = False

    def accept(self, token: int, piece: bytes) -> None:
        self._tokens += chr(token)
        self._tail = (self._tail + piece)[-32:]
        self._since_quote = 0 if b'"' in piece else self._since_quote + 1
        if not self._winding_up and len(self._tokens) >= self._patience:
            self._winding_up = self._repeats()

    def narrow(self, mask: Mask, *, json: bool) -> Mask:
        """Never to nothing. Without `json`, quotes and brackets may be ordinary text."""
        kinds = self._kinds
        in_string = bool((mask & kinds.letters).any())
        if not in_string:
            for pattern, most in _NUMBER_PARTS:
                if found := pattern.search(self._tail):
                    mask = _prefer(mask, kinds.leading_digits <= max(most - len(found[1]), 0))
                    break
        if not self._winding_up:
            return mask
        mask = _prefer(mask, kinds.ends)
        if not json:
            return mask
        if in_string and self._since_quote >= _LONG_STRING:
            return _prefer(mask, kinds.quote)
        if in_string:
            return _prefer(mask, ~kinds.quote_then_comma)
        if (mask & kinds.closers).any():
            return _prefer(mask, ~kinds.commas)
        return _prefer(mask, kinds.null)

    def _repeats(self) -> bool:
        tokens = self._tokens
        # In a long reply, short runs recur by chance.
        size = max(4, len(tokens) // 64)
        if len(tokens) < _WINDOW + size:
            return False
        ends = range(len(tokens) - _WINDOW + 1, len(tokens) + 1)
        seen = sum(tokens.rfind(tokens[end - size : end], 0, end - 1) >= 0 for end in ends)
        return seen >= _REPEATED * _WINDOW


def _prefer(mask: Mask, wanted: Mask) -> Mask:
    both = mask & wanted
    return both if both.any() else mask
