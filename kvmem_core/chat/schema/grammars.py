"""The schema keyword `x-lark`, which holds a string to a caller's Lark grammar.

The grammar is written again, to become part of a reply's own. llguidance's lexer never backs out
of a lexeme, so it could not tell the end of the string from more text. Unless the grammar is
recursive, the whole of it therefore becomes one lexeme, which needs no such guess.
"""

import functools
import graphlib
import hashlib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import llguidance

from kvmem_core.chat.schema.escaping import escaped, in_json
from kvmem_core.chat.values import describe

KEYWORD = "x-lark"

_MAX_CHARS = 50_000
_MAX_DEFINITIONS = 500  # llguidance recurses once for each definition of a chain

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_TOKEN = re.compile(
    rf"""(?P<space>[ \t\r]+|(?://|\#).*|->[ ]*[a-z_]\w*|\.-?\d+(?=[ ]*:))
    |(?P<range>{_STRING}[ ]*\.\.[ ]*{_STRING})
    |(?P<string>{_STRING}i?)
    |(?P<regex>/(?:[^/\\]|\\.)+/[ims]*)
    |(?P<name>%?[A-Za-z_]\w*(?:[.-][A-Za-z_]\w*)*)
    |(?P<operator>~[ ]*\d+(?:[ ]*\.\.[ ]*\d+)?|\{{[\d, ]+\}}|->|[][()|?*+!:,])
    |(?P<end>\n)
    |(?P<unknown>.{{1,20}})""",
    re.VERBOSE,
)
_FRACTION = r"([0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"([0-9]+[eE][+-]?[0-9]+|{_FRACTION}([eE][+-]?[0-9]+)?)"
# The terminals that `%import common` offers.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _FRACTION,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?({_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": r"\/\/.*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
    "SQL_COMMENT": "--.*",
}
_IGNORED = "%ignore"


class _Token(NamedTuple):
    kind: str
    text: str


class Grammar(NamedTuple):
    """Lark definitions by name. No other grammar uses the same names."""

    start: str
    definitions: dict[str, str]

    @property
    def is_lexeme(self) -> bool:
        return self.start.isupper()

    @property
    def text(self) -> str:
        lines = (f"{name}: {body}" for name, body in self.definitions.items())
        return "\n".join([f"start: {self.start}", *lines])


@functools.lru_cache(64)
def rewritten(source: str, *, as_json: bool) -> Grammar:
    """Return the grammar of the text, or of its spelling in a JSON string."""
    grammar = _Rewriter(source, as_json).run()
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar.text)
    if failed:
        cause = re.sub(r"^at \d+\(\d+\): ", "", messages[0].partition("\n")[0])
        raise ValueError(f"its grammar is not valid: {cause[:200]}")
    return grammar


def check(source: str) -> None:
    """Raise ValueError unless the grammar works in every notation."""
    rewritten(source, as_json=False)
    rewritten(source, as_json=True)


def accepts(source: str, text: str) -> bool:
    """Whether the whole text follows the grammar."""
    grammar = rewritten(source, as_json=False).text
    matcher = llguidance.LLMatcher(_byte_tokenizer(), grammar, log_level=0)
    data = list(text.encode(errors="replace"))
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


@functools.cache
def _byte_tokenizer() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")


class _Rewriter:
    def __init__(self, source: str, as_json: bool) -> None:
        self._given = _definitions(source)
        self._as_json = as_json
        self._prefix = "g" + hashlib.sha256(repr((source, as_json)).encode()).hexdigest()[:12]
        self._recursive = _is_recursive(self._given)
        self._numbers = {name: number for number, name in enumerate(self._given)}
        self._written: dict[str, str] = {}

    def run(self) -> Grammar:
        for name, tokens in self._given.items():
            write = self._in_rule if _is_rule(name) else self._in_terminal
            self._written[self._name(name)] = " ".join(map(write, tokens)) or '""'
        body = self._name("start")
        if _IGNORED in self._given:
            body += f" {self._name(_IGNORED)}*"
        start = self._prefix if self._recursive else self._prefix.upper()
        return Grammar(start, self._written | {start: body})

    def _name(self, given: str) -> str:
        if given not in self._numbers:
            raise ValueError(f"its grammar does not define {describe(given)}")
        name = f"{self._prefix}_{self._numbers[given]}"
        return name if self._recursive and _is_rule(given) else name.upper()

    def _in_terminal(self, token: _Token) -> str:
        if token.kind == "name":
            return self._name(token.text)
        if token.kind == "regex":
            return f"/{in_json(token.text) if self._as_json else token.text}/"
        return token.text

    def _in_rule(self, token: _Token) -> str:
        """What `%ignore` skips becomes the start of each terminal."""
        written = self._in_terminal(token)
        terminal = token.kind == "regex" or (token.kind == "name" and not _is_rule(token.text))
        if not terminal or _IGNORED not in self._given:
            return written
        name = f"{self._prefix}_{hashlib.sha256(written.encode()).hexdigest()[:12]}".upper()
        self._written[name] = f"{self._name(_IGNORED)}* {written}"
        return name


