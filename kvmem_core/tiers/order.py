"""Learning the order in which agents speak, to load the next one early."""

import collections

from kvmem_core.cache.branch import Name
from kvmem_core.tiers.turn import Turn

_REMEMBERED = 4096


class TurnOrder:
    """Predicts from the last two speakers, so that a moderator between all turns hides nothing."""

    def __init__(self) -> None:
        self._recent: tuple[Name, ...] = ()
        self._next: collections.OrderedDict[tuple[Name, ...], Name] = collections.OrderedDict()
        self.speaking: Turn | None = None  # set to None once its successor has been loaded

    def note(self, turn: Turn) -> None:
        self.speaking, name = turn, turn.prompt.name
        if self._recent[-1:] == (name,):
            return
        for context in (self._recent, self._recent[-1:]):
            self._next[context] = name
            self._next.move_to_end(context)
        while len(self._next) > _REMEMBERED:
            self._next.popitem(last=False)
        self._recent = (*self._recent[-1:], name)

    def predict(self) -> Name | None:
        """Return the likely next speaker, once the present one has its first token."""
        if not self.speaking or len(self.speaking.chain) == len(self.speaking.prompt.tokens):
            return None
        return self._next.get(self._recent) or self._next.get(self._recent[-1:])
