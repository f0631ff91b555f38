"""JSON Schemas: narrowing them for generation, looking into them, and validating against them."""

import copy
from collections.abc import Iterator
from functools import cache
from typing import Any
from urllib.parse import unquote

from kvmem_core.chat.values import Json, describe
from kvmem_core.errors import InvalidRequestError

ALL_TYPES = frozenset({"string", "number", "integer", "boolean", "null", "array", "object"})

_BRANCHES = ("anyOf", "oneOf", "allOf")
_NAMED = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_NESTED = (
    *_BRANCHES,
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("not", "if", "then", "else"),
)
_OPEN = ("additionalProperties", "patternProperties", "minProperties")
# Those that llguidance enforces. It refuses any other, though a format is only an annotation.
_FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
# What it misses in them: the longest local part of an address, and which years have 29 February.
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DATE = f"^([0-9]{{4}}-(0[13-9]|1|02-([01]|2[0-8]))|{_LEAP_YEAR}-02-29)"
_FORMAT_PATTERNS = {"email": "^[^@]{1,64}@", "date": _DATE, "date-time": _DATE}
_PYTHON_TYPES: dict[type, str] = {
    str: "string",
    float: "number",
    int: "integer",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_PATTERN_SECONDS = 0.25


def walk(schema: Any) -> Iterator[Json]:
    """Every subschema. Property names and literal values are not mistaken for keywords."""
    if isinstance(schema, list):
        for item in schema:
            yield from walk(item)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _NAMED and isinstance(value, dict):
                yield from walk(list(value.values()))
            elif key in _NESTED:
                yield from walk(value)


def check_references(schema: Json, where: str) -> None:
    for node in walk(schema):
        target = node.get("$ref", "#")
        if not isinstance(target, str) or not target.startswith("#"):
            raise InvalidRequestError(
                f"{where} has the $ref {describe(target)}; only references that start with # work"
            )


def narrowed(schema: Json, *, close: bool = True) -> Json:
    """A copy that allows no value the original forbids.

    An object that lists its properties is closed to others: left open, small models invent keys
    without end. Where one object is pieced together from several subschemas, closing any piece
    would shut out the keys of the rest.
    """
    schema = copy.deepcopy(schema)
    nodes = list(walk(schema))
    close = close and not any(map(_is_pieced, nodes))
    for node in nodes:
        node.pop("x-guidance", None)
        if node.get("format") not in _FORMATS:
            node.pop("format", None)
        if pattern := _FORMAT_PATTERNS.get(node.get("format", "")):
            node.setdefault("pattern", pattern)
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        listed = properties(node)
        if close and listed and required(node) <= listed.keys() and not node.keys() & _OPEN:
            node["additionalProperties"] = False
    return schema


def _is_pieced(node: Json) -> bool:
    parts = node.get("allOf")
    combines = sum(key in node for key in (*_BRANCHES, "$ref"))
    own = "properties" in node or "required" in node
    return combines + own > 1 or (isinstance(parts, list) and len(parts) > 1)


def detached(schema: Any, root: Json) -> Any:
    """A part of `root` as a schema of its own, with its references still working."""
    if not any("$ref" in node for node in walk(schema)):
        return schema
    whole = {"allOf": [copy.deepcopy(schema)], "$defs": {"root": copy.deepcopy(root)}}
    for node in walk(whole):
        node.pop("$id", None)
        if "$ref" in node:
            node["$ref"] = "#/$defs/root" + node["$ref"][1:]
    return whole


def properties(schema: Json) -> Json:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def required(schema: Json) -> set[str]:
    names = schema.get("required")
    return {name for name in names if isinstance(name, str)} if isinstance(names, list) else set()


def alternatives(schema: Any, root: Json) -> list[Json]:
    """The plain subschemas behind references and unions. A value fits at least one."""
    found: list[Json] = []
    seen, waiting = set(), [schema]
    while waiting:
        node = waiting.pop()
        if node is False or id(node) in seen:
            continue
        seen.add(id(node))
        if not isinstance(node, dict):
            found.append({})
        elif node.keys() & {"type", "enum", "const", "properties"}:
            found.append(node)
        elif isinstance(node.get("$ref"), str):
            waiting.append(_resolve(node["$ref"], root))
        elif key := next((key for key in _BRANCHES if isinstance(node.get(key), list)), None):
            waiting.extend(reversed(node[key][:1] if key == "allOf" else node[key]))
        else:
            found.append(node)
    return found


def _resolve(reference: str, root: Json) -> Any:
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = {str(at): item for at, item in enumerate(node)}
        name = step.replace("~1", "/").replace("~0", "~")
        node = node.get(name) if isinstance(node, dict) else None
    return node


def literals(schema: Json) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def type_of(value: Any) -> str:
    return _PYTHON_TYPES[type(value)]


def types(schema: Json) -> frozenset[str]:
    """The types that one of `alternatives` allows."""
    if (values := literals(schema)) is not None:
        return frozenset(map(type_of, values))
    given = schema.get("type", "object" if "properties" in schema else list(ALL_TYPES))
    names = given if isinstance(given, list) else [given]
    return frozenset(name for name in ALL_TYPES if name in names)


def violation(value: Any, schema: Json) -> str | None:
    """Why the value does not fit, if it does not."""
    from referencing import Registry

    old = any(isinstance(node.get("items"), list) for node in walk(schema))
    try:
        # With a registry of its own, the validator has no way to retrieve a reference.
        error = next(_validator(old)(schema, registry=Registry()).iter_errors(value), None)
    except Exception as failure:  # noqa: BLE001 - a malformed schema can raise anything
        return f"the schema could not be applied: {failure}"[:300]
    return None if error is None else f"{error.json_path}: {error.message}"[:300]


@cache
def _validator(old: bool) -> Any:
    """`old` is for schemas that write a tuple as a list under `items`."""
    import jsonschema
    import regex

    def pattern(validator: Any, source: str, value: Any, schema: Json) -> Iterator[Exception]:
        # `re` lacks \p{...}, and has no timeout to keep a bad pattern from stalling the engine.
        if isinstance(value, str) and not regex.search(source, value, timeout=_PATTERN_SECONDS):
            yield jsonschema.ValidationError(f"{value!r} does not match {source!r}")

    draft = jsonschema.Draft7Validator if old else jsonschema.Draft202012Validator
    return jsonschema.validators.extend(draft, {"pattern": pattern})
