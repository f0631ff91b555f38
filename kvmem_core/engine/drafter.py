"""Guessing a reply's next tokens from what its agent has read and said. It sees token ids alone."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvmem_core.cache.keys import Tokens, common_length

MAX_DRAFT = 15
_LONGEST_MATCH = 32
_MAX_HISTORY = 1 << 15  # tokens of the agent's other conversations
_MAX_CONTEXT = 1 << 16  # tokens of this one
_CANDIDATES = 48  # earlier places that are weighed
_VOTERS = 12  # the best of them, which vote on the draft
_HOPELESS = 0.05  # on no device is a token with a lower chance worth checking
_PRIOR_WEIGHT = 4
_GAP = -1  # stands between two texts, so that no match spans them
_NEARNESS = 0.9 ** np.arange(_LONGEST_MATCH)

# What supports a drafted token, in coarse steps: the log of the match's length, the log of its
# voters' number, and their share of the vote in quarters.
Evidence = tuple[int, int, int]
_FORCED: Evidence = (-1, 0, 0)  # by a grammar. It starts with the chance of the longest match.
_FIRST_CHANCES = [2**order / (2**order + 4) for order in range(_LONGEST_MATCH.bit_length())]
# An earlier place that ends as the text does: its weight, its match's length, and what followed.
Voter = tuple[float, int, list[int]]


class AcceptanceRates:
    """How often drafted tokens were accepted, by their evidence.

    A request's rates start from the engine's, its `prior`, and also update those.
    """

    def __init__(self, prior: "AcceptanceRates | None" = None) -> None:
        self._prior = prior
        # One reply changes its manner faster than the engine's whole load does.
        self._decay = 0.98 if prior else 0.998
        self._counts: dict[Evidence, tuple[float, float]] = {}

    def chance(self, evidence: Evidence) -> float:
        prior = self._prior.chance(evidence) if self._prior else _FIRST_CHANCES[evidence[0]]
        hits, total = self._counts.get(evidence, (0, 0))
        return (hits + _PRIOR_WEIGHT * prior) / (total + _PRIOR_WEIGHT)

    def note(self, evidence: Evidence, accepted: bool) -> None:
        hits, total = self._counts.get(evidence, (0, 0))
        self._counts[evidence] = self._decay * hits + accepted, self._decay * total + 1
        if self._prior:
            self._prior.note(evidence, accepted)


class Drafter:
    """Finds where a sequence's last tokens occurred before, and proposes what followed there.

    `history` is the agent's other conversations, latest first. Only `rates` outlives the request.
    """

    def __init__(self, context: Tokens, history: Iterable[Tokens], rates: AcceptanceRates) -> None:
        texts = []
        room = _MAX_HISTORY
        for tokens in history:
            own_start = max(0, common_length(tokens, context) - _LONGEST_MATCH)
            text = tokens[own_start:][-room:]
            texts += [np.full(1, _GAP, np.int32), text]
            room -= len(text)
            if room <= 0:
                break
        start = np.full(_LONGEST_MATCH, _GAP, np.int32)
        joined = np.concatenate([start, *texts[::-1], context[-_MAX_CONTEXT:]])
        self._text = np.maximum(joined, _GAP)  # a placeholder's negative ids are no text
        self._end = len(self._text)
        self._grow(self._end)
        self._seen = len(context)  # how many of the sequence's tokens are in the text
        self._rates = AcceptanceRates(rates)
        self._guesses: list[tuple[int, Evidence]] = []  # of the last proposal

    def propose(self, tokens: Tokens, forced: Sequence[int] = ()) -> tuple[list[int], list[float]]:
        """Return a draft to follow `tokens`, and the chance that each prefix of it is right."""
        new = tokens[self._seen :].tolist()
        self._seen = len(tokens)
        self._learn(new)
        forced = forced[:MAX_DRAFT]
        self._write([*new, *forced])
        self._end += len(new)
        self._guesses = [(token, _FORCED) for token in forced]
        chances = [self._rates.chance(_FORCED) ** (1 + n) for n in range(len(forced))]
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
            chance = (chances[-1] if chances else 1) * self._rates.chance(evidence)
            if chance < _HOPELESS:
                break
            chances.append(chance)
        return [token for token, _ in self._guesses[: len(chances)]], chances

    def _learn(self, sampled: list[int]) -> None:
        """Compare the last proposal with what was sampled, whether or not it was checked."""
        for (guess, evidence), token in zip(self._guesses, sampled, strict=False):
            self._rates.note(evidence, guess == token)
            if guess != token:
                break

    def _write(self, tokens: list[int]) -> None:
        """Put tokens at the end of the text, and after them a gap as long as any draft."""
        end = self._end + len(tokens) + MAX_DRAFT
        if end > len(self._text):
            self._grow(end)
        self._text[self._end : end] = tokens + [_GAP] * MAX_DRAFT

    def _grow(self, size: int) -> None:
        self._text = np.resize(self._text, size + 1024)
        # Row n has the tokens up to place n + _LONGEST_MATCH - 1, and then those that follow it.
        self._around = sliding_window_view(self._text, _LONGEST_MATCH + MAX_DRAFT)

    def _match(self, end: int) -> list[Voter]:
        """Return the earlier places that are most like the end of the text, weightiest first."""
        text = self._text
        last = end - 1
        (ends,) = (text[:last] == text[last]).nonzero()
        for length in range(1, _LONGEST_MATCH):
            if len(ends) <= _CANDIDATES:
                break
            longer = ends[text[ends - length] == text[last - length]]
            if not len(longer):
                break
            ends = longer
        ends = ends[-_CANDIDATES:]
        if not len(ends):
            return []
        around = self._around[ends - (_LONGEST_MATCH - 1)]
        same = around[:, _LONGEST_MATCH - 1 :: -1] == text[last : last - _LONGEST_MATCH : -1]
        # argmin gives the first difference, or 0 if there is none, which means a whole match.
        lengths = (same.argmin(axis=1) - 1) % _LONGEST_MATCH + 1
        # Tokens that agree beyond a changed name or number add weight, and so does being recent.
        weights = (lengths + same.dot(_NEARNESS)) ** 3 / np.sqrt(end + 16 - ends)
        best = weights.argsort()[: -_VOTERS - 1 : -1]
        columns = weights[best], lengths[best], around[best, _LONGEST_MATCH:]
        return list(zip(*[column.tolist() for column in columns], strict=True))
