"""The grammars of a reply: its calls, its JSON, and the headers before them."""

import functools
from collections.abc import Callable
from typing import Any

from kvmem_core.chat.constraint import scalars
from kvmem_core.chat.constraint.lark import Lark
from kvmem_core.chat.constraint.members import Form
from kvmem_core.chat.constraint.values import Notation, ValueGrammar
from kvmem_core.chat.reply.expectation import Expectation
from kvmem_core.chat.schema.escaping import escaped
from kvmem_core.chat.schema.grammars import KEYWORD, Grammar, rewritten
from kvmem_core.chat.schema.normal import Schema
from kvmem_core.chat.template.syntax import NAME, Fields, loosely
from kvmem_core.chat.values import SURROGATE, Json
from kvmem_core.errors import InvalidRequestError

_ANY_OBJECT = Schema.parse({"type": "object"}, "")


class Grammars:
    """Writes each grammar as a list of Lark texts, all of which a token must suit.

    With `plain`, only the outermost type is enforced: that is for schemas that are too large.
    """

    def __init__(self, expectation: Expectation, *, plain: bool) -> None:
        self._expectation = expectation
        self._tokens = expectation.markup.vocabulary.tokens_by_symbol
        spec = expectation.spec
        self._calls: list[tuple[Lark, str]] = []
        self._json: list[tuple[Lark, str]] = []
        if spec.callable:
            tools = dict.fromkeys(spec.callable, _ANY_OBJECT) if plain else spec.callable
            self._calls = self._in_parts(lambda lark: _Calls(lark, expectation).rule(tools))
        if spec.schema is not None:
            schema = _only_type(spec.schema) if plain else spec.schema
            self._json = self._in_parts(lambda lark: _answer(lark, schema))

    def calls(self) -> list[str]:
        """From the first marker of a call to the end of the turn."""
        return [lark.text(rule) for lark, rule in self._calls]

    def openings(self, *, first: bool) -> list[list[str]]:
        """The ways to go on from the start of the reply, or else from the end of reasoning.

        Each is a grammar of its own. In one, the lexer could not tell Llama's calls from JSON.
        """
        expectation, lark = self._expectation, Lark(self._tokens, 0)
        spec, markup = expectation.spec, expectation.markup
        channels = markup.channels
        if channels is None:
            lead, answer = '(" " | "\\n")~0..2', ""
            free = [markup.think_open] if markup.thinks else []
        else:
            lead = "" if first else lark.literal(channels.restart)
            answer = lark.literal(channels.answer)
            free = [channels.reasoning]
        if not (first and expectation.may_think):
            free = []
        if channels and not spec.forced:
            free += [channels.answer, channels.aside]
        grammars = [[lark.text(f"{lead} ({' | '.join(map(lark.literal, free))})")]] if free else []
        if self._json:
            grammars.append([part.text(f"{lead} {answer} {rule}") for part, rule in self._json])
        if self._calls and (spec.forced or expectation.calls_in_headers):
            header = "" if expectation.calls_in_headers else answer
            grammars.append([part.text(f"{lead} {header} {rule}") for part, rule in self._calls])
        return grammars

    def _in_parts(self, write: Callable[[Lark], str]) -> list[tuple[Lark, str]]:
        parts: list[tuple[Lark, str]] = []
        while not parts or len(parts) < parts[0][0].parts:
            lark = Lark(self._tokens, len(parts))
            parts.append((lark, write(lark)))
        return parts


def _only_type(schema: Schema) -> Schema:
    return Schema.parse({"type": schema.target(schema.normal).get("type")}, "")


def _answer(lark: Lark, schema: Schema) -> str:
    rule = ValueGrammar(lark, schema, Notation()).value(schema.normal)
    if rule is None:
        raise _unsatisfiable("the schema in response_format")
    return rule


def _unsatisfiable(what: str) -> InvalidRequestError:
    return InvalidRequestError(f"{what} cannot be compiled: it is unsatisfiable, as no value fits")


