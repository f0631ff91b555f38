"""Expands a subschema into plain alternatives, with no references and no combinators.

Every valid value fits one of them. What they cannot express is left to validation.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from kvmem_core.chat.schema import grammars
from kvmem_core.chat.schema.normal import TYPES, Schema, subschemas
from kvmem_core.chat.values import Json, hashable
from kvmem_core.chat.work_time import work_time

# A union is not multiplied out past this many alternatives. One that stands alone may be larger.
_MAX_PRODUCT = 64
_LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_KEPT = ("pattern", "format", "multipleOf", "propertyNames", grammars.KEYWORD)
_PYTHON_TYPES = {str: "string", float: "number", int: "integer", bool: "boolean"}
_PYTHON_TYPES |= {type(None): "null", list: "array", dict: "object"}


def type_of(value: Any) -> str:
    return _PYTHON_TYPES[type(value)]


def alternatives(node: Any, schema: Schema, deadline: float) -> list[Json]:
    """Each has a set as its `type`. Raises TimeoutError once this thread's CPU time is past."""
    merged = (_merged(parts) for parts in _expand(node, schema, deadline))
    return [shape for shape in merged if shape["type"] and _in_time(deadline)]


def _in_time(deadline: float) -> bool:
    if work_time() > deadline:
        raise TimeoutError
    return True


def _expand(node: Any, schema: Schema, deadline: float) -> list[list[Json]]:
    """Return lists of subschemas. A value fits all the plain keywords of at least one list."""
    _in_time(deadline)
    if isinstance(node, bool):
        return [[]] if node else []
    found = [[node]]
    for union in _unions(node, schema):
        options = [parts for branch in union for parts in _expand(branch, schema, deadline)]
        if min(len(found), len(options)) <= 1 or len(found) * len(options) <= _MAX_PRODUCT:
            found = [a + b for a in found for b in options if _in_time(deadline)]
        else:
            found = [[*parts, {"additionalProperties": True}] for parts in found]
    if "properties" in node and node.keys() & {"anyOf", "if"}:
        # One object may have the keys of several branches.
        branches = [b for b in subschemas(node, ("anyOf", "then", "else")) if isinstance(b, dict)]
        keys = {key: True for branch in branches for key in branch.get("properties", ())}
        found = [[*parts, {"properties": keys}] for parts in found]
    return found


def _unions(node: Json, schema: Schema) -> Iterator[list[Any]]:
    """Yield lists of subschemas. A valid value fits one subschema of every list."""
    if "$ref" in node:
        yield [schema.target(node)]
    for part in node.get("allOf", ()):
        yield [part]
    if "anyOf" in node:
        yield node["anyOf"]
    if "oneOf" in node:
        yield _exclusive(node["oneOf"])
    if "not" in node:
        yield [_negated(node["not"])]
    if "if" in node:
        yield [
            {"allOf": [node["if"], node.get("then", True)]},
            {"allOf": [_negated(node["if"]), node.get("else", True)]},
        ]
    for key, names in node.get("dependentRequired", {}).items():
        yield [_without(key), {"type": ["object"], "required": [key, *names]}]
    for key, dependent in node.get("dependentSchemas", {}).items():
        yield [_without(key), {"type": ["object"], "required": [key], "allOf": [dependent]}]


def _exclusive(branches: list[Any]) -> list[Any]:
    """Where branches differ only in the keys that they require, each also bars the others."""
    only_keys = all(isinstance(b, dict) and b.keys() == {"required"} for b in branches)
    if not only_keys or len(branches) > _MAX_PRODUCT:
        return branches
    return [
        {"allOf": [branch, *(_negated(other) for other in branches if other is not branch)]}
        for branch in branches
    ]


def _without(key: str) -> Json:
    return {"properties": {key: False}}


