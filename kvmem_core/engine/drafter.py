"""Guessing a reply's next tokens from what its agent has read and said. It sees token ids alone."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvmem_core.cache.keys import Tokens, common_length

MAX_DRAFT = 15
_LONGEST_MATCH = 32
_MAX_HISTORY = 1 << 15  # tokens, of the agent's other conversations
_MAX_CONTEXT = 1 << 16  # of its own
_CANDIDATES, _VOTERS = 48, 12
_HOPELESS = 0.05  # no device checks a token this cheaply
_PRIOR_WEIGHT = 4
_GAP = -1  # between two texts, so that no match spans them

# How a guess came about, in coarse steps: the match's length, its voters, and their share.
Evidence = tuple[int, int, int]
_FORCED: Evidence = (-1, 0, 0)  # as good as the longest match
_FIRST_CHANCES = [2**order / (2**order + 4) for order in range(_LONGEST_MATCH.bit_length())]
_NEARNESS = 0.9 ** np.arange(_LONGEST_MATCH)
# An earlier place that ends as the text does: its weight, its match's length, and what followed.
Voter = tuple[float, int, list[int]]


class Record:
    """How often guesses with some evidence were right. It starts from its `prior`'s rates."""

    def __init__(self, prior: "Record | None" = None) -> None:
        self._prior = prior
        self._counts: dict[Evidence, tuple[float, float]] = {}

    def chance(self, evidence: Evidence) -> float:
        prior = self._prior.chance(evidence) if self._prior else _FIRST_CHANCES[evidence[0]]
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
        start = np.full(_LONGEST_MATCH, _GAP, np.int32)
        self._text = np.concatenate([start, *texts[::-1], context[-_MAX_CONTEXT:]])
        self._end = len(self._text)
        self._grow(self._end)
        self._seen = len(context)  # of the sequence's tokens
        self._record = Record(record)
        self._guesses: list[tuple[int, Evidence]] = []

    def propose(self, tokens: Tokens, forced: Sequence[int] = ()) -> tuple[list[int], list[float]]:
        """Return a draft to follow `tokens`, and the chance that each prefix of it is right."""
        new = tokens[self._seen :].tolist()
        for (guess, evidence), token in zip(self._guesses, new, strict=False):
            self._record.note(evidence, guess == token)
            if guess != token:
                break
        self._seen, forced = len(tokens), forced[:MAX_DRAFT]
        self._write([*new, *forced])
        self._end += len(new)
        self._guesses = [(token, _FORCED) for token in forced]
        chances = [self._record.chance(_FORCED) ** (1 + n) for n in range(len(forced))]
        voters = self._match(self._end + len(forced))
        for place in range(MAX_DRAFT - len(forced)):
            votes: dict[int, float] = {}
            for weight, _, followers in voters:
                votes[followers[place]] = votes.get(followers[place], 0) + weight
            votes.pop(_GAP, None)
            if not votes:
                break
            token = max(votes, key=votes.__getitem__)
            voters = [voter for voter in voters if voter[2][place] == token]
            order = min(voters[0][1] + place, _LONGEST_MATCH).bit_length() - 1
            share = int(4 * votes[token] / sum(votes.values()))
            evidence = order, min(len(voters).bit_length(), 3), share
            self._guesses.append((token, evidence))  # even a hopeless one, to learn from
            chance = (chances[-1] if chances else 1) * self._record.chance(evidence)
            if chance < _HOPELESS:
                break
            chances.append(chance)
        return [token for token, _ in self._guesses[: len(chances)]], chances

    def _write(self, tokens: list[int]) -> None:
        """Put tokens at the end of the text, and after them a gap as long as any draft."""
        end = self._end + len(tokens) + MAX_DRAFT
        if end > len(self._text):
            self._grow(end)
        self._text[self._end : end] = tokens + [_GAP] * MAX_DRAFT

    def _grow(self, size: int) -> None:
        self._text = np.resize(self._text, size + 1024)
        # Row `n` is the text that leads to its place `n + _LONGEST_MATCH - 1`, and what follows.
        self._around = sliding_window_view(self._text, _LONGEST_MATCH + MAX_DRAFT)

    def _match(self, end: int) -> list[Voter]:
        """Return the earlier places that are most like the end of the text, weightiest first."""
        text, last, length = self._text, end - 1, 1
        (ends,) = (text[:last] == text[last]).nonzero()
        while len(ends) > _CANDIDATES and length < _LONGEST_MATCH:
            if not len(longer := ends[text[ends - length] == text[last - length]]):
                break
            ends, length = longer, length + 1
        if not len(ends := ends[-_CANDIDATES:]):
            return []
        around = self._around[ends - (_LONGEST_MATCH - 1)]
        same = around[:, _LONGEST_MATCH - 1 :: -1] == text[last : last - _LONGEST_MATCH : -1]
        lengths = (same.argmin(axis=1) - 1) % _LONGEST_MATCH + 1  # 0 stands for no difference
        # What agrees beyond a changed name or number counts too, and so does being recent.
        weights = (lengths + same.dot(_NEARNESS)) ** 3 / np.sqrt(end + 16 - ends)
        best = weights.argsort()[: -_VOTERS - 1 : -1]
        columns = weights[best], lengths[best], around[best, _LONGEST_MATCH:]
        return list(zip(*[column.tolist() for column in columns], strict=True))
