"""Reads tool calls out of the part of a reply that holds them."""

import json
import re
import secrets
from typing import Any

from kvmem_core.chat import schema
from kvmem_core.chat.reply.scanner import Expectation
from kvmem_core.chat.template.syntax import NAME, Fields
from kvmem_core.chat.values import Copier, Json
from kvmem_core.errors import InvalidRequestError
from kvmem_core.types import InvalidToolCall, ToolCall

Call = ToolCall | InvalidToolCall

_DECODER = json.JSONDecoder(strict=False)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


class CallReader:
    """A call in the exact syntax is returned as soon as it closes. Others wait for `finish`."""

    def __init__(self, expectation: Expectation) -> None:
        self._markup = expectation.markup
        self._spell = expectation.markup.vocabulary.spell
        self._syntax = expectation.syntax
        self._spec = expectation.spec
        self._in_headers = expectation.calls_in_headers
        self._names = sorted(self._spec.callable, key=len, reverse=True)
        self._text = ""
        self._lead = self._syntax.open

    def feed(self, text: str) -> list[Call]:
        self._text += text
        close = self._syntax.close or "}"
        calls = []
        if close in self._text[-len(close) - len(text) :]:
            while call := self._take():
                calls.append(call)
        return calls

    def finish(self, *, cut: bool) -> tuple[list[Call], str]:
        """The remaining calls, and any prose that followed the last good one."""
        calls = []
        while call := self._take():
            calls.append(call)
        rest, self._text = self._text.strip(), ""
        trigger = self._syntax.trigger
        if not rest:
            return calls, ""
        if not self._lead:
            rest = self._syntax.open + rest
        elif cut and trigger.startswith(rest) and rest != trigger:
            return calls, ""
        if trigger and not self._in_headers:
            prose, *bodies = rest.split(trigger)
        else:
            prose, bodies = "", [rest]
        for at, body in enumerate(bodies, 1):
            calls += self._salvage(body, cut=cut and at == len(bodies))
        return calls, prose

    def _take(self) -> Call | None:
        syntax, text, lead = self._syntax, self._text.lstrip(), self._lead.lstrip()
        if not text.startswith(lead):
            return None
        for name in self._names:
            if not text.startswith(name, len(lead)):
                continue
            try:
                arguments, rest = self._arguments(name, text[len(lead) :])
            except (ValueError, RecursionError):
                continue
            between = syntax.between
            if between and rest.startswith(between):
                self._lead, self._text = "", rest[len(between) :]
            elif rest.startswith(syntax.close):
                wrapped = between is not None and between.startswith(syntax.close)
                self._lead = (between or "")[len(syntax.close) :] if wrapped else syntax.open
                self._text = rest[len(syntax.close) :]
            else:
                continue
            return self._checked(name, arguments, text[len(lead) : len(text) - len(rest)])
        return None

    def _arguments(self, name: str, text: str) -> tuple[Any, str]:
        """Raises ValueError unless the text starts with this tool's name and whole arguments."""
        head, fields = self._syntax.head(name), self._syntax.fields
        if fields is not None:
            empty = name + fields.empty.replace(NAME, name)
            closers = (self._syntax.close, self._syntax.between or self._syntax.close)
            if text.startswith(tuple(empty + closer for closer in closers)):
                return {}, text[len(empty) :]
        if not text.startswith(head):
            raise ValueError
        text = text[len(head) :]
        if fields is None:
            return _json_prefix(text.lstrip())
        return self._fields(fields, text, self._spec.callable[name])

    def _fields(self, fields: Fields, text: str, root: Json) -> tuple[Json, str]:
        listed = schema.properties(next(iter(schema.alternatives(root, root)), {}))
        opens = fields.opens[1:] if fields.quoted else fields.opens
        key_pattern = re.compile(f"(.+?)({'|'.join(map(re.escape, opens))})")
        arguments = {}
        while True:
            # A listed key may itself hold the text that ends a key.
            known = (key for key in listed if text.startswith(tuple(key + o for o in opens)))
            found = key_pattern.match(text, max(len(next(known, "")) - 1, 0))
            if found is None:
                raise ValueError
            key, text = text[: found.start(2)], text[found.end() :]
            kind = 1 if fields.quoted or found[2] != fields.opens[0] else 0
            if kind:
                value, text = _json_prefix(text)
            else:
                end = text.index(fields.terminator)
                value, text = self._spell(text[:end]), text[end:]
                if fields.opens[0] == fields.opens[1]:
                    value = _typed(value, listed.get(key), root)
            arguments[key] = value
            if not text.startswith(fields.joins[kind]):
                if not text.startswith(fields.ends[kind]):
                    raise ValueError
                return arguments, text[len(fields.ends[kind]) :]
            text = text[len(fields.joins[kind]) :]

    def _salvage(self, marked: str, *, cut: bool) -> list[Call]:
        body = self._spell(marked).strip()
        found: Any = None
        if not cut:
            found = _json_calls(body)
            if found is None and self._syntax is not self._markup.builtin:
                found = self._markup.parse_leniently(body, self._spec.tools)
        entries: list[Any] = found if isinstance(found, list) else [found]
        if entries and all(isinstance(e, dict) and isinstance(e.get("name"), str) for e in entries):
            return [
                self._checked(entry["name"], _given_arguments(entry), body) for entry in entries
            ]
        name = next((name for name in self._names if name in body[: len(name) + 80]), None)
        error = "the reply ended before the call did" if cut else "the call could not be parsed"
        return [InvalidToolCall(_new_id(), name, body, error)]

    def _checked(self, name: str, arguments: Any, raw: str) -> Call:
        name = name.encode(errors="replace").decode()
        try:
            arguments = Copier().data(arguments, "the call")
        except InvalidRequestError as failure:
            return InvalidToolCall(_new_id(), name, self._spell(raw), str(failure))
        if name not in self._spec.callable:
            error: str | None = f"there is no tool named {name!r}"
        elif not isinstance(arguments, dict):
            error = "the arguments are not an object"
        else:
            error = schema.violation(arguments, self._spec.callable[name])
        if error is None:
            return ToolCall(_new_id(), name, arguments)
        return InvalidToolCall(_new_id(), name, json.dumps(arguments, ensure_ascii=False), error)


def _new_id() -> str:
    return "call_" + secrets.token_hex(12)


def _json_prefix(text: str) -> tuple[Any, str]:
    for word, value in _PYTHON_WORDS.items():
        if text.startswith(word):
            return value, text[len(word) :]
    value, end = _DECODER.raw_decode(text)
    return value, text[end:]


def _typed(text: str, parameter: Any, root: Json) -> Any:
    """Where strings have no quotes, only the schema tells `12` from "12"."""
    allowed = {kind for one in schema.alternatives(parameter, root) for kind in schema.types(one)}
    if "number" in allowed:
        allowed.add("integer")
    try:
        value, rest = _json_prefix(text.strip())
    except (ValueError, RecursionError):
        return text
    fits = schema.type_of(value) in allowed - {"string"} or "string" not in allowed
    return value if fits and not rest else text


def _json_calls(body: str) -> Any:
    try:
        return _json_prefix(body)[0]
    except (ValueError, RecursionError):
        return None


def _given_arguments(entry: Json) -> Any:
    arguments = entry.get("arguments", entry.get("parameters", {}))
    return _json_calls(arguments) if isinstance(arguments, str) else arguments