def _is_rule(name: str) -> bool:
    return name != _IGNORED and not name.isupper()


def _is_recursive(definitions: dict[str, list[_Token]]) -> bool:
    uses = {
        name: [token.text for token in tokens if token.kind == "name"]
        for name, tokens in definitions.items()
    }
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        return True
    return False


def _definitions(source: str) -> dict[str, list[_Token]]:
    """Map each name to its expression. All that is ignored counts as one more terminal."""
    if len(source) > _MAX_CHARS:
        raise ValueError(f"its grammar is longer than {_MAX_CHARS} characters")
    definitions: dict[str, list[_Token]] = {}
    for statement in _statements(source):
        words = [token.text for token in statement]
        if words[0] in ("?", "!"):  # these only shape a parse tree
            del statement[0], words[0]
        if words[:1] == [_IGNORED]:
            others = definitions.get(_IGNORED)
            definitions[_IGNORED] = statement[1:]
            if others:
                definitions[_IGNORED] += [_Token("operator", "|"), *others]
        elif words[:1] == ["%import"]:
            definitions |= _imported(words[1:])
        elif words[1:2] == [":"] and words[0] not in definitions:
            definitions[words[0]] = statement[2:]
        else:
            raise ValueError(f"its grammar has a bad or repeated line: {describe(' '.join(words))}")
    if len(definitions) > _MAX_DEFINITIONS:
        raise ValueError(f"its grammar has more than {_MAX_DEFINITIONS} definitions")
    return definitions


def _imported(words: list[str]) -> dict[str, list[_Token]]:
    match words:
        case ["common", "(", *listed, ")"]:
            paths = {name: f"common.{name}" for name in listed if name != ","}
        case [path, "->", name]:
            paths = {name: path}
        case _:
            path = " ".join(words)
            paths = {path.removeprefix("common."): path}
    imported = {}
    for name, path in paths.items():
        pattern = _COMMON.get(path.removeprefix("common."))
        if pattern is None:
            raise ValueError(f"its grammar imports {describe(path)}, which is no common terminal")
        imported[name] = [_Token("regex", pattern)]
    return imported


def _statements(source: str) -> list[list[_Token]]:
    """Split at line breaks. A line that starts with | continues the one before."""
    lines: list[list[_Token]] = [[]]
    for token in _tokens(source):
        if token.kind == "end":
            if lines[-1]:
                lines.append([])
            continue
        if token == ("operator", "|") and not lines[-1] and len(lines) > 1:
            lines.pop()
        lines[-1].append(token)
    return [line for line in lines if line]


def _tokens(source: str) -> Iterator[_Token]:
    """Strings and ranges come as regular expressions, so that all text is escaped one way."""
    for found in _TOKEN.finditer(source):
        kind, text = str(found.lastgroup), found[0]
        if kind == "unknown":
            raise ValueError(f"its grammar has {describe(text)}, which is not supported")
        if kind == "range":
            low, high = map(_literal, re.findall(_STRING, text))
            yield _Token("regex", f"[{low}-{high}]")
        elif kind == "string":
            flags = "i" if text.endswith("i") else ""
            yield _Token("regex", f"(?{flags}:{_literal(text.removesuffix('i'))})")
        elif kind == "regex":
            pattern, _, flags = text[1:].rpartition("/")
            yield _Token("regex", f"(?{flags}:{pattern})")
        elif kind != "space":
            yield _Token(kind, text)


def _literal(quoted: str) -> str:
    try:
        return escaped(json.loads(quoted, strict=False))
    except ValueError:
        raise ValueError(f"its grammar has the malformed string {describe(quoted)}") from None
