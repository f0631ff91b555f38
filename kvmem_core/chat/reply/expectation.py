"""What the reply to one prompt may hold."""

from dataclasses import dataclass
from typing import Literal

from kvmem_core.chat.spec import OutputSpec
from kvmem_core.chat.template.markup import Markup
from kvmem_core.chat.template.syntax import Syntax

# "start" lasts until the reply shows what it is, and comes again after reasoning.
Phase = Literal["start", "header", "reasoning", "text", "call"]


@dataclass(frozen=True)
class Expectation:
    """The markup and the calls that a reply may use, and the phase in which it starts."""

    markup: Markup
    spec: OutputSpec
    syntax: Syntax
    phase: Phase
    may_think: bool
    prefilled: bool

    @property
    def calls_in_headers(self) -> bool:
        return self.markup.channels is not None and self.syntax is not self.markup.builtin.syntax
