"""The grammar of the values that a schema allows, in JSON or in a model's own notation.

llguidance is given only scalars. It would fix the order of keys, refuse what it cannot enforce
exactly, and follow references until its stack overflows.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvmem_core.chat.constraint import scalars
from kvmem_core.chat.constraint.lark import Lark
from kvmem_core.chat.constraint.members import Form, Member, in_any_order, in_order
from kvmem_core.chat.schema import grammars
from kvmem_core.chat.schema.alternatives import alternatives
from kvmem_core.chat.schema.normal import Schema
from kvmem_core.chat.values import Json, dumps

_MAX_DEPTH = 24  # below it, any value may be written
_MAX_ITEMS = 1000
_MAX_AMBIGUITY = 100  # alternatives that start with a bracket. A step's time grows with the cube.
_PYTHON_STRING = r"/'([^'\\]|\\[^\n])*'/"
_BARE_KEY = r"/[\w.-]{1,64}/"
_WORDS = {"boolean": (True, False), "null": (None,)}


@dataclass(frozen=True)
class Notation:
    """How values are written, where that differs from JSON on one line in the schema's order."""

    any_order: bool = False
    indents: bool = False
    python: bool = False  # single quotes, True, False and None are allowed too
    quote: str = ""  # a control token that encloses raw strings. Keys are then bare.


