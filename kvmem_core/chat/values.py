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
_MAX_INTEGER_BITS = 4096  # Python refuses to print integers not much longer than this


class Copier:
    """Copies the values of one request into plain types, within one allowance of characters.

    A lone surrogate, as left by text that was cut inside an emoji, becomes U+FFFD.
    """

    def __init__(self) -> None:
        self._room = limits.MAX_PROMPT_CHARS

    def data(self, value: Any, where: str, depth: int = 0) -> Any:
        """Return a copy. Raises InvalidRequestError, which names `where`, unless it is JSON."""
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
            if odd := [key for key in value if not isinstance(key, str)]:
                raise InvalidRequestError(f"a key in {where} is {describe(odd[0])}, not a string")
            return {
                self.data(key, where): self.data(item, where, depth + 1)
                for key, item in value.items()
            }
        return [self.data(item, where, depth + 1) for item in value]

    def _spend(self, characters: int) -> None:
        self._room -= characters
        if self._room < 0:
            raise ContextLengthError(
                f"context length exceeded: the prompt is too long, with more than "
                f"{limits.MAX_PROMPT_CHARS} characters"
            )


def _well_formed(text: str) -> str:
    try:
        text.encode()  # much faster than a search
    except UnicodeEncodeError:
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
