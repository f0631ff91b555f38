"""Guessing a reply's next tokens from what its agent has read and said. It sees token ids alone."""

import collections
from collections.abc import Iterable, Sequence

import numpy as np

from kvmem_core.cache.keys import Tokens, common_length

MAX_DRAFT = 15
_LONGEST_MATCH = 32
_MAX_HISTORY = 1 << 15  # tokens, of the agent's other conversations
_MAX_CONTEXT = 1 << 16  # of its own
_CANDIDATES = 48
_HOPELESS = 0.05  # no device checks a token this cheaply
_PRIOR_WEIGHT = 4
_GAP = -1  # between two texts, so that no match spans them

# How a guess came about: the match's length and its support, in steps, and whether all agree.
Evidence = tuple[int, int, bool]
_FORCED: Evidence = (-1, 0, True)
_BACK, _AHEAD = np.arange(_LONGEST_MATCH), np.arange(1, MAX_DRAFT + 1)


class Record:
    """How often guesses with some evidence were right. It starts from its `prior`'s rates."""

    def __init__(self, prior: "Record | None" = None) -> None:
        self._prior = prior
        self._counts: dict[Evidence, tuple[float, float]] = {}

    def chance(self, evidence: Evidence) -> float:
        length = 1 << evidence[0] if evidence != _FORCED else _LONGEST_MATCH
        prior = self._prior.chance(evidence) if self._prior else length / (length + 4)
        right, total = self._counts.get(evidence, (0, 0))
        return (right + _PRIOR_WEIGHT * prior) / (total + _PRIOR_WEIGHT)

    def note(self, evidence: Evidence, right: bool) -> None:
        hits, total = self._counts.get(evidence, (0, 0))
        fade = 0.98 if self._prior else 0.998  # a reply changes its manner faster than a job does
        self._counts[evidence] = fade * hits + right, fade * total + 1
        if self._prior:
            self._prior.note(evidence, right)


class Drafter:
    """Finds where a sequence's last tokens occurred before, and proposes what followed there.

    `history` is the agent's other conversations, latest first. Only `record` outlives the request.
    """

    def __init__(self, context: Tokens, history: Iterable[Tokens], record: Record) -> None:
        texts, room = [], _MAX_HISTORY
        for tokens in history:
            text = tokens[max(0, common_length(tokens, context) - _LONGEST_MATCH) :][-room:]
            texts += [np.full(1, _GAP, np.int32), text]
            if (room := room - len(text)) <= 0:
                break
        self._text = np.concatenate([np.full(_LONGEST_MATCH, _GAP, np.int32), *texts[::-1]])
        self._end = len(self._text)
        self._seen = max(0, len(context) - _MAX_CONTEXT)  # of the sequence's tokens
        self._record = Record(record)
        self._guesses: list[tuple[int, Evidence]] = []

    def propose(self, tokens: Tokens, forced: Sequence[int] = ()) -> tuple[list[int], list[float]]:
        """Return a draft to follow `tokens`, and the chance that each prefix of it is right."""
        new = tokens[self._seen :]
        for (guess, evidence), token in zip(self._guesses, new.tolist(), strict=False):
            self._record.note(evidence, guess == token)
            if guess != token:
                break
        self._seen, forced = len(tokens), forced[:MAX_DRAFT]
        self._write(new)
        self._end += len(new)
        self._write(forced)
        self._guesses = [(token, _FORCED) for token in forced]
        chances = np.cumprod([self._record.chance(_FORCED)] * len(forced)).tolist()
        length, followers = self._match(self._end + len(forced))
        for place in range(MAX_DRAFT - len(forced)):
            if not (followers := [row for row in followers if row[place] != _GAP]):
                break
            token, votes = followers[-1][place], 1
            if len(followers) > 1:  # a tie goes to the latest
                counts = collections.Counter(row[place] for row in reversed(followers))
                ((token, votes),) = counts.most_common(1)
            order = min(length + place, _LONGEST_MATCH).bit_length() - 1
            evidence = order, min(votes.bit_length(), 3), votes == len(followers)
            self._guesses.append((token, evidence))  # even a hopeless one, to learn from
            chance = (chances[-1] if chances else 1) * self._record.chance(evidence)
            if chance < _HOPELESS:
                break
            chances.append(chance)
            followers = [row for row in followers if row[place] == token]
        return [token for token, _ in self._guesses[: len(chances)]], chances

    def _write(self, tokens: Tokens | Sequence[int]) -> None:
        """Put tokens at the end of the text, and after them a gap as long as any draft."""
        end = self._end + len(tokens)
        if end + MAX_DRAFT > len(self._text):
            self._text = np.resize(self._text, end + 1024)
        self._text[self._end : end] = tokens
        self._text[end : end + MAX_DRAFT] = _GAP

    def _match(self, end: int) -> tuple[int, list[list[int]]]:
        """Return the length of the longest earlier match, and what followed at each such place."""
        text, last, length = self._text, end - 1, 1
        ends = np.flatnonzero(text[:last] == text[last])
        while len(ends) > _CANDIDATES and length < _LONGEST_MATCH:
            if not len(longer := ends[text[ends - length] == text[last - length]]):
                break
            ends, length = longer, length + 1
        if not len(ends := ends[-_CANDIDATES:]):
            return 0, []
        same = text[ends[:, None] - _BACK] == text[last - _BACK]
        lengths = np.logical_and.accumulate(same, axis=1).sum(axis=1)
        length = int(lengths.max())
        ends = ends[lengths >= 1 << length.bit_length() - 1]  # those of about that length vote
        return length, text[ends[:, None] + _AHEAD].tolist()
