"""Compiles grammars with llguidance, for one vocabulary."""

import _thread
import functools
import logging
import queue
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import llguidance
import numpy as np
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask
from numpy.typing import NDArray

from kvmem_core.chat.constraint.grammar import Grammars
from kvmem_core.chat.prompt.encoder import Encoder
from kvmem_core.chat.reply.expectation import Expectation
from kvmem_core.chat.template.markup import Markup
from kvmem_core.chat.values import SURROGATE, dumps
from kvmem_core.errors import InvalidRequestError

log = logging.getLogger("kvmem")

Mask = NDArray[np.bool_]
T = TypeVar("T")

_CACHED_REQUESTS = 16
# A step's time grows with the square of a row's items. The most tools allowed need about 1,500.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False, max_items_in_row=4000)
_STACK_BYTES = 256 << 20  # llguidance recurses once for each rule of a chain, at up to 4 KB each
_stack_size_lock = threading.RLock()  # only callers take it, and a signal handler may re-enter


class Matcher:
    """Follows one grammar. It may be in several parts, all of which a token must suit."""

    def __init__(self, parts: list[llguidance.LLMatcher], width: int) -> None:
        self._parts = parts
        self._width = width

    def copy(self) -> "Matcher":
        return Matcher([part.deep_copy() for part in self._parts], self._width)

    def mask(self) -> Mask | None:
        """Return the allowed tokens, or None if there are none or llguidance has hit a limit."""
        rows = allocate_token_bitmask(len(self._parts), self._width)
        for at, part in enumerate(self._parts):
            fill_next_token_bitmask(part, rows, at)
        bits = np.bitwise_and.reduce(rows).view(np.uint8)
        if not bits.any() or any(part.is_error() for part in self._parts):
            return None
        return np.unpackbits(bits, count=self._width, bitorder="little").view(np.bool_)

    def forced(self) -> list[int]:
        """Return the tokens that must come next."""
        return next(filter(None, (part.compute_ff_tokens() for part in self._parts)), [])

    def consume(self, tokens: list[int]) -> bool:
        """Advance, and return whether the tokens were allowed."""
        return all(part.try_consume_tokens(tokens) == len(tokens) for part in self._parts)


@dataclass(frozen=True)
class Matchers:
    """The alternatives at the start of a reply, after reasoning, and once a call has begun.

    They are shared between requests: copy one before it consumes a token.
    """

    first: list[Matcher]
    after_reasoning: list[Matcher]
    calls: list[Matcher]


@dataclass(frozen=True)
class _Request:
    key: tuple[Any, ...]
    expectation: Expectation = field(compare=False)


class Compiler:
    def __init__(self, markup: Markup, encoder: Encoder, width: int) -> None:
        self._vocabulary = markup.vocabulary
        self._encoder = encoder
        self._pieces = pieces = (self._vocabulary.pieces() + [b""] * width)[:width]
        ends = sorted(token for token in markup.end_tokens if token < width)
        if not ends:
            raise InvalidRequestError("tools and schemas need a model with an end-of-turn token")
        controls = {*ends, *(token for token in self._vocabulary.symbols if token < width)}
        self._singles = {
            piece[0]: token
            for token, piece in enumerate(pieces)
            if len(piece) == 1 and token not in controls
        }
        table = _Table(pieces, sorted(controls), ends[0], self._tokenize)
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(table), eos_token=ends)
        self._cached = functools.lru_cache(_CACHED_REQUESTS)(
            lambda request: _on_a_large_stack(lambda: self._compile(request.expectation))
        )

    def matchers(self, expectation: Expectation) -> Matchers:
        """Compile a request's grammars. Raises InvalidRequestError if no value fits a schema."""
        spec = expectation.spec
        tools = {name: schema.given for name, schema in spec.callable.items()}
        schemas = dumps([tools, spec.schema and spec.schema.given])
        switches = (spec.required, spec.parallel, expectation.may_think, expectation.phase)
        return self._cached(_Request((schemas, expectation.syntax, *switches), expectation))

    def forget(self) -> None:
        """Drop the cached grammars, which quote their schemas."""
        self._cached.cache_clear()

    def tokens(self, marked: str) -> list[int]:
        by_symbol = self._vocabulary.tokens_by_symbol
        tokens = []
        for part in re.split(f"({SURROGATE.pattern})", marked):
            tokens += [by_symbol[part]] if part in by_symbol else self._tokenize(part.encode())
        return tokens

    def _compile(self, expectation: Expectation) -> Matchers:
        try:
            return self._matchers(expectation, Grammars(expectation, plain=False))
        except (TimeoutError, OverflowError) as error:
            log.warning("a schema is too large to enforce, so it is only validated. %s", error)
            return self._matchers(expectation, Grammars(expectation, plain=True))

    def _matchers(self, expectation: Expectation, grammars: Grammars) -> Matchers:
        spec, matchers = expectation.spec, Matchers([], [], [])
        compiled = functools.cache(self._part)

        def matcher(parts: list[str]) -> Matcher:
            return Matcher(list(map(compiled, parts)), len(self._pieces))

        if spec.forced or expectation.markup.channels:
            matchers.after_reasoning.extend(map(matcher, grammars.openings(first=False)))
            if expectation.phase in ("start", "header"):
                matchers.first.extend(map(matcher, grammars.openings(first=True)))
        if spec.callable and not spec.forced and not expectation.calls_in_headers:
            matchers.calls.append(matcher(grammars.calls()))
        return matchers

    def _part(self, grammar: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        # Some grammars fail only at their first mask.
        trial = matcher.deep_copy()
        trial.compute_bitmask()
        if trial.is_error():
            raise OverflowError(trial.get_error().partition("\n")[0][:300])
        return matcher

    def _tokenize(self, data: bytes) -> list[int]:
        """llguidance steers text that it forces into these tokens, the ones the model knows."""
        tokens = self._encoder.encode_text(data.decode(errors="replace"))
        pieces = self._pieces
        if b"".join(pieces[token] for token in tokens if token < len(pieces)) == data:
            return tokens
        return [self._singles[byte] for byte in data if byte in self._singles]


class _Table:
    """A tokenizer in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, pieces: list[bytes], controls: list[int], end: int, tokenize: Any) -> None:
        self.tokens = pieces
        self.special_token_ids = controls
        self.eos_token_id = end
        self._tokenize = tokenize

    def __call__(self, data: bytes) -> list[int]:
        return self._tokenize(data)


def _on_a_large_stack(work: Callable[[], T]) -> T:
    """Run on a thread of our own: the caller's stack may be small, and an overflow is fatal.

    `threading` and the executors take locks, on which a signal handler could wait for ever.
    """
    outcome: queue.SimpleQueue[T | BaseException] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcome.put(work())
        except BaseException as error:  # noqa: BLE001 - the caller raises it
            outcome.put(error)

    with _stack_size_lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            _thread.start_new_thread(run, ())
        finally:
            threading.stack_size(usual)
    result = outcome.get()
    if isinstance(result, BaseException):
        raise result
    return result
