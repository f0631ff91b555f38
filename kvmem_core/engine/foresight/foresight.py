"""Turning agents' habits into guesses, which the engine prefills while it is idle."""

import collections
import time
from dataclasses import dataclass, field

from kvmem_core.cache.messages import Messages, options_of, stable_messages
from kvmem_core.cache.naming import Name
from kvmem_core.engine.foresight.habits import Call, Habits, next_role
from kvmem_core.engine.idle import Guess
from kvmem_core.engine.prepare import Preparer
from kvmem_core.engine.request import Request

_AGENTS = 256
_UNLEARNT_CALLS = 4  # of an agent that has had no pause since


@dataclass
class _Record:
    habits: Habits = field(default_factory=Habits)
    unlearnt: collections.deque[tuple[Call | None, Call]] = field(
        default_factory=lambda: collections.deque(maxlen=_UNLEARNT_CALLS)
    )


class Foresight:
    """The worker only notes each call. Learning waits for a pause, on the rendering thread."""

    def __init__(self, preparer: Preparer) -> None:
        self._preparer = preparer
        self._records: collections.OrderedDict[Name, _Record] = collections.OrderedDict()

    def turn_finished(self, request: Request, messages: Messages) -> Guess:
        """Note a caller's turn. `messages` end with its reply."""
        turn = request.turn
        record = self._records.pop(turn.name, None) or _Record()
        self._records[turn.name] = record
        if len(self._records) > _AGENTS:
            self._records.popitem(last=False)
        origin = turn.lookup.origin
        earlier = Call(origin.stable_messages, options_of(origin.rendering)) if origin else None
        finished = Call(stable_messages(messages, turn.rendering), options_of(turn.rendering))
        record.unlearnt.append((earlier, Call(finished.messages[:-1], finished.options)))
        finished_at = time.monotonic()

        def render() -> Request | None:
            while record.unlearnt:
                record.habits.learn(*record.unlearnt.popleft())
            forecast = record.habits.forecast(finished)
            if not forecast or not record.habits.reliable:
                return None
            # The template needs the volatile text in its place, to put its pointer there.
            moved = turn.rendering.get("moved", [])
            system = 1 + max((index for index, _, _ in moved), default=-1)
            foreseen = messages[:system] + forecast.messages[system:]
            rendering = forecast.options | {"moved": moved}
            role = next_role(messages)
            return self._preparer.guess(turn.name, foreseen, rendering, role, finished_at)

        return Guess(turn.name, turn.prompt.tokens[:0], render, provisional=True)

    def forget(self, name: Name) -> None:
        self._records.pop(name, None)
