"""Learning the order in which agents speak, to load the next one early."""

import collections

from kvmem_core.cache.branch import Name

_REMEMBERED = 4096


class TurnOrder:
    """Predicts from the last two speakers, so that a moderator between all turns hides nothing."""

    def __init__(self) -> None:
        self._recent: tuple[Name, ...] = ()
        self._next: collections.OrderedDict[tuple[Name, ...], Name] = collections.OrderedDict()

    def note(self, name: Name) -> None:
        if self._recent[-1:] == (name,):
            return
        for context in (self._recent, self._recent[-1:]):
            self._next[context] = name
            self._next.move_to_end(context)
        while len(self._next) > _REMEMBERED:
            self._next.popitem(last=False)
        self._recent = (*self._recent[-1:], name)

    def predict(self) -> Name | None:
        return self._next.get(self._recent) or self._next.get(self._recent[-1:])
