"""Validates the values of one reply against their schemas, within an allowance of CPU time."""

import contextvars
import functools
import json
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import jsonschema
import referencing

from kvmem_core.chat.schema import grammars, patterns
from kvmem_core.chat.schema.normal import Schema, subschemas
from kvmem_core.chat.values import Json, hashable
from kvmem_core.chat.work_time import work_time

# This runs on the worker, between the steps of every other request.
_SECONDS = 0.25
_SECONDS_PER_CHARACTER = 2e-5

_deadline: contextvars.ContextVar[float] = contextvars.ContextVar("deadline")


class Validator:
    """One allowance covers all the calls of a reply, and grows with their length."""

    def __init__(self) -> None:
        self._seconds = _SECONDS

    def violation(self, value: Any, schema: Schema) -> str | None:
        """Return why the value does not fit the schema, or None if it does."""
        self._seconds += _SECONDS_PER_CHARACTER * len(json.dumps(value))
        _deadline.set(work_time() + self._seconds)
        try:
            # With a registry of its own, the validator has no way to retrieve a reference.
            validator = _validator_class(schema.whole_floats)(
                _with_matched_keys(schema.normal, value), registry=referencing.Registry()
            )
            error = next(validator.iter_errors(value), None)
        except (TimeoutError, RecursionError):
            return "checking it against the schema took too long"
        finally:
            self._seconds = max(_deadline.get() - work_time(), 0)
        return None if error is None else f"{error.json_path}: {error.message}"[:300]


def _time_left() -> float:
    seconds = _deadline.get() - work_time()
    if seconds <= 0:
        raise TimeoutError
    return seconds


def _matches(pattern: str, text: str) -> bool | None:
    """None if the pattern cannot be compiled."""
    compiled = patterns.compiled(pattern)
    seconds = _time_left()
    return compiled and bool(compiled.search(text, timeout=seconds, concurrent=True))


def _with_matched_keys(normal: Json, value: Any) -> Json:
    """Replace each pattern of `patternProperties` by the keys of the value that it matches.

    jsonschema hands these patterns to `re` from three keywords, and `re` cannot be interrupted.
    """
    if not any(_patterned(normal)):
        return normal
    normal, keys = json.loads(json.dumps(normal)), set(_keys(value))
    for node in list(_patterned(normal)):
        literal: dict[str, Any] = {}
        for pattern, subschema in node["patternProperties"].items():
            for key in keys:
                if (found := _matches(pattern, key)) is not False:
                    parts = literal.setdefault(rf"\A{re.escape(key)}\Z", {"allOf": []})["allOf"]
                    parts.append(subschema if found else True)
        node["patternProperties"] = literal
    return normal


def _patterned(normal: Json) -> Iterator[Json]:
    for definition in normal["$defs"].values():
        for node in subschemas(definition):
            if isinstance(node, dict) and "patternProperties" in node:
                yield node


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _keys(item)


def _pattern(validator: Any, pattern: str, value: Any, schema: Json) -> Iterator[Exception]:
    if isinstance(value, str) and _matches(pattern, value) is False:
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _grammar(validator: Any, source: str, value: Any, schema: Json) -> Iterator[Exception]:
    if isinstance(value, str) and not grammars.accepts(source, value):
        yield jsonschema.ValidationError("the text does not follow its grammar")


def _multiple_of(validator: Any, step: float, value: Any, schema: Json) -> Iterator[Exception]:
    """In decimal, as the numbers were written: in binary, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")


def _unique_items(validator: Any, unique: bool, value: Any, schema: Json) -> Iterator[Exception]:
    """By hashing: jsonschema compares every pair of objects."""
    if unique and isinstance(value, list) and len(set(map(hashable, value))) < len(value):
        yield jsonschema.ValidationError(f"{value!r} has non-unique elements")


def _timed(keyword: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*arguments: Any) -> Any:
        _time_left()
        return keyword(*arguments)

    return apply


@functools.cache
def _validator_class(whole_floats: bool) -> Any:
    draft = jsonschema.Draft202012Validator
    own = {"pattern": _pattern, "multipleOf": _multiple_of, "uniqueItems": _unique_items}
    own[grammars.KEYWORD] = _grammar
    return jsonschema.validators.extend(
        draft,
        {name: _timed(keyword) for name, keyword in (draft.VALIDATORS | own).items()},
        type_checker=(draft if whole_floats else jsonschema.Draft4Validator).TYPE_CHECKER,
    )