def _negated(node: Any) -> Any:
    """Return a schema that allows at least all that `node` forbids."""
    if isinstance(node, bool):
        return not node
    ways: list[Any] = []
    for key, value in node.items():
        if key == "required":
            ways += [{"type": ["object"]} | _without(name) for name in value]
        elif key == "type":
            ways.append({"type": TYPES - _types(value)})
        elif key in ("enum", "const"):
            ways.append({"except": value if key == "enum" else [value]})
        elif key == "properties":
            ways += [
                {"type": ["object"], "required": [name], "properties": {name: _negated(item)}}
                for name, item in value.items()
            ]
        elif key == "anyOf":
            ways.append({"allOf": list(map(_negated, value))})
        elif key == "not":
            ways.append(value)
        else:
            return True
    return {"anyOf": ways}


def _types(names: Any) -> frozenset[str]:
    return frozenset(names) | ({"integer"} if "number" in names else set())


def _merged(parts: list[Json]) -> Json:
    parts = list({id(part): part for part in parts}.values())

    def given(key: str) -> list[Any]:
        return [part[key] for part in parts if key in part]

    shape: Json = {"type": TYPES.intersection(*map(_types, given("type")))}
    for keys, tightest in ((_LOWER, max), (_UPPER, min), (_KEPT, lambda values: values[0])):
        shape |= {key: tightest(values) for key in keys if (values := given(key))}
    lists = [*given("enum"), *([value] for value in given("const"))]
    barred = set(map(hashable, itertools.chain(*given("except"))))
    if not lists and barred and shape["type"] == {"boolean"}:
        lists = [[True, False]]
    if lists:
        allowed = set.intersection(*(set(map(hashable, values)) for values in lists)) - barred
        shape["enum"] = [v for v in lists[0] if hashable(v) in allowed and _fits(v, shape["type"])]
        shape["type"] = frozenset(map(type_of, shape["enum"]))
    if "array" in shape["type"]:
        shape |= _merged_array(parts)
    if "object" in shape["type"]:
        shape |= _merged_object(parts)
        if any(shape["properties"].get(name) is False for name in shape["required"]):
            shape["type"] -= {"object"}
    return shape


def _fits(value: Any, types: frozenset[str]) -> bool:
    whole = isinstance(value, float) and value.is_integer()
    return ("integer" if whole else type_of(value)) in types


def _all_of(nodes: list[Any]) -> Any:
    nodes = [node for node in nodes if node is not True]
    if False in nodes:
        return False
    return {"allOf": nodes} if nodes[1:] else nodes[0] if nodes else True


def _merged_array(parts: list[Json]) -> Json:
    def item(at: int) -> Any:
        return _all_of(
            [(p.get("prefixItems", [])[at:] or [p.get("items", True)])[0] for p in parts]
        )

    length = max((len(part.get("prefixItems", ())) for part in parts), default=0)
    return {"prefixItems": list(map(item, range(length))), "items": item(length)}


def _merged_object(parts: list[Json]) -> Json:
    """`listed` says that some part names its keys. `additionalProperties` is there if given."""
    parts = [p for p in parts if any(key.endswith(("roperties", "required")) for key in p)]
    required = dict.fromkeys(name for part in parts for name in part.get("required", ()))
    listed = dict.fromkeys(name for part in parts for name in part.get("properties", ()))
    # Which keys a pattern takes out of `additionalProperties` is not worked out here.
    others = [
        True if "patternProperties" in p else p.get("additionalProperties", True) for p in parts
    ]
    shape: Json = {
        "required": required,
        "listed": any(v is not False for p in parts for v in p.get("properties", {}).values()),
        "properties": {
            name: _all_of(
                [p.get("properties", {}).get(name, o) for p, o in zip(parts, others, strict=True)]
            )
            for name in listed | required
        },
        "patternProperties": {
            k: v for p in parts for k, v in p.get("patternProperties", {}).items()
        },
    }
    if stated := [p["additionalProperties"] for p in parts if "additionalProperties" in p]:
        shape["additionalProperties"] = _all_of(stated)
    return shape
