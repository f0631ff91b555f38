"""Learning the order in which agents speak, to load the next one early."""

import collections

from kvmem_core.cache.naming import Name
from kvmem_core.tiers.turn import Turn

_REMEMBERED = 4096


class TurnOrder:
    """Predicts from the last two speakers, so that a moderator between all turns hides nothing."""

    def __init__(self) -> None:
        self._recent: tuple[Name, ...] = ()
        self._next: collections.OrderedDict[tuple[Name, ...], Name] = collections.OrderedDict()
        self._speaking: Turn | None = None

    def note(self, turn: Turn) -> None:
        self._speaking = turn
        name = turn.name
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
        turn = self._speaking
        if not turn or (turn.found and len(turn.chain) == len(turn.prompt.tokens)):
            return None
        return self._next.get(self._recent) or self._next.get(self._recent[-1:])

    def loaded(self) -> None:
        """Predict nothing more until the next turn."""
        self._speaking = None

    def forget(self, name: Name) -> None:
        """Keep nothing of an agent that is erased."""
        self.loaded()
        self._recent = ()
        for context, following in list(self._next.items()):
            if name == following or name in context:
                del self._next[context]
