"""llguidance, set up for one vocabulary."""

import functools
import re
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from kvmem_core.chat import schema
from kvmem_core.chat.constraint.grammar import json_rule, parameters_schema
from kvmem_core.chat.constraint.loops import TokenKinds
from kvmem_core.chat.prompt.encoder import Encoder
from kvmem_core.chat.spec import OutputSpec
from kvmem_core.chat.template.markup import Markup
from kvmem_core.chat.values import dumps
from kvmem_core.errors import InvalidRequestError

Matcher = llguidance.LLMatcher

_CACHED_GRAMMARS = 16
_LIMITS = llguidance.LLParserLimits(verbose_errors=False, max_items_in_row=20_000)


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
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)
        self.kinds = TokenKinds(pieces, ends)

    def check(self, spec: OutputSpec) -> None:
        """Compiles each schema alone, so that an error can say which one is at fault."""
        for name, parameters in spec.callable.items():
            rule = json_rule(parameters_schema(parameters), lenient=True)
            _check(f"the parameters of tool {name!r}", rule)
        if spec.schema is not None:
            # Closing objects could hide that the branches of a oneOf overlap.
            close = '"oneOf"' not in dumps(spec.schema)
            rule = json_rule(schema.narrowed(spec.schema, close=close), lenient=False)
            _check("the schema in response_format", rule)
            for node in schema.walk(spec.schema):
                least = node.get("minProperties")
                if isinstance(least, int) and least > max(1, len(schema.required(node))):
                    reason = "minProperties, because a grammar cannot keep keys distinct"
                    raise _refusal("the schema in response_format", reason)

    def matcher(self, grammar: str) -> Matcher:
        return self._compiled(grammar)()

    def mask(self, matcher: Matcher) -> NDArray[np.bool_]:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=len(self._pieces), bitorder="little").view(np.bool_)

    def tokens(self, marked: str) -> list[int]:
        by_symbol = self._vocabulary.tokens_by_symbol
        tokens = []
        for part in re.split("([\ud800-\udfff])", marked):
            tokens += [by_symbol[part]] if part in by_symbol else self._tokenize(part.encode())
        return tokens

    def _compile(self, grammar: str) -> Any:
        matcher = Matcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        # Some grammars fail only at their first mask.
        trial = matcher.deep_copy()
        trial.compute_bitmask()
        if trial.is_error():
            raise _refusal("the tools and response_format", trial.get_error())
        return matcher.deep_copy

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


def _check(what: str, rule: str) -> None:
    failed, messages = Matcher.validate_grammar_with_warnings(f"start: {rule}", limits=_LIMITS)
    if failed:
        raise _refusal(what, messages[0])


def _refusal(what: str, error: str) -> InvalidRequestError:
    reason = re.sub(r"^(at \d+\(\d+\): )?(failed to compile JSON schema: )?", "", error)
    # A regex error spans several lines. Other errors go on to quote the whole grammar.
    lines = reason.splitlines()[: 4 if reason.startswith("regex") else 1]
    reason = " ".join(line.strip(" ^") for line in lines)
    return InvalidRequestError(f"{what} cannot be compiled: {reason[:300]}")
