"""Collects the rules of one grammar, in llguidance's dialect of Lark."""

from collections.abc import Hashable

from kvmem_core.chat.schema.grammars import Grammar
from kvmem_core.chat.values import dumps
from kvmem_core.chat.work_time import work_time

_MAX_RULES = 20_000
_SECONDS = 2.0


class Lark:
    """Raises TimeoutError once the grammar has cost too many rules or too much CPU time.

    A grammar tracks a limited number of an object's keys. For more, it is built once for each
    `part` below `parts`, and a token must suit them all.
    """

    def __init__(self, tokens_by_symbol: dict[str, int], part: int) -> None:
        self.part, self.parts = part, 1
        self.deadline = work_time() + _SECONDS
        self._tokens = tokens_by_symbol
        self._lines: list[str] = []
        self._known: dict[Hashable, str] = {}
        self._count = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def name(self) -> str:
        """Return a new name, to be defined later."""
        self._count += 1
        if self._count > _MAX_RULES or work_time() > self.deadline:
            raise TimeoutError
        return f"r{self._count}"

    def define(self, name: str, *options: str) -> None:
        self._lines.append(f"{name}: " + "\n | ".join(options))

    def rule(self, *options: str, attributes: str = "") -> str:
        """Return the name of a rule for any of the options."""
        if (options, attributes) not in self._known:
            name = self._known[options, attributes] = self.name()
            self.define(name + attributes, *options)
        return self._known[options, attributes]

    def terminal(self, expression: str) -> str:
        """Return the name of one lexeme. Only there do `&` and `~` work."""
        if expression not in self._known:
            name = self._known[expression] = self.name().upper()
            self.define(name, expression)
        return self._known[expression]

    def include(self, grammar: Grammar) -> str:
        """Add a caller's grammar, and return the name of its start."""
        if grammar.start not in self._known:
            self._known[grammar.start] = grammar.start
            for name, body in grammar.definitions.items():
                self.define(name, body)
        return grammar.start

    def literal(self, marked: str, *, optional_space: bool = False) -> str:
        """Return marked text, a character a lexeme: the lexer never backs out of a longer one."""
        return (
            " ".join(
                f"<[{self._tokens[c]}]>"
                if c in self._tokens
                else dumps(c) + "?" * (optional_space and c == "\n")
                for c in marked
            )
            or '""'
        )
