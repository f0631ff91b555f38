"""Learning a sliding window: how much history an app keeps, and where it lets it start."""

import collections
import statistics
from typing import NamedTuple

from kvmem_core.cache.messages import Message, Messages, calls_of, text_of

_SAMPLES = 24
_MESSAGE_CHARS = 16  # about what its role and its markup add to a message
# An app counts tokens where we count characters, so its limit is blurred by about this much.
_BLUR = 1.05

# The measures in which an app may set its limit.
_MESSAGES, _QUESTIONS, _CHARACTERS = range(3)
Size = tuple[float, ...]


class _Sample(NamedTuple):
    kept: Size  # the prompt that was sent
    refused: Size  # the next larger one; empty unless the app has dropped messages


class Window:
    """Each call bounds the app's limit: it is at least what was kept, and below what was not."""

    def __init__(self) -> None:
        self._head = 0  # the leading messages that always stay
        self._start_roles: set[str] = set()
        self._samples: collections.deque[_Sample] = collections.deque(maxlen=_SAMPLES)
        self._inputs: dict[str, collections.deque[Size]] = {}  # what followed a reply, by role

    def learn(self, new: Messages, reply: int, head: int, dropped: Messages) -> None:
        """Note a call whose earlier reply stands at `reply`. `dropped` stood after its head."""
        if added := new[reply + 1 :]:
            inputs = self._inputs.setdefault(added[0]["role"], collections.deque(maxlen=_SAMPLES))
            inputs.append(_size(added))
        refused: Size = ()
        if dropped:
            self._head = head
            self._start_roles.add(new[head]["role"])
            refused = _size(new + dropped[self._starts(dropped, 0)[-1] :])
        self._samples.append(_Sample(_size(new), refused))

    def slide(self, history: Messages, next_role: str) -> Messages:
        """Return what the app will keep of a history, once the next input has been added."""
        if not (limit := self._limit()):
            return history
        measure, most = limit
        inputs = self._inputs.get(next_role) or [_size([{"role": next_role}])]
        sizes = [_size([message])[measure] for message in history]
        size = sum(sizes) + statistics.median(each[measure] for each in inputs)
        previous = self._head
        for start in self._starts(history, self._head):
            size -= sum(sizes[previous:start])
            previous = start
            if size <= most:
                break
        return history[: self._head] + history[previous:]

    def _starts(self, messages: Messages, first: int) -> list[int]:
        later = range(first + 1, len(messages))
        return [first, *(index for index in later if messages[index]["role"] in self._start_roles)]

    def _limit(self) -> tuple[int, float] | None:
        """Return the measure that explains the calls best, and the limit in it."""
        slid = [sample for sample in self._samples if sample.refused]
        if not slid:
            return None

        def bounds(measure: int) -> tuple[float, float]:
            low = max(sample.kept[measure] for sample in self._samples)
            return low, min(sample.refused[measure] for sample in slid)

        fallback = None
        for measure in (_MESSAGES, _QUESTIONS):
            low, high = bounds(measure)
            if low < high:
                if all(sample.kept[measure] == low for sample in slid):
                    return measure, low
                fallback = fallback or (measure, low)
        low, high = bounds(_CHARACTERS)
        return (_CHARACTERS, (low + high) / 2) if low < high * _BLUR else fallback


def _size(messages: Messages) -> Size:
    questions = sum(message["role"] == "user" for message in messages)
    return len(messages), questions, sum(map(_characters, messages))


def _characters(message: Message) -> int:
    calls = sum(len(str(call)) for call in calls_of(message))
    return len(text_of(message)) + calls + _MESSAGE_CHARS
