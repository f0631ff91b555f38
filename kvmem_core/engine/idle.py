"""Prefilling the prompts that agents are expected to send, while no caller waits.

A `Guess` is rendered off the worker, and only when its time comes: most are overtaken by the real
prompt first. It then runs as a request of the lowest priority. There are two kinds:

- The history of a finished turn, since many templates show a past reply otherwise than the model
  wrote it. It replaces the turn's branch, so a flush waits for it.
- A provisional guess, from `foresight`. It replaces nothing, and nothing waits for it.
"""

import functools
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from kvmem_core.cache.keys import Tokens, common_length
from kvmem_core.cache.naming import Name
from kvmem_core.engine.request import Priority, Request, Status
from kvmem_core.engine.scheduler import Scheduler
from kvmem_core.engine.transcript import Offload
from kvmem_core.tiers.turn import Turn

log = logging.getLogger("kvmem")

_MAX_GUESSES = 128


@dataclass(eq=False)
class Guess:
    """A prompt that an agent is expected to send."""

    name: Name
    stem: Tokens  # a real prompt that starts with these tokens overtakes the guess
    render: Callable[[], Request | None]  # runs off the worker. None means nothing to do.
    provisional: bool = False
    urgent: bool = False  # a flush waits for it
    request: Request | None = None  # once it has been rendered


@dataclass(eq=False)
class _Drain:
    guesses: set[Guess]
    requests: set[Request]  # those that had ended, and were not committed yet
    then: Callable[[], None]


class IdlePrefills:
    """Use it on the worker thread, and call `tick` after every step."""

    def __init__(self, scheduler: Scheduler, offload: Offload) -> None:
        self._scheduler = scheduler
        self._offload = offload
        self._rendering = False
        self._drains: list[_Drain] = []
        self.guesses: list[Guess] = []  # those that are not over, oldest first

    def expect(self, guess: Guess) -> None:
        self.guesses.append(guess)
        if len(self.guesses) > _MAX_GUESSES:
            self._drop(self.guesses[0])

    def turn_finished(self, request: Request) -> None:
        """Expect the history of a turn that has been committed, and still has its memory."""
        turn = request.turn
        transcript = request.transcript
        if not transcript:
            return
        sequence = turn.sequence
        finished_at = time.monotonic()

        def render() -> Request | None:
            history = transcript.render_history()
            if not history or not sequence.worth_prefilling(history.tokens):
                return None
            longer = Turn(
                name=turn.name,
                prompt=history,
                messages=history.messages,
                rendering=turn.rendering,
                checkpoints=turn.checkpoints,
                fences=turn.fences,
                background=True,
                created=finished_at,
            )
            return Request(longer, stem=history.stem, priority=Priority.IDLE)

        self.expect(Guess(turn.name, turn.prompt.tokens[: request.stem], render))

    def turn_arrived(self, request: Request) -> None:
        """Drop the guesses whose work this request does itself."""
        for guess in self._of(request.name):
            if common_length(guess.stem, request.prompt.tokens) == len(guess.stem):
                self._drop(guess)

    def cancel(self, name: Name | None = None) -> None:
        """Drop the guesses for one agent, or for all."""
        for guess in self._of(name):
            self._drop(guess)

    def drain(self, then: Callable[[], None]) -> None:
        """Call `then` once the turns that have ended are committed, and their guesses prefilled.

        A save that follows thus stores what memory would have held after a pause.
        """
        histories = {guess for guess in self.guesses if not guess.provisional}
        for guess in histories:
            guess.urgent = True
            if guess.request:
                self._scheduler.promote(guess.request)
        self._drains.append(_Drain(histories, set(self._scheduler.ending), then))
        self.tick()

    def tick(self) -> float | None:
        """Start the next guess if it is due. Returns the seconds until one will be, if known."""
        self._forget_finished()
        unrendered = [guess for guess in self.guesses if not guess.request]
        if self._rendering or not unrendered:
            return None
        guess = min(unrendered, key=lambda guess: (not guess.urgent, guess.provisional))
        if not guess.urgent:
            if self._scheduler.requests:
                return None
            if delay := self._scheduler.idle_in:
                return delay
        self._rendering = True
        self._offload(guess.render, functools.partial(self._submit, guess))
        return None

    def _submit(self, guess: Guess, rendered: "Future[Request | None]") -> None:
        self._rendering = False
        if guess not in self.guesses:  # it was dropped meanwhile
            return
        if error := rendered.exception():  # a template's own code may raise anything
            log.debug("a guess cannot be rendered", exc_info=error)
        elif request := rendered.result():
            guess.request = request
            self._scheduler.add(request)
            if guess.urgent:
                self._scheduler.promote(request)
            return
        self.guesses.remove(guess)

    def _of(self, name: Name | None) -> list[Guess]:
        return [guess for guess in self.guesses if name in (None, guess.name)]

    def _drop(self, guess: Guess) -> None:
        if guess.request:
            guess.request.cancelled = True  # the scheduler keeps what it has computed
        else:
            self.guesses.remove(guess)

    def _forget_finished(self) -> None:
        for guess in self.guesses.copy():
            if guess.request and guess.request.status is Status.FINISHED:
                self.guesses.remove(guess)
        for drain in self._drains.copy():
            committed = all(request.status is Status.FINISHED for request in drain.requests)
            if committed and drain.guesses.isdisjoint(self.guesses):
                self._drains.remove(drain)
                drain.then()
