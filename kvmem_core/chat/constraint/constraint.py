"""Decides which tokens may come next in one reply."""

import contextlib
import functools
import logging
import time
from collections.abc import Iterator, Sequence

import numpy as np

from kvmem_core.chat.constraint.compiler import Compiler, Mask, Matcher, Matchers
from kvmem_core.chat.constraint.loops import LoopDetector
from kvmem_core.chat.reply.expectation import Expectation
from kvmem_core.chat.reply.scanner import Scanner
from kvmem_core.chat.work_time import work_time
from kvmem_core.options import Options

log = logging.getLogger("kvmem")

# A grammar runs on the worker, between the steps of every other request. This is the CPU time that
# it may take at once, and the time that each token adds back.
_SECONDS, _SECONDS_PER_TOKEN = 0.5, 0.025
_FORESIGHT_SECONDS = 0.002  # about what a GPU's step hides
# A character has up to four bytes, but one token may end a character and begin the next.
_TOKENS_TO_END_A_CHARACTER = 16


class Constraint:
    """Reasoning and prose are free. From the start of a call or of JSON, a grammar holds.

    The turn may not end before it has an answer or a call, once the model has begun to reason.
    `closing` holds the tokens that end reasoning when its budget is spent. There is a `compiler`
    if the request has tools or a schema.
    """

    def __init__(
        self,
        expectation: Expectation,
        options: Options,
        compiler: Compiler | None,
        closing: list[int],
        width: int,
    ) -> None:
        self._spec = spec = expectation.spec
        markup, by_symbol = expectation.markup, expectation.markup.vocabulary.tokens_by_symbol
        self._compiler = compiler
        self._size, self._width = markup.vocabulary.size, width
        self._scanner = Scanner(expectation)
        self._budget = options.reasoning_budget
        self._closing = closing
        self._forced: list[int] = []
        self._loops = LoopDetector() if options.max_tokens is None else None
        self._ends, self._turns = markup.end_tokens, markup.turn_tokens - markup.end_tokens
        # With tool_choice="none" the tools stay in the prompt, so that its start does not change.
        trigger = expectation.syntax.trigger if spec.tools and not spec.callable else ""
        self._barred = frozenset([by_symbol[trigger]] if trigger in by_symbol else [])
        self._reopening = frozenset(by_symbol[c] for c in markup.think_open if c in by_symbol)
        self._compiled = compiler.matchers(expectation) if compiler else Matchers([], [], [])
        self._matchers = [matcher.copy() for matcher in self._compiled.first]
        self._seconds = _SECONDS
        self._foreseen: dict[tuple[int, ...], Mask] = {}  # by the tokens that lead there from here
        self._check_budget()

    @property
    def looping(self) -> bool:
        """Whether the reply only repeats itself, and has no token limit to end it."""
        return bool(self._loops and self._loops.looping)

    def mask(self) -> Mask | None:
        """Return the allowed tokens, or None if any is. The array must not be changed."""
        if self._forced:
            return np.arange(self._width) == self._forced[0]
        if self._matchers:
            if () in self._foreseen:
                return self._foreseen[()]
            with self._timed():
                mask = _allowed(self._matchers)
            if mask is not None and self._seconds > 0:
                return mask
            log.info("a grammar is stuck or too slow, so the rest of its reply is only validated")
            self._matchers = []
        barred = self._barred if self._scanner.may_end else self._barred | self._ends
        if self._scanner.phase == "reasoning":
            barred |= self._turns
        return _all_but(barred, self._size, self._width) if barred else None

    def foresee(self, draft: Sequence[int]) -> list[Mask]:
        """Return a grammar's masks after the first tokens of a draft, as far as they come quickly.

        If those tokens are accepted and the grammar still holds, `mask` returns these very arrays.
        """
        matchers, deadline = _copies(self._matchers), time.thread_time() + _FORESIGHT_SECONDS
        self._foreseen = {}
        for place, token in enumerate(draft):
            matchers = [matcher for matcher in matchers if matcher.consume([token])]
            if (mask := _allowed(matchers)) is None or time.thread_time() > deadline:
                break
            self._foreseen[tuple(draft[: place + 1])] = mask
        return list(self._foreseen.values())

    def forced(self) -> list[int]:
        """Return the next tokens, as far as there is no choice. The mask still decides."""
        return self._forced or (self._matchers[0].forced() if len(self._matchers) == 1 else [])

    def accept(self, token: int) -> None:
        """Advance by a sampled token."""
        scanner = self._scanner
        before = scanner.phase
        fragments = scanner.feed(token)
        foreseen, self._foreseen = self._foreseen, {}
        if scanner.ended:
            return
        if self._loops and (self._matchers or scanner.phase != "text"):
            self._loops.accept(token)
        del self._forced[:1]
        self._check_budget()
        if scanner.phase == "reasoning" or (scanner.free and not self._spec.forced):
            self._matchers = []
        elif self._matchers:
            self._seconds = min(self._seconds + _SECONDS_PER_TOKEN, _SECONDS)
            with self._timed():
                self._matchers = [m for m in self._matchers if m.consume([token])]
            self._foreseen = {path[1:]: m for path, m in foreseen.items() if path[:1] == (token,)}
        elif scanner.phase == "call" and before != "call" and self._compiler:
            # If the token that opened the call also spoilt it, the parser will report the call.
            begun = self._compiler.tokens(
                "".join(text for kind, text in fragments if kind == "call")
            )
            self._matchers = [m for m in _copies(self._compiled.calls) if m.consume(begun)]
        elif before in ("reasoning", "text") and scanner.phase != before:
            self._matchers = _copies(self._compiled.after_reasoning)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        started = work_time()
        yield
        self._seconds -= work_time() - started

    def _check_budget(self) -> None:
        scanner = self._scanner
        if self._budget is None or scanner.phase != "reasoning" or self._forced:
            return
        grace = _TOKENS_TO_END_A_CHARACTER if scanner.inside_character else 0
        if scanner.reasoning_tokens >= self._budget + grace:
            self._forced = list(self._closing)
            self._barred |= self._reopening


def _allowed(matchers: list[Matcher]) -> Mask | None:
    masks = [mask for matcher in matchers if (mask := matcher.mask()) is not None]
    return functools.reduce(np.logical_or, masks) if masks else None


def _copies(matchers: list[Matcher]) -> list[Matcher]:
    return [matcher.copy() for matcher in matchers]


@functools.lru_cache(16)
def _all_but(tokens: frozenset[int], size: int, width: int) -> Mask:
    """Ids from `size` on only pad the logits."""
    mask = ~np.isin(np.arange(width), list(tokens)) & (np.arange(width) < size)
    mask.flags.writeable = False
    return mask
