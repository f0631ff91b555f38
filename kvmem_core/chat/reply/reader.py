"""Reads calls in a given syntax as their text arrives, with their arguments as JSON text."""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

import regex

from kvmem_core.chat.reply.cursor import Cursor, Mismatch, Reading
from kvmem_core.chat.reply.expectation import Expectation
from kvmem_core.chat.schema.alternatives import alternatives, type_of
from kvmem_core.chat.schema.normal import TYPES, Schema
from kvmem_core.chat.template.syntax import NAME, Fields, Syntax, loosely
from kvmem_core.chat.values import Json, dumps
from kvmem_core.chat.work_time import work_time

_LOOKUP_SECONDS = 0.1
_ENVELOPE = {"type", "id", "name", "arguments", "parameters"}
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


@dataclass
class RawCall:
    """A call that has not been validated. `arguments` is JSON text, whole once it is `done`."""

    name: str
    arguments: str = ""
    done: bool = False

    def write(self, text: str) -> None:
        self.arguments += text


class Reader:
    """Fills `calls`. It stays `alive` for as long as all its text is, or may become, calls."""

    def __init__(self, expectation: Expectation) -> None:
        self.calls: list[RawCall] = []
        self.alive = True
        self.cursor = Cursor(expectation.markup.vocabulary.spell)
        self._tools = expectation.spec.callable
        self._reading = self._read()

    def feed(self, text: str, *, last: bool = False) -> bool:
        """Return `alive`. After the `last` text, that means that every call is whole."""
        self.cursor.text += text
        self.cursor.closed = last
        try:
            next(self._reading, None)
        except Mismatch:
            self.alive = False
        return self.alive

    def _read(self) -> Reading[None]:
        raise NotImplementedError


class JsonReader(Reader):
    """Reads calls to declared tools that are JSON objects or Python dicts, in any envelope."""

    def _read(self) -> Reading[None]:
        cursor = self.cursor
        while True:
            start = cursor.at
            yield from cursor.choose(["{", "[{"])
            names = (f'"name":"{name}"' for name in self._tools)
            keys = ('"type":"function"', '"function":', '"arguments":', '"parameters":')
            starts = [*names, *keys]
            yield from cursor.choose(starts + [text.replace('"', "'") for text in starts])
            cursor.at, whole = start, RawCall("")
            yield from cursor.value(whole.write)
            calls = json_calls(loads(whole.arguments), strict=True)
            if not calls or any(call.name not in self._tools for call in calls):
                raise Mismatch
            self.calls += calls
            yield from cursor.choose(["", ";"])
            if (yield from cursor.at_end()):
                return


