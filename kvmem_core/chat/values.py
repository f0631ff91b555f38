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
    """Copies the values of one request into plain types, within one allowance of characters."""

    def __init__(self) -> None:
        self._room = limits.MAX_PROMPT_CHARS

    def text(self, value: Any, where: str) -> str:
        if not isinstance(value, str):
            raise InvalidRequestError(f"{where} must be a string, not {describe(value)}")
        self._spend(len(value))
        try:
            str.encode(value)  # much faster than a search
        except UnicodeEncodeError:
            cause = f"{where} is not valid Unicode: it has a lone surrogate"
            raise InvalidRequestError(cause) from None
        return str.__str__(value)

    def data(self, value: Any, where: str, depth: int = 0) -> Any:
        if isinstance(value, str):
            return self.text(value, where)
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
                self.text(key, f"a key in {where}"): self.data(item, where, depth + 1)
                for key, item in value.items()
            }
        return [self.data(item, where, depth + 1) for item in value]

    def _spend(self, characters: int) -> None:
        self._room -= characters
        if self._room < 0:
            raise ContextLengthError(
                f"context length exceeded: the request has more than "
                f"{limits.MAX_PROMPT_CHARS} characters"
            )


def describe(value: Any) -> str:
    """Short and printable, whatever the value: it goes into an error message."""
    if isinstance(value, str):
        return repr(value[:60])
    if value is None or isinstance(value, bool | float):
        return repr(value)
    return f"a value of type {type(value).__name__}"


def mapping(value: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidRequestError(f"{where} must be an object, not {describe(value)}")
    return value


def sequence(value: Any, where: str) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise InvalidRequestError(f"{where} must be a list, not {describe(value)}")
    return list(value)


def dumps(value: Any) -> str:
    """As a chat template's `tojson` writes it."""
    return json.dumps(value, ensure_ascii=False)
