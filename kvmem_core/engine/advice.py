"""Telling a program's author what to change, once an agent keeps losing its history."""

import collections
import logging
from typing import NamedTuple

from kvmem_core.cache.messages import Message, Messages, reply_indices, stable_messages, text_of
from kvmem_core.cache.naming import Name
from kvmem_core.engine.changing_text import volatile_pattern
from kvmem_core.tiers.turn import Turn

log = logging.getLogger("kvmem")

_TURNS = 3  # running, before anything is said
_LONG_HISTORY_TOKENS = 1000
_REMEMBERED = 256


class _Loss(NamedTuple):
    """A turn that computed most of its history again."""

    name: Name
    tokens: int
    system: list[str]  # as sent
    stable_system: list[str]
    tools: object
    history: list[int]  # a hash of each later message


class Advisor:
    """It follows a conversation by its last messages, since a changed prompt may change the id."""

    def __init__(self) -> None:
        self._losses: collections.OrderedDict[int, list[_Loss]] = collections.OrderedDict()
        self._logged: set[int] = set()
        self.advice: collections.OrderedDict[Name, str] = collections.OrderedDict()

    def turn_finished(self, turn: Turn) -> None:
        messages = turn.messages
        replies = reply_indices(messages)
        if not replies or turn.name in self.advice:
            return
        losses = self._losses.pop(_trail(turn, replies[0]), [])
        if _lost_history(turn, replies[0]):
            losses = [*losses[1 - _TURNS :], _loss(turn)]
            if len(losses) == _TURNS:
                self._advise(turn.name, _advice(losses))
        elif messages[-1]["role"] != "tool":  # a hit within a tool loop ends no run of losses
            losses = []
        if losses:
            self._losses[_trail(turn, len(messages))] = losses
        for table in (self._losses, self.advice):
            if len(table) > _REMEMBERED:
                table.popitem(last=False)

    def forget(self, name: Name) -> None:
        self.advice.pop(name, None)
        for trail, losses in list(self._losses.items()):
            if any(loss.name == name for loss in losses):
                del self._losses[trail]

    def _advise(self, name: Name, advice: str) -> None:
        self.advice[name] = f"It has lost most of its history {_TURNS} turns running. {advice}"
        if hash(advice) not in self._logged:  # each thread of an app is an agent of its own
            self._logged.add(hash(advice))
            log.warning("agent %r: %s", name.agent, self.advice[name])


def _trail(turn: Turn, end: int) -> int:
    """Hash the last message before `end`, by which a call and the one after it are linked."""
    secrets = tuple(fence.secret for fence in turn.fences)
    owner = turn.name.namespace if turn.name.is_default else turn.name
    return hash((owner, secrets, _hash(turn.messages[end - 1])))


def _hash(message: Message) -> int:
    return hash((message["role"], text_of(message)))


def _lost_history(turn: Turn, last_reply: int) -> bool:
    length = len(turn.prompt.tokens)
    if 2 * turn.cached_tokens >= length:
        return False
    sizes = [len(text_of(message)) for message in turn.messages]
    stable = stable_messages(turn.messages[: last_reply + 1], turn.rendering)
    history = length * sum(len(text_of(message)) for message in stable) / max(1, sum(sizes))
    return history >= _LONG_HISTORY_TOKENS and 2 * turn.cached_tokens < history


def _loss(turn: Turn) -> _Loss:
    messages = turn.messages
    count = next(index for index, message in enumerate(messages) if message["role"] != "system")
    return _Loss(
        name=turn.name,
        tokens=len(turn.prompt.tokens),
        system=_texts(messages[:count]),
        stable_system=_texts(stable_messages(messages[:count], turn.rendering)),
        tools=turn.rendering.get("tools"),
        history=[_hash(message) for message in messages[count:]],
    )


def _texts(messages: Messages) -> list[str]:
    return [text_of(message) for message in messages]


def _advice(losses: list[_Loss]) -> str:
    *_, before, last = losses
    if any(loss.stable_system != last.stable_system for loss in losses):
        pattern = volatile_pattern([loss.system for loss in losses])
        return (
            "Its system prompt changes between calls. To show the part that changes last, "
            f'give the model or the request: volatile=r"{pattern}"'
        )
    if any(loss.tools != last.tools for loss in losses):
        return "Its tools change between calls. Offer a fixed tool list, in a fixed order."
    if last.history[0] not in before.history:
        kept = max(100, round(min(loss.tokens for loss in losses) / 4, -2))
        return (
            "A summary replaces the start of its history on every call. Have the summariser keep "
            f'less, so that it runs less often: keep=("tokens", {kept:.0f})'
        )
    if last.history[0] != before.history[0]:
        return "Its window slides on every call. Drop half of the history at once, and less often."
    if last.history[: len(before.history) - 1] != before.history[:-1]:
        return "Its earlier messages are rewritten on every call. Rewrite many at once, less often."
    return (
        "Its messages stay the same, so see the reason of its last turn: a budget may be too small."
    )