class SyntaxReader(Reader):
    """Reads calls in one syntax. `bare_open` and `bare_close` let an outer tag be missing."""

    def __init__(
        self, expectation: Expectation, syntax: Syntax, *, bare_open: bool, bare_close: bool
    ) -> None:
        super().__init__(expectation)
        self.unread, self.inside = 0, False  # the end of the last call, and if its block goes on
        self._syntax = syntax
        self._opens = [syntax.open]
        if bare_open and syntax.inner_open:
            self._opens.append(syntax.inner_open)
        if bare_open and syntax.optional_tags:
            # SmolLM3 can hardly tell its closing tag from its opening one.
            self._opens.append(syntax.close.removeprefix(syntax.inner_close) + syntax.inner_open)
        self._closers = [syntax.close, *[syntax.inner_close] * bare_close]
        if syntax.between is not None and not syntax.between.startswith(syntax.close):
            self._closers.insert(0, syntax.between)
        elif syntax.between is not None:
            self._opens.append(syntax.between[len(syntax.close) :])
        self._deadline = _LOOKUP_SECONDS

    def _read(self) -> Reading[None]:
        cursor, syntax = self.cursor, self._syntax
        while True:
            if not self.inside:
                yield from cursor.choose(self._opens)
            closer = yield from self._call()
            self.calls[-1].done = True
            self.unread, self.inside = cursor.at, closer == syntax.between != syntax.close
            if (yield from cursor.at_end()):
                return

    def _call(self) -> Reading[str]:
        """Read one call, and return what closed it."""
        cursor, fields = self.cursor, self._syntax.fields
        heads: dict[str, tuple[str, str | None]] = {}
        for name in self._tools:
            heads[self._syntax.head(name)] = name, None
            for closer in self._closers if fields else ():
                assert fields is not None
                heads[name + fields.empty.replace(NAME, name) + closer] = name, closer
        name, closed = heads[(yield from cursor.choose(heads))]
        self.calls.append(call := RawCall(name))
        if closed is not None:
            call.write("{}")
            return closed
        if fields is None:
            yield from cursor.value(call.write)
        else:
            yield from self._fields(fields, call, self._tools[name])
        return (yield from cursor.choose(self._closers))

    def _fields(self, fields: Fields, call: RawCall, schema: Schema) -> Reading[None]:
        cursor, shapes = self.cursor, self._shapes(schema.normal, schema)
        listed = {key for shape in shapes for key in shape.get("properties", ())}
        while True:
            key, kind = yield from self._key(fields, listed)
            call.write((", " if call.arguments else "{") + dumps(key) + ": ")
            if kind:
                yield from cursor.value(call.write, fields.terminator if fields.nests else "")
            else:
                types = frozenset(["string"])
                if fields.opens[0] == fields.opens[1]:
                    nodes = [_property(shape, key) for shape in shapes if "object" in shape["type"]]
                    found = self._shapes({"anyOf": nodes}, schema)
                    types = frozenset().union(*(shape["type"] for shape in found))
                yield from self._text(fields, _RawValue(call, types, fields.opens[0]))
            join, end = fields.joins[kind], fields.ends[kind]
            if (yield from cursor.choose([end, join])) == end:
                call.write("}")
                return

    def _key(self, fields: Fields, listed: set[str]) -> Reading[tuple[str, int]]:
        """Return the key, and 0 if a raw string follows it or else 1."""
        cursor = self.cursor
        kinds = {fields.opens[1]: 1} | ({} if fields.quoted else {fields.opens[0]: 0})
        # A listed key may itself hold the text that ends a key.
        known = {key + opening: (key, kind) for key in listed for opening, kind in kinds.items()}
        with contextlib.suppress(Mismatch):
            return known[(yield from cursor.choose(known))]
        pieces: list[str] = []
        openings = "|".join(regex.escape(opening.rstrip()) for opening in kinds)
        yield from cursor.until(regex.compile(openings), pieces.append)
        return "".join(pieces).strip(), kinds[(yield from cursor.choose(kinds))]

    def _text(self, fields: Fields, value: "_RawValue") -> Reading[None]:
        closer = regex.escape(fields.terminator)
        if fields.tagged:
            either = "|".join(loosely(t, regex.escape) for t in (fields.joins[0], fields.ends[0]))
            closer = r"\n?" * fields.terminator.startswith("\n") + f"(?:{either})"
        yield from self.cursor.until(regex.compile(closer), value.write)
        value.end()

    def _shapes(self, node: Any, schema: Schema) -> list[Json]:
        try:
            return alternatives(node, schema, work_time() + self._deadline)
        except TimeoutError:
            self._deadline = 0  # this runs on the worker, so it is not tried again
            return [{"type": TYPES}]


class _RawValue:
    """A value with no quotes, where only the schema tells `12` from "12".

    It is written out as a string as soon as it can be nothing else.
    """

    def __init__(self, call: RawCall, types: frozenset[str], opening: str) -> None:
        self._call = call
        self._types = types
        self._padding = opening[len(opening.rstrip()) :]
        self._held: str | None = ""

    def write(self, text: str) -> None:
        if text:
            text, self._padding = text.removeprefix(self._padding), ""
        if self._held is not None:
            text = self._held = self._held + text
            prose = re.match(r"\s*[^\s[{\d-].{5}", text, re.DOTALL) and len(text.strip()) > 5
            if self._types != {"string"} and not ("string" in self._types and prose):
                return
            self._held = None
            self._call.write('"')
        self._call.write(dumps(text)[1:-1])

    def end(self) -> None:
        self._call.write('"' if self._held is None else dumps(self._typed(self._held)))

    def _typed(self, text: str) -> Any:
        if text.strip() in ("null", *_PYTHON_WORDS):
            value = _PYTHON_WORDS.get(text.strip())
        elif (value := loads(text)) is None:
            return text
        fits = type_of(value) in self._types - {"string"} or "string" not in self._types
        return value if fits else text


def _property(shape: Json, key: str) -> Any:
    other = True if shape.get("patternProperties") else shape.get("additionalProperties", True)
    return shape.get("properties", {}).get(key, other)


def loads(text: str) -> Any:
    """Return the value of JSON text, or None if it has none or gives one key two values."""
    try:
        return json.loads(text, strict=False, object_pairs_hook=_unambiguous)
    except (ValueError, RecursionError):
        return None


def _unambiguous(pairs: list[tuple[str, Any]]) -> Json:
    value = dict(pairs)
    if len(value) < len(pairs) and any(value[key] != item for key, item in pairs):
        raise ValueError("a key has two values")
    return value


def json_calls(value: Any, *, strict: bool = False) -> list[RawCall]:
    """Return the calls that a JSON value stands for. With `strict`, it may hold nothing else."""
    calls = []
    for entry in value if isinstance(value, list) else [value]:
        if isinstance(entry, dict) and isinstance(entry.get("function"), dict):
            entry = entry["function"]
        if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
            return []
        arguments = entry.get("arguments", entry.get("parameters"))
        if strict and (arguments is None or entry.keys() - _ENVELOPE):
            return []
        if not isinstance(arguments, str):
            arguments = json.dumps({} if arguments is None else arguments, default=repr)
        calls.append(RawCall(entry["name"], arguments, done=True))
    return calls
