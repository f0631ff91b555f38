"""JSON from callers and from the model, checked so that it can be rendered, stored and sent."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from kvmem_core import limits
from kvmem_core.errors import ContextLengthError, InvalidRequestError

Json = dict[str, Any]

SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_SURROGATES = 100_000
_MAX_INTEGER_BITS = 4096  # Python refuses to print integers not much longer than this


class Copier:
    """Copies the values of one request into plain types, within one allowance for them all.

    A lone surrogate, as left by text that was cut inside an emoji, becomes U+FFFD.
    """

    def __init__(self) -> None:
        self.characters = 0
        self._values = 0

    def data(self, value: Any, where: str, depth: int = 0) -> Any:
        """Return a copy. Raises InvalidRequestError, which names `where`, unless it is JSON."""
        self._values += 1
        if self._values > limits.MAX_JSON_VALUES:
            raise too_long(f"It has more than {limits.MAX_JSON_VALUES} JSON values")
        if isinstance(value, str):
            self._spend(len(value))
            return _well_formed(str.__str__(value))
        self._spend(8)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int) and value.bit_length() <= _MAX_INTEGER_BITS:
            return int(value)
        if isinstance(value, float) and math.isfinite(value):
            return float(value)
        if not isinstance(value, Mapping | list | tuple):
            raise InvalidRequestError(f"{where} holds {describe(value)}, which JSON cannot hold")
        if depth >= limits.MAX_JSON_DEPTH:
            raise InvalidRequestError(f"{where} is nested more than {limits.MAX_JSON_DEPTH} deep")
        if isinstance(value, Mapping):
            return {
                self._key(key, where): self.data(item, where, depth + 1)
                for key, item in value.items()
            }
        return [self.data(item, where, depth + 1) for item in value]

    def _key(self, key: Any, where: str) -> str:
        if not isinstance(key, str):
            raise InvalidRequestError(f"a key in {where} is {describe(key)}, not a string")
        return self.data(key, where)

    def _spend(self, characters: int) -> None:
        self.characters += characters
        if self.characters > limits.MAX_PROMPT_CHARS:
            raise too_long(f"It has more than {limits.MAX_PROMPT_CHARS} characters")


def too_long(how: str) -> ContextLengthError:
    """Frameworks recognise this error by its first words."""
    return ContextLengthError(f"context length exceeded: the prompt is too long. {how}")


def _well_formed(text: str) -> str:
    if text.isascii():
        return text
    try:
        text.encode()  # much faster than a search
    except UnicodeEncodeError:
        # The codec below calls Python for each surrogate, which for millions takes seconds.
        if len(text) - len(text.encode(errors="ignore").decode()) > _MAX_SURROGATES:
            raise InvalidRequestError(f"a string has over {_MAX_SURROGATES} surrogates") from None
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def hashable(value: Any) -> Any:
    """Return a key that is equal for equal JSON values: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return "array", tuple(map(hashable, value))
    return isinstance(value, bool), value


def describe(value: Any) -> str:
    """Short and printable, whatever the value: it goes into an error message."""
    if isinstance(value, str):
        return repr(value[:60])
    if value is None or isinstance(value, bool | float):
        return repr(value)
    return f"a value of type {type(value).__name__}"


def dumps(value: Any) -> str:
    """As a chat template's `tojson` writes it."""
    return json.dumps(value, ensure_ascii=False)
