"""Which tokens may come next in one reply."""

import numpy as np
from numpy.typing import NDArray

from kvmem_core.chat.constraint.compiler import Compiler, Matcher
from kvmem_core.chat.constraint.grammar import GrammarBuilder
from kvmem_core.chat.constraint.loops import Brake
from kvmem_core.chat.reply.scanner import Expectation, Scanner
from kvmem_core.errors import KVMemError


class Constraint:
    """Reasoning and prose are free. From the start of a call or of JSON, a grammar holds."""

    def __init__(
        self, expectation: Expectation, compiler: Compiler, max_tokens: int | None
    ) -> None:
        self._spec = spec = expectation.spec
        self._vocabulary = expectation.markup.vocabulary
        self._compiler = compiler
        self._scanner = Scanner(expectation)
        self._brake = Brake(compiler.kinds, max_tokens)
        self._json_calls = expectation.syntax.fields is None
        # With tool_choice="none" the tools stay in the prompt, so that its start does not change.
        trigger = "" if spec.callable else expectation.syntax.trigger
        self._banned = self._vocabulary.tokens_by_symbol.get(trigger)

        compiler.check(spec)
        rules = GrammarBuilder(expectation)
        self._matchers: list[Matcher] = []
        self._after_reasoning: list[Matcher] = []
        self._calls: list[Matcher] = []
        if spec.forced or expectation.markup.channels:
            self._after_reasoning = list(map(compiler.matcher, rules.openings(first=False)))
            if expectation.phase in ("start", "header"):
                self._matchers = list(map(compiler.matcher, rules.openings(first=True)))
        if spec.callable and not spec.forced and not expectation.calls_in_headers:
            self._calls = [compiler.matcher(rules.calls())]

    def mask(self) -> NDArray[np.bool_] | None:
        """None allows any token. Raises KVMemError if a grammar outgrows llguidance's limits."""
        compiler = self._compiler
        if not self._matchers:
            if self._spec.forced:
                return compiler.kinds.unfinished.copy()
            if self._banned is None:
                return None
            return np.arange(len(compiler.kinds.unfinished)) != self._banned
        masks = [(compiler.mask(matcher), matcher) for matcher in self._matchers]
        mask = np.any([mask for mask, matcher in masks if not matcher.is_error()], axis=0)
        if not mask.any():
            reason = self._matchers[0].get_error().partition("\n")[0] or "no token fits"
            raise KVMemError(f"the reply could not be held to its schema: {reason}")
        json = self._json_calls or self._scanner.phase != "call"
        return self._brake.narrow(np.asarray(mask), json=json)

    def accept(self, token: int) -> None:
        scanner = self._scanner
        spans = scanner.feed(token)
        if scanner.ended:
            return
        self._brake.accept(token, self._vocabulary.piece(token))
        if scanner.phase == "reasoning" or (scanner.free and not self._spec.forced):
            self._matchers = []
        elif self._matchers:
            alive = [matcher for matcher in self._matchers if matcher.consume_token(token)]
            self._matchers = alive or self._matchers
        elif scanner.phase == "call":
            # If the token that opened the call also spoilt it, the parser will report the call.
            begun = self._compiler.tokens("".join(text for kind, text in spans if kind == "call"))
            self._matchers = [m for m in self._calls if m.try_consume_tokens(begun) == len(begun)]
            self._calls = []
        else:
            self._matchers = [matcher.deep_copy() for matcher in self._after_reasoning]
