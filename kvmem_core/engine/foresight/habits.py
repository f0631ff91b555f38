"""What one agent does to its history between calls, and how well that has been foreseen."""

import collections
from typing import Any, NamedTuple

from kvmem_core.cache.messages import Messages, calls_of, common_messages, find_reply, same
from kvmem_core.engine.foresight.clearing import Clearing
from kvmem_core.engine.foresight.window import Window

# Guessing stops after this many misses in a row, or among the latest forecasts.
_MISSES_IN_A_ROW = 2
_MISSES_AMONG_LATEST = 3
_LATEST = 8


class Call(NamedTuple):
    """Messages without their volatile text, and the options that shape their prompt."""

    messages: Messages
    options: dict[str, Any]


class Habits:
    """Forecasts are scored whether or not they were prefilled, so guessing can start again."""

    def __init__(self) -> None:
        self._window = Window()
        self._clearing: Clearing | None = None
        self._last_options: dict[str, dict[str, Any]] = {}  # by the role of a call's last message
        self._usual_options: dict[str, dict[str, Any]] = {}  # those that came twice in a row
        self._converses = False  # its last call sent the whole turn before it back
        self._hits: collections.deque[bool] = collections.deque(maxlen=_LATEST)

    @property
    def reliable(self) -> bool:
        latest = list(self._hits)[-_MISSES_IN_A_ROW:]
        in_a_row = latest.count(False) == _MISSES_IN_A_ROW
        return not in_a_row and self._hits.count(False) < _MISSES_AMONG_LATEST

    def learn(self, earlier: Call | None, call: Call) -> None:
        """Note a call. `earlier` is the turn that it follows, with its reply, if there is one."""
        reply = find_reply(earlier.messages, call.messages) if earlier else None
        if earlier and reply is not None:
            if forecast := self.forecast(earlier):
                foreseen = common_messages(forecast.messages, call.messages) >= reply
                self._hits.append(foreseen and forecast.options == call.options)
            self._learn_edits(earlier.messages, call.messages, reply)
        self._converses = bool(earlier and reply == len(earlier.messages) - 1)
        role = _input_role(call.messages[-1]["role"] == "tool")
        self._usual_options.pop(role, None)
        if self._last_options.get(role) == call.options:
            self._usual_options[role] = call.options
        self._last_options[role] = call.options

    def forecast(self, finished: Call) -> Call | None:
        """Return how the next call will start, unless it will simply go on from this one."""
        role = next_role(finished.messages)
        messages = finished.messages
        if self._clearing:
            inputs = max(1, len(calls_of(messages[-1])))
            messages = self._clearing.apply(messages, inputs if role == self._clearing.role else 0)
        messages = self._window.slide(messages, role)
        forecast = Call(messages, self._usual_options.get(role, finished.options))
        # A schema's line leaves a question once that is history. Only a conversation needs it so.
        drops_schema = role == "user" and self._converses and "response_format" in finished.options
        return forecast if forecast != finished or drops_schema else None

    def _learn_edits(self, old: Messages, new: Messages, reply: int) -> None:
        dropped = len(old) - 1 - reply
        if dropped < 0:
            return
        head = min(common_messages(old, new), reply)
        changed = [i for i in range(head, reply) if not same(old[i + dropped], new[i])]
        clearing = self._clearing
        if changed and new[changed[-1]]["role"] != "system":
            clearing = Clearing.between(old[changed[-1] + dropped], new, changed[-1])
        unedited = old[:head] + old[head + dropped : -1] + new[reply:]
        self._clearing = None
        if clearing and common_messages(clearing.apply(unedited), new) == len(new):
            self._clearing = clearing
        if self._clearing or not changed:
            self._window.learn(new, reply, head, old[head : head + dropped])


def next_role(messages: Messages) -> str:
    """Return who speaks after the reply that ends these messages."""
    return _input_role(bool(calls_of(messages[-1])))


def _input_role(from_tool: bool) -> str:
    return "tool" if from_tool else "user"
