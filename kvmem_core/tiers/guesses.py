"""Provisional branches: prompts that were only foreseen.

They live in memory only, apart from the agents' real branches, and are evicted before any of those.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import common_length
from kvmem_core.cache.naming import Name
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.pool import Page
from kvmem_core.tiers.turn import Turn

_PER_AGENT = 4  # an agent may hold several conversations at once
_MOST = 256


@dataclass(eq=False)
class _Guess:
    branch: Branch
    pages: list[Page]
    start: int  # it computed the tokens from here on


class Guesses:
    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._kept: dict[Turn, _Guess] = {}  # by the turn that computed it, oldest first
        self.guessed_tokens = 0
        self.used_tokens = 0

    def __bool__(self) -> bool:
        return bool(self._kept)

    def of(self, name: Name) -> list[Branch]:
        return [guess.branch for guess in self._kept.values() if guess.branch.name == name]

    def add(self, turn: Turn, branch: Branch) -> None:
        """Keep what a provisional turn has computed, in place of what it had before a pause."""
        assert turn.lease
        self.guessed_tokens += len(branch.tokens) - turn.lease.resumed_at
        index = self._pages.index
        pages = [self._pages.hold(index[key]) for key in branch.entries if key in index]
        self._drop([turn] if turn in self._kept else [])
        self._kept[turn] = _Guess(branch, pages, turn.cached_tokens)
        self._drop(self._turns_of(turn.name)[:-_PER_AGENT])
        self._drop(list(self._kept)[:-_MOST])

    def settle(self, turn: Turn) -> None:
        """Count what a real turn has used of its agent's guesses, and let go of those."""
        for other in self._turns_of(turn.name):
            guess = self._kept[other]
            shared = common_length(guess.branch.tokens, turn.prompt.tokens)
            used = min(shared, turn.cached_tokens) - guess.start
            # A wrong guess still shares the markup of its first message.
            if 2 * used > len(guess.branch.tokens) - guess.start:
                self.used_tokens += used
                self._drop([other])

    def evict_oldest(self) -> None:
        self._drop([next(iter(self._kept))])

    def forget(self, name: Name) -> None:
        self._drop(self._turns_of(name))

    def references(self) -> Iterator[Page]:
        return (page for guess in self._kept.values() for page in guess.pages)

    def _turns_of(self, name: Name) -> list[Turn]:
        return [turn for turn in self._kept if turn.name == name]

    def _drop(self, turns: list[Turn]) -> None:
        for turn in turns:
            self._pages.release(self._kept.pop(turn).pages)
