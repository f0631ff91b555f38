"""The grammar of a reply, in llguidance's markup of Lark."""

import json
import re
from dataclasses import replace
from typing import Any

from kvmem_core.chat import schema
from kvmem_core.chat.reply.scanner import Expectation
from kvmem_core.chat.template.syntax import NAME, Fields
from kvmem_core.chat.values import SURROGATE, Json, dumps

# One optional space and no line breaks: given free whitespace, a small model may write only that.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")
_NOTHING = '""'


def json_rule(value: Json, *, lenient: bool) -> str:
    options = _JSON_OPTIONS | {"lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps(value | {"x-guidance": options})


def parameters_schema(parameters: Json) -> Json:
    narrow = {"type": "object"} | schema.narrowed(parameters)
    for node in schema.walk(narrow):
        if _LOOKS_AROUND.search(str(node.get("pattern"))):
            del node["pattern"]  # pydantic's Decimal has one; the finished call is still checked
    if parameters.get("properties") == {} and not schema.required(parameters):
        narrow.setdefault("additionalProperties", False)
    return narrow


class GrammarBuilder:
    def __init__(self, expectation: Expectation) -> None:
        self._expectation = expectation
        self._tokens = expectation.markup.vocabulary.tokens_by_symbol
        self._lines: list[str] = []
        self._count = 0
        self._known: dict[Any, str] = {}
        self._calls = self._call_list() if expectation.spec.callable else None

    def calls(self) -> str:
        """From the first marker of a call to the end of the turn."""
        return "\n".join([f"start: {self._calls}", *self._lines])

    def openings(self, *, first: bool) -> list[str]:
        """The ways to go on from the start of the reply, or else from the end of reasoning.

        Each is a grammar of its own. In one, the lexer could not tell Llama's calls from JSON.
        """
        expectation = self._expectation
        spec, markup = expectation.spec, expectation.markup
        channels = markup.channels
        if channels is None:
            lead, answer = '(" " | "\\n")~0..2', ""
            free = [markup.think_open] if markup.thinks else []
        else:
            lead = "" if first else self._literal(channels.restart)
            answer = self._literal(channels.answer)
            free = [channels.reasoning]
        if not (first and expectation.may_think):
            free = []
        if channels and not spec.forced:
            free += [channels.answer, channels.aside]
        grammars = [f"start: {lead} ({' | '.join(map(self._literal, free))})"] if free else []
        if spec.schema is not None:
            rule = json_rule(schema.narrowed(spec.schema), lenient=False)
            grammars.append(f"start: {lead} {answer} value\nvalue: {rule}")
        if self._calls and (spec.forced or expectation.calls_in_headers):
            header = "" if expectation.calls_in_headers else answer
            grammars.append("\n".join([f"start: {lead} {header} {self._calls}", *self._lines]))
        return grammars

    def _name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def _rule(self, *options: str, attributes: str = "") -> str:
        if (options, attributes) not in self._known:
            name = self._known[options, attributes] = self._name()
            self._lines.append(f"{name}{attributes}: {' | '.join(options)}")
        return self._known[options, attributes]

    def _literal(self, marked: str) -> str:
        """A character a terminal: the lexer is greedy, and never backs out of a longer one."""
        parts = [f"<[{self._tokens[c]}]>" if c in self._tokens else dumps(c) for c in marked]
        return " ".join(parts) or _NOTHING

    def _json(self, value: Any) -> str:
        """Keywords that llguidance lacks are left to the validation of the finished call."""
        return self._rule(json_rule(value if isinstance(value, dict) else {}, lenient=True))

    def _call_list(self) -> str:
        expectation = self._expectation
        syntax, spec, channels = (
            expectation.syntax,
            expectation.spec,
            expectation.markup.channels,
        )
        schemas = {name: parameters_schema(given) for name, given in spec.callable.items()}
        call = self._rule(*(self._call(name, root) for name, root in schemas.items()))
        more = ""
        if spec.parallel and syntax.between is not None:
            more = f"({self._literal(syntax.between)} {call})*"
        # A model that ends its calls with a line break must not be forced into another call.
        options = [
            f'{self._literal(syntax.open)} {call} {more} {self._literal(syntax.close)} "\\n"?'
        ]
        if channels and channels.usual_call and expectation.calls_in_headers:
            before, after = channels.usual_call
            options += [
                f"{self._literal(before + name + after)} {self._json(root)}"
                for name, root in schemas.items()
            ]
        return self._rule(*options)

    def _call(self, name: str, root: Json) -> str:
        syntax = self._expectation.syntax
        if syntax.fields is None:
            return f"{self._literal(syntax.head(name))} {self._json(root)}"
        fields = replace(syntax.fields, empty=syntax.fields.empty.replace(NAME, name))
        given = {key: value for key, value in root.items() if key != "type"}
        shape = next(iter(schema.alternatives(given, root)), {})
        first = syntax.after_name.replace(NAME, name)
        return f"{self._literal(name)} {self._fields(fields, first, shape, root)}"

    def _fields(self, fields: Fields, first: str, shape: Json, root: Json) -> str:
        """A rule for each key and each thing before it: a string, another value, or nothing."""
        listed, needed = schema.properties(shape), schema.required(shape)
        keys = [*listed, *sorted(needed - listed.keys())]
        tail = len(_string_tail(fields))
        leads = list(map(self._literal, (fields.joins[0][tail:], fields.joins[1], first)))
        rest = list(map(self._literal, (fields.ends[0][tail:], fields.ends[1], fields.empty)))
        if not listed and shape.get("additionalProperties") is not False:
            names = [self._name() for _ in rest]
            values = self._values(fields, shape.get("additionalProperties", {}), root)
            for name, lead, end in zip(names, leads, rest, strict=True):
                options = [f"{lead} /[\\w.-]{{1,64}}/ {value} {names[k]}" for k, value in values]
                self._lines.append(f"{name}: {' | '.join([*options, end])}")
            rest = names
        for key in reversed(sorted(keys, key=str.lower) if fields.sorts else keys):
            values = self._values(fields, listed.get(key, {}), root)
            entries = [f"{self._literal(key)} {value} {rest[kind]}" for kind, value in values]
            if entries:
                entry = self._rule(*entries)
                rest = [
                    self._rule(f"{lead} {entry}", *([] if key in needed else [skip]))
                    for lead, skip in zip(leads, rest, strict=True)
                ]
        return rest[2]

    def _values(self, fields: Fields, value: Any, root: Json) -> list[tuple[int, str]]:
        """Each way to write the value after its key. Kind 0 is a bare string, and 1 any other."""
        options = schema.alternatives(value, root)
        kinds = {kind for option in options for kind in schema.types(option)}
        opens = [self._literal(text) for text in fields.opens]
        values = []
        if "string" in kinds and not fields.quoted:
            values.append((0, f"{opens[0]} {self._string(fields, options)}"))
            kinds.remove("string")
            if fields.opens[0] == fields.opens[1] and _texts(options) is None:
                return values  # free text already covers every other value
            value = {"allOf": [value, {"type": sorted(kinds)}]}
        if fields.nests and kinds & {"array", "object"}:
            values.append((1, f"{opens[1]} {self._nested(fields, options, root)}"))
        elif kinds:
            values.append((1, f"{opens[1]} {self._json(schema.detached(value, root))}"))
        if any(o.get("type") == "boolean" and schema.literals(o) is None for o in options):
            # Templates that print values with `string` have taught the model Python's spelling.
            values.append((1, f"{opens[1]} ({self._literal('True')} | {self._literal('False')})"))
        return values

    def _string(self, fields: Fields, options: list[Json]) -> str:
        """The string, and its terminator as far as the first control token."""
        tail = _string_tail(fields)
        if (texts := _texts(options)) is not None:
            return self._rule(*(self._literal(text + tail) for text in texts))
        if not tail:
            return self._rule("/(?s:.+)/?")
        lazy = "[lazy]" if tail == fields.terminator else ""
        return self._rule(f"/(?s:.*){_regex(tail)}/", attributes=lazy)

    def _nested(
        self, fields: Fields, options: list[Json], root: Json, *, bare: bool = False
    ) -> str:
        """Gemma writes arrays and objects as it writes arguments. Strings only if `bare`."""
        key = (dumps(options), bare)
        if key in self._known:
            return self._known[key]
        name = self._known[key] = self._name()
        quote, forms = self._literal(fields.terminator), []
        for option in options:
            kinds = schema.types(option)
            if bare and "string" in kinds:
                forms.append(f"{quote} {self._string(fields, [option])} {quote}")
            if "array" in kinds:
                items = schema.alternatives(option.get("items", {}), root) or [{}]
                item = self._nested(fields, items, root, bare=True)
                forms.append(f'"[" ({item} ("," {item})*)? "]"')
            if "object" in kinds:
                forms.append(f'{self._fields(replace(fields, empty="{"), "{", option, root)} "}}"')
            if scalars := sorted(kinds - {"string", "array", "object"}):
                forms.append(self._json(schema.detached(option | {"type": scalars}, root)))
        self._lines.append(f"{name}: {' | '.join(forms)}")
        return name


def _texts(options: list[Json]) -> list[str] | None:
    """The strings that are allowed, if they can be listed."""
    choices = [schema.literals(option) for option in options if "string" in schema.types(option)]
    if None in choices:
        return None
    return [text for choice in choices for text in choice or [] if isinstance(text, str)]


def _string_tail(fields: Fields) -> str:
    return "" if fields.quoted else SURROGATE.split(fields.terminator)[0]


def _regex(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)
