"""Rewrites a JSON Schema of any draft into one normal form, and bounds its size.

The normal form is draft 2020-12 with no annotations. Every reference points into one `$defs` at
the root, and none leads back to itself without passing through a property or an item.
"""

import contextlib
import graphlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jsonschema
import referencing
import referencing.jsonschema

from kvmem_core import limits
from kvmem_core.chat.schema import grammars
from kvmem_core.chat.values import Json, describe
from kvmem_core.errors import InvalidRequestError

TYPES = frozenset({"string", "number", "integer", "boolean", "null", "array", "object"})

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties", "dependentSchemas")
_SINGLE = (
    *("not", "if", "then", "else", "items", "contains", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = [
    end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")
]
_KINDS: dict[str, Any] = {
    **dict.fromkeys((*_LISTS, "enum", "required"), list),
    **dict.fromkeys((*_MAPS, "dependentRequired"), dict),
    **dict.fromkeys(_SINGLE, dict | bool),
    **dict.fromkeys((*_BOUNDS, *_COUNTS), int | float),
    **{"pattern": str, "format": str, "uniqueItems": bool, "type": list, "const": object},
    grammars.KEYWORD: str,
}
# Keywords that a draft's validator reads only as part of another.
_PART_OF = {"then": "if", "else": "if", "minContains": "dependentRequired"}
_PART_OF |= {"maxContains": "dependentRequired", "exclusiveMinimum": "minimum"}
_PART_OF |= {"exclusiveMaximum": "maximum"}


@dataclass(frozen=True)
class Schema:
    """A schema as the caller gave it, and in normal form."""

    given: Json
    normal: Json
    whole_floats: bool  # whether 1.0 is an integer, as it is from draft 6 on

    @classmethod
    def parse(cls, given: Json, what: str) -> "Schema":
        """Raises InvalidRequestError, which names `what`, if the schema cannot be applied."""
        try:
            rewriter = _Rewriter(given)
            normal = rewriter.run()
            _check_references(normal["$defs"])
        except ValueError as error:
            raise InvalidRequestError(f"{what} cannot be compiled: {error}") from None
        draft = rewriter.draft
        return cls(given, normal, draft is None or draft.TYPE_CHECKER.is_type(1.0, "integer"))

    def target(self, node: Json) -> Any:
        """Return the subschema that a node's `$ref` points to."""
        return self.normal["$defs"][_name(node)]


def subschemas(node: Any, keywords: tuple[str, ...] = (*_LISTS, *_MAPS, *_SINGLE)) -> Iterator[Any]:
    """Yield a node in normal form and all that nest in it. References are not followed."""
    yield node
    for key, value in node.items() if isinstance(node, dict) else ():
        if key in keywords:
            for child in value.values() if key in _MAPS else value if key in _LISTS else [value]:
                yield from subschemas(child, keywords)


class _Rewriter:
    """With no `$schema`, the keywords of every draft apply."""

    def __init__(self, root: Json) -> None:
        self.draft: Any = None
        dialect = referencing.jsonschema.DRAFT202012
        if isinstance(uri := root.get("$schema"), str):
            address = uri.rstrip("#").partition("://")[2]
            for uri in (f"http://{address}", f"https://{address}"):
                self.draft = jsonschema.validators.validator_for({"$schema": uri}, self.draft)
                dialect = referencing.jsonschema.specification_with(uri, dialect)
        self._dialect = dialect
        # A registry with no way to retrieve, so that nothing is ever fetched.
        self._root = referencing.Registry().resolver_with_root(self._resource(root))
        self._names: dict[int, str] = {}
        self._waiting: list[tuple[str, Any, Any]] = []
        self._count = 0
        self._name_of(root, self._root)

    def run(self) -> Json:
        definitions = {}
        while self._waiting:
            name, node, resolver = self._waiting.pop()
            definitions[name] = self._rewrite(node, resolver)
        return {"$ref": "#/$defs/0", "$defs": definitions}

    def _resource(self, node: Json) -> Any:
        named = all(isinstance(node.get(key, ""), str) for key in ("$id", "id"))
        return (self._dialect if named else referencing.Specification.OPAQUE).create_resource(node)

    def _reference(self, target: Any, resolver: Any) -> Json:
        # Generators often give each subschema an id, and still mean the root by #.
        for base in (resolver, self._root):
            # A search through a malformed schema can raise anything.
            with contextlib.suppress(Exception):
                found = base.lookup(target)
                return {"$ref": f"#/$defs/{self._name_of(found.contents, found.resolver)}"}
        local = isinstance(target, str) and target.startswith("#")
        cause = "it points to nothing" if local else "only references that start with # work"
        raise ValueError(f"it has the $ref {describe(target)}; {cause}")

    def _name_of(self, node: Any, resolver: Any) -> str:
        if id(node) not in self._names:
            self._names[id(node)] = str(len(self._names))
            self._waiting.append((self._names[id(node)], node, resolver))
        return self._names[id(node)]

    def _child(self, node: Any, resolver: Any) -> Any:
        if isinstance(node, dict):
            resolver = resolver.in_subresource(self._resource(node))
        return self._rewrite(node, resolver)

    def _rewrite(self, node: Any, resolver: Any) -> Any:
        self._count += 1
        if self._count > limits.MAX_SUBSCHEMAS:
            raise ValueError(f"it has more than {limits.MAX_SUBSCHEMAS} subschemas")
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            raise ValueError(f"a subschema must be an object, not {describe(node)}")
        node = _modernised(self._of_draft(node))
        normal: Json = {}
        for key, value in node.items():
            if key not in _KINDS or (value is None and key != "const"):
                continue
            if not _well_formed(key, value):
                raise ValueError(f"{key} cannot be {str(value)[:60]}")
            if key in _LISTS:
                value = [self._child(item, resolver) for item in value]
            elif key in _MAPS:
                value = {name: self._child(item, resolver) for name, item in value.items()}
            elif key in _SINGLE:
                value = self._child(value, resolver)
            elif key == grammars.KEYWORD:
                grammars.check(value)
            normal[key] = int(value) if key in _COUNTS else value
        references = [self._reference(node[key], resolver) for key in _REFERENCES if key in node]
        if references[1:]:
            normal["allOf"] = [*normal.get("allOf", []), *references[1:]]
        return (references[0] if references else {}) | normal

    def _of_draft(self, node: Json) -> Json:
        if self.draft is None:
            return node
        known = self.draft.VALIDATORS
        if "$ref" in node and "dependentRequired" not in known:
            return {"$ref": node["$ref"]}  # up to draft 7, its siblings do not count
        return {key: value for key, value in node.items() if _PART_OF.get(key, key) in known}


def _modernised(given: Json) -> Json:
    """Replace the keywords of older drafts by those that mean the same in 2020-12."""
    node = dict(given)
    if isinstance(node.get("type"), str):
        node["type"] = sorted(TYPES) if node["type"] == "any" else [node["type"]]
    if not isinstance(node.get("format", ""), str):
        del node["format"]  # only an annotation
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems")
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(flag), bool):
            node[flag] = node.pop(bound, None) if node[flag] else None
    if isinstance(needs := node.get("dependencies"), dict):
        lists = {k: [v] if isinstance(v, str) else v for k, v in needs.items()}
        node.setdefault("dependentRequired", {k: v for k, v in lists.items() if type(v) is list})
        node.setdefault("dependentSchemas", {k: v for k, v in lists.items() if type(v) is not list})
    # The rest is draft 3.
    if isinstance(node.get("required"), bool):
        del node["required"]
    if isinstance(listed := node.get("properties"), dict):
        flagged = [k for k, v in listed.items() if type(v) is dict and v.get("required") is True]
        node.setdefault("required", flagged or None)
    if isinstance(node.get("divisibleBy"), int | float):
        node.setdefault("multipleOf", node["divisibleBy"])
    if isinstance(base := node.get("extends"), dict | list):
        node.setdefault("allOf", base if isinstance(base, list) else [base])
    if "disallow" in node:
        node.setdefault("not", {"type": node["disallow"]})
    return node


def _well_formed(key: str, value: Any) -> bool:
    if not isinstance(value, _KINDS[key]):
        return False
    if key == "type":
        return all(isinstance(name, str) and name in TYPES for name in value)
    if key == "required":
        return all(isinstance(name, str) for name in value)
    if key == "dependentRequired":
        return all(_well_formed("required", names) for names in value.values())
    if key in (*_BOUNDS, *_COUNTS) and isinstance(value, bool):
        return False
    return value > 0 if key == "multipleOf" else key not in _COUNTS or value >= 0


def _name(node: Json) -> str:
    return node["$ref"].rpartition("/")[2]


def _check_references(definitions: Json) -> None:
    """Refuse references that apply endlessly, or in great numbers, to one and the same value."""
    applied = {name: list(subschemas(node, _SAME_VALUE)) for name, node in definitions.items()}
    targets = {
        name: [_name(node) for node in nodes if isinstance(node, dict) and "$ref" in node]
        for name, nodes in applied.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(targets).static_order())
    except graphlib.CycleError:
        raise ValueError("a $ref leads back to itself, and so describes no value") from None
    size: dict[str, int] = {}
    depth: dict[str, int] = {}
    for name in order:
        size[name] = len(applied[name]) + sum(size[target] for target in targets[name])
        depth[name] = 1 + max((depth[target] for target in targets[name]), default=0)
        if depth[name] > limits.MAX_JSON_DEPTH:
            raise ValueError(f"it has a chain of more than {limits.MAX_JSON_DEPTH} $refs")
        if size[name] > limits.MAX_SUBSCHEMAS:
            raise ValueError(f"its $refs expand to more than {limits.MAX_SUBSCHEMAS} subschemas")
