"""Validating input with pydantic, and reporting what is wrong as an `InvalidRequestError`."""

import difflib
import functools
import reprlib
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import CoreSchema, core_schema

from kvmem_core.errors import InvalidRequestError

# By pydantic's error type. Other types keep pydantic's own sentence.
_EXPECTED = {
    "must_be": "{what}",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "float_type": "a number",
    "float_parsing": "a number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "string_type": "a string",
    "list_type": "a list",
    "tuple_type": "a list",
    "invalid-json-value": "JSON data",
    "dict_type": "an object",
    "model_type": "an object",
    "model_attributes_type": "an object",
    "literal_error": "one of {expected}",
    "greater_than": "above {gt:.15g}",
    "greater_than_equal": "at least {ge:.15g}",
    "less_than_equal": "at most {le:.15g}",
}
_PROBLEMS = {
    "missing": "is required",
    "value_error": "{error}",
    "string_unicode": "is not valid Unicode",
    "string_too_long": "is longer than {max_length} characters",
    "too_long": "has more than {max_length} items",
}

_MAX_OPTION_CHARS = 64


def _failing_fast(source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    """Only the first problem is reported, and collecting a million takes a gigabyte."""

    def mark(node: Any) -> None:
        if isinstance(node, dict):
            if node.get("type") in ("list", "tuple", "dict"):
                node["fail_fast"] = True
            node = [value for key, value in node.items() if key != "default"]
        if isinstance(node, list | tuple):
            for child in node:
                mark(child)

    schema = handler(source)
    mark(handler.resolve_ref_schema(schema))
    return schema


class Model(BaseModel):
    """A model whose lists stop at their first wrong item. Use it for whatever a caller sends."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return _failing_fast(source, handler)


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(Annotated[kind, GetPydanticSchema(_failing_fast)])


def validate(kind: Any, value: Any, name: str = "") -> Any:
    """Return `value` as `kind`, any type that pydantic knows. Errors call the value `name`.

    Define `kind` once, at module level: its validator is cached for good.
    """
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        raise invalid_request(error, name) from None  # pydantic's text may hold a secret


def invalid_request(error: ValidationError, name: str = "") -> InvalidRequestError:
    """Turn the first problem into a sentence, such as "tools[0].name must be a string, not 7".

    A validator's own `ValueError` follows the path as it is: word it as "must be ..." or "is ...".
    """
    first = error.errors(include_url=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
    path = (name + "".join(steps)).removeprefix(".").removesuffix(".[key]") or "the input"
    kind, context = first["type"], first.get("ctx", {})
    if kind in _EXPECTED:
        expected = _EXPECTED[kind].format(**context)
        return InvalidRequestError(f"{path} must be {expected}, not {_shown(first['input'])}")
    if kind in _PROBLEMS:
        return InvalidRequestError(f"{path} {_PROBLEMS[kind].format(**context)}")
    return InvalidRequestError(f"{path}: {first['msg']}")


def _shown(value: Any) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print a number of thousands of digits
        return "a value too large to show"


def must_be(what: str) -> GetPydanticSchema:
    """An annotation that reports any failure of those before it as "must be `what`"."""
    return GetPydanticSchema(
        lambda source, handler: core_schema.custom_error_schema(
            handler(source),
            "must_be",
            custom_error_message="must be {what}",
            custom_error_context={"what": what},
        )
    )


def reject_unknown(given: Iterable[str], known: Sequence[str]) -> None:
    """Refuse a name that is not known, and suggest the closest one."""
    for name in given:
        if name not in known:
            name = name[:_MAX_OPTION_CHARS]  # difflib takes forty bytes a character
            close = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(known)}"
            raise InvalidRequestError(f"unknown option {name!r}; {hint}")