class ValueGrammar:
    """Writes rules for the subschemas of one schema. None stands for one that no value fits."""

    def __init__(self, lark: Lark, schema: Schema, notation: Notation) -> None:
        self._lark = lark
        self._schema = schema
        self._notation = notation
        self._known: dict[str, str | None] = {}
        self._depth = 0
        # Bounded: given free whitespace, a small model may write only that.
        self._space = r"/ |\n[ \t]{0,16}/?" if notation.indents else '" "?'
        self._padding = self._space if notation.indents else ""

    def shapes(self, node: Any) -> list[Json]:
        return alternatives(node, self._schema, self._lark.deadline)

    def value(self, node: Any) -> str | None:
        """Return the name of the rule for a subschema."""
        if node == {} or self._depth >= _MAX_DEPTH:
            node = True
        key = json.dumps(node, default=sorted)
        if key not in self._known:
            shapes = self.shapes(node)
            if not any(shape["type"] & {"array", "object"} for shape in shapes):
                self._known[key] = self.union(shapes)
                return self._known[key]
            name = self._known[key] = self._lark.name()  # first, since it may contain itself
            self._depth += 1
            rule = self.union(shapes)
            self._depth -= 1
            self._lark.define(name, rule or '"null"')
            self._known[key] = rule and name
        return self._known[key]

    def union(self, shapes: list[Json]) -> str | None:
        """Return the name of a rule for any of the alternatives."""
        if sum(bool(shape["type"] & {"array", "object"}) for shape in shapes) > _MAX_AMBIGUITY:
            shapes = self.shapes({"type": frozenset().union(*(s["type"] for s in shapes))})
        bodies = dict.fromkeys(body for shape in shapes for body in self._bodies(shape) if body)
        return self._lark.rule(*map(self._lark.rule, bodies)) if bodies else None

    def members(
        self, shape: Json, forms: Callable[[Any], list[Form]], *, bare_keys: bool
    ) -> list[str | None] | None:
        """Return the ways to fill an object: a rule for its members, and None if it may be empty.

        `forms` gives the ways to write what follows a key. An object that lists its keys is closed
        to others unless it says otherwise: left open, small models invent keys without end.
        """
        required, most = shape["required"], shape.get("maxProperties", float("inf"))
        members, spellings = [], []
        for name, node in shape["properties"].items():
            written = [dumps(text) for text in self._spellings(name, bare_keys)]
            spellings += written
            if (name in required or most > len(required)) and (ways := forms(node)):
                members.append(Member(name, f"({' | '.join(written)})", tuple(ways)))
            elif name in required:
                return None
        for key, node in self._other_keys(shape, bare_keys) if most > len(required) else ():
            if spellings and not key.startswith("%json"):
                key = self._lark.terminal(f"{key} & ~({' | '.join(spellings)})")
            if ways := forms(node):
                members.append(Member(None, self._lark.rule(key), tuple(ways)))
        counted = shape.keys() & {"minProperties", "maxProperties"}
        arrange = in_any_order if self._notation.any_order or counted else in_order
        filled: list[str | None] = [arrange(self._lark, members, shape)] if members else []
        return filled + [None] * (not required and not shape.get("minProperties"))

    def _spellings(self, name: str, bare: bool) -> list[str]:
        if bare and name:
            return [name]
        return [dumps(name), repr(name)] if self._notation.python else [dumps(name)]

    def _other_keys(self, shape: Json, bare: bool) -> list[tuple[str, Any]]:
        """Return an expression for keys that are not listed, with the schema of their values."""
        patterned = shape["patternProperties"]
        closed = shape["listed"] and shape.get("minProperties", 0) <= len(shape["properties"])
        rest = shape.get("additionalProperties", not closed and not patterned)
        if bare:
            return [(_BARE_KEY, {"anyOf": [rest, *patterned.values()]} if patterned else rest)]
        names = next(iter(self.shapes(shape.get("propertyNames", True))), {})
        listed = scalars.choices(names)
        keys = [(scalars.string({"pattern": pattern}), node) for pattern, node in patterned.items()]
        keys.append((scalars.constants(listed) if listed else scalars.string(names), rest))
        if self._notation.python:
            keys.append((_PYTHON_STRING, rest))
        return [(key, node) for key, node in keys if key and node is not False]

    def _bodies(self, shape: Json) -> list[str | None]:
        kinds, notation, listed = shape["type"], self._notation, scalars.choices(shape)
        if listed is not None and not (notation.quote and kinds & {"array", "object"}):
            return self._constants(listed)
        bodies = self._constants(
            [word for kind in _WORDS if kind in kinds for word in _WORDS[kind]]
        )
        if kinds & {"number", "integer"}:
            bodies.append(scalars.number(shape))
        if "string" in kinds and grammars.KEYWORD in shape:
            bodies.append(self._string_of(shape[grammars.KEYWORD]))
        elif "string" in kinds and notation.quote:
            quote = self._lark.literal(notation.quote)
            bodies.append(f"{quote} /(?s:.+)/? {quote}")
        elif "string" in kinds:
            bodies += [scalars.string(shape), _PYTHON_STRING if notation.python else None]
        if "array" in kinds:
            bodies.append(self._array(shape))
        if "object" in kinds:
            bodies.append(self.object(shape))
        return bodies

    def _string_of(self, source: str) -> str:
        """Return a rule's body for a string that follows a caller's grammar."""
        lark, quote = self._lark, self._notation.quote
        grammar = grammars.rewritten(source, as_json=not quote)
        mark = lark.literal(quote or '"')
        body = f"{mark} {lark.include(grammar)} {mark}"
        return lark.terminal(body) if grammar.is_lexeme and not quote else body

    def _constants(self, values: list[Any]) -> list[str | None]:
        bodies: list[str | None] = []
        if quote := self._notation.quote:
            literal = self._lark.literal
            bodies += [literal(quote + v + quote) for v in values if isinstance(v, str)]
            values = [value for value in values if not isinstance(value, str)]
        if self._notation.python and values:
            bodies.append(self._lark.terminal(" | ".join(dumps(repr(v)) for v in values)))
        return [*bodies, scalars.constants(values) if values else None]

    def _array(self, shape: Json) -> str | None:
        least, most = shape.get("minItems", 0), shape.get("maxItems", float("inf"))
        first: list[str] = []
        for node in shape["prefixItems"][:_MAX_DEPTH]:
            if len(first) >= most or not (rule := self.value(node)):
                most = min(most, len(first))
                break
            first.append(rule)
        skipped = len(shape["prefixItems"]) > len(first)
        item = self.value(skipped or shape["items"]) if most > len(first) else None
        if least > (most if item else len(first)):
            return None
        if item and not first:
            first = [item]
        comma, rest = f'"," {self._space}', ""
        if item and most > len(first):
            low = min(max(least - len(first), 0), _MAX_ITEMS)
            rest = f"({comma} {item}){{{low},{most - len(first) if most <= _MAX_ITEMS else ''}}}"
        for at in reversed(range(len(first))):
            rest = f"({comma if at else self._padding} {first[at]} {rest})" + "?" * (at >= least)
            rest = self._lark.rule(rest)
        return f'"[" {rest} {self._padding} "]"'

    def object(self, shape: Json) -> str | None:
        """Return a rule's body for an object in braces."""
        close = f'{self._padding} "}}"'

        def forms(node: Any) -> list[Form]:
            rule = self.value(node)
            value = f'":" " "? {rule}'
            return [Form(f'{value} "," {self._space}', f"{value} {close}")] if rule else []

        ways = self.members(shape, forms, bare_keys=bool(self._notation.quote))
        if not ways:
            return None
        insides = (f"{self._padding} {way}" if way else close for way in ways)
        return self._lark.rule(*('"{" ' + inside for inside in insides))