class _Calls:
    """Writes the rules for a turn's calls, in the model's syntax."""

    def __init__(self, lark: Lark, expectation: Expectation) -> None:
        self._lark = lark
        self._expectation = expectation
        self._syntax = expectation.syntax
        self._notation = Notation(any_order=True, indents=True)
        if fields := self._syntax.fields:
            quote = fields.terminator if fields.nests else ""
            self._notation = Notation(True, not (fields.quoted or quote), fields.quoted, quote)

    def rule(self, tools: dict[str, Schema]) -> str:
        lark, syntax, expectation = self._lark, self._syntax, self._expectation
        literal, channels = lark.literal, expectation.markup.channels
        arguments = {name: self._arguments(name, schema) for name, schema in tools.items()}
        heads = (name if syntax.fields else syntax.head(name) for name in tools)
        call = lark.rule(
            *(f"{literal(h)} {a}" for h, a in zip(heads, arguments.values(), strict=True))
        )
        loose = functools.partial(literal, optional_space=syntax.optional_tags)
        close, between = loose(syntax.close), loose(syntax.between or "")
        if syntax.optional_tags and syntax.between is not None:
            # SmolLM3 often leaves them out. Forced to write one, it may drop its next call.
            close = f"({close} | {literal(syntax.inner_close)})"
            reopen = loose(syntax.between[len(syntax.close) :])
            between = f'{close} ({reopen} | "\\n"~1..2 {literal(syntax.inner_open)})'
        more = f"({between} {call})*" * (expectation.spec.parallel and syntax.between is not None)
        # A model that ends its calls with a line break must not be forced into another call.
        options = [f'{loose(syntax.open)} {call} {more} {close} "\\n"?']
        if channels and channels.call_channels and expectation.calls_in_headers:
            channel = lark.rule(*map(literal, channels.call_channels))
            body = f"{lark.rule(*map(literal, channels.call_types))} {literal(channels.body)}"
            for name, rule in arguments.items():
                to = literal(syntax.open + name)
                options.append(f"({channel} {to} | {to} {channel}) {body} {rule}")
        return lark.rule(*options)

    def _arguments(self, name: str, schema: Schema) -> str:
        values, syntax = ValueGrammar(self._lark, schema, self._notation), self._syntax
        ways: list[str | None] = []
        for shape in values.shapes(schema.normal):
            if "object" not in shape["type"]:
                continue
            shape["listed"] |= schema.given.get("properties") == {}  # a tool with no arguments
            if (fields := syntax.fields) is None:
                ways.append(values.object(shape))
                continue
            filled = values.members(shape, lambda n: self._forms(fields, values, n), bare_keys=True)
            for members in filled or ():
                lead = (syntax.after_name if members else fields.empty).replace(NAME, name)
                ways.append(f"{self._literal(lead)} {members or ''}")
        if not any(ways):
            raise _unsatisfiable(f"the parameters of tool {name!r}")
        return self._lark.rule(*filter(None, ways))

    def _literal(self, marked: str) -> str:
        fields = self._syntax.fields
        return self._lark.literal(marked, optional_space=bool(fields and fields.tagged))

    def _forms(self, fields: Fields, values: ValueGrammar, node: Any) -> list[Form]:
        """Each way to write a value after its key: as a raw string, or as any other value."""
        literal, shapes, forms = self._literal, values.shapes(node), []
        only_string = [shape["type"] for shape in shapes] == [{"string"}]
        if not fields.quoted and only_string and KEYWORD in shapes[0]:
            return self._text_of(fields, rewritten(shapes[0][KEYWORD], as_json=False))
        if not fields.quoted:
            strings = [scalars.choices(shape) for shape in shapes if "string" in shape["type"]]
            if None in strings:
                forms += self._free_text(fields)
                if fields.opens[0] == fields.opens[1]:
                    return forms  # free text covers every other value
            elif strings:
                texts = (v for listed in strings for v in listed or () if isinstance(v, str))
                choice = self._lark.rule(*map(self._lark.literal, texts))
                value = f"{literal(fields.opens[0])} {choice}"
                forms.append(self._form(value, fields.joins[0], fields.ends[0]))
            shapes = list(map(_without_strings, shapes))
        rules = [values.union(shapes)]
        if any(shape["type"] == {"boolean"} and "enum" not in shape for shape in shapes):
            # Templates that print values with `string` have taught the model Python's spelling.
            rules.append(self._lark.rule(literal("True"), literal("False")))
        for rule in filter(None, rules):
            value = f"{literal(fields.opens[1])} {rule}"
            forms.append(self._form(value, fields.joins[1], fields.ends[1]))
        return forms

    def _form(self, value: str, join: str, end: str) -> Form:
        return Form(f"{value} {self._literal(join)}", f"{value} {self._literal(end)}")

    def _free_text(self, fields: Fields) -> list[Form]:
        """Any text, up to the first closer. The lexer stops as soon as one lazy lexeme matches."""
        lark, join, end = self._lark, fields.joins[0], fields.ends[0]
        opening = lark.literal(fields.opens[0].rstrip() if fields.tagged else fields.opens[0])

        def until(closer: str, attributes: str = "[lazy]") -> str:
            return f"{opening} {lark.rule(f'/(?s:.*){closer}/', attributes=attributes)}"

        tail = SURROGATE.split(fields.terminator)[0]
        if not tail:
            text = f"{opening} {lark.rule('/(?s:.+)/?')}"
        else:
            text = until(escaped(tail), "[lazy]" if tail == fields.terminator else "")
        forms = [self._form(text, join[len(tail) :], end[len(tail) :])]
        if fields.tagged:
            # A closer that lacks its line breaks is known as one only by the whole tag after it.
            forms.append(Form(until(loosely(join, escaped)), until(loosely(end, escaped)), True))
        return forms

    def _text_of(self, fields: Fields, grammar: Grammar) -> list[Form]:
        """Text that follows a caller's grammar, up to the first closer."""
        lark, join, end = self._lark, fields.joins[0], fields.ends[0]
        opening = lark.literal(fields.opens[0])
        text = lark.include(grammar)
        tail = SURROGATE.split(fields.terminator)[0]
        if not tail or not grammar.is_lexeme:
            return [self._form(f"{opening} {text}", join, end)]
        attributes = "[lazy]" if tail == fields.terminator else ""
        closed = lark.rule(f"{text} /{escaped(tail)}/", attributes=attributes)
        forms = [self._form(f"{opening} {closed}", join[len(tail) :], end[len(tail) :])]

        def loosely_closed(tags: str) -> str:
            # The reader would take a last line break for the closer's own.
            lexeme = rf"({text} & ~/(?s:.*)\n/) /{loosely(tags, escaped)}/"
            return f"{opening} {lark.rule(lexeme, attributes='[lazy]')}"

        if fields.tagged:
            forms.append(Form(loosely_closed(join), loosely_closed(end)))
        return forms


def _without_strings(shape: Json) -> Json:
    rest = shape | {"type": shape["type"] - {"string"}}
    if "enum" in shape:
        rest["enum"] = [value for value in shape["enum"] if not isinstance(value, str)]
    return rest
