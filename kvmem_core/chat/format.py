"""Messages to tokens and tokens to replies, for one model."""

import logging
import threading
from dataclasses import replace
from typing import Any

from kvmem_core.chat.compiler import Compiler
from kvmem_core.chat.demand import Demand
from kvmem_core.chat.dialect import Dialect
from kvmem_core.chat.encoder import Encoder
from kvmem_core.chat.grammar import Constraint
from kvmem_core.chat.layout import Layout
from kvmem_core.chat.messages import call_entry, clean_messages
from kvmem_core.chat.parser import ReplyParser
from kvmem_core.chat.prompt import History, Prompt
from kvmem_core.chat.renderer import Renderer
from kvmem_core.chat.scanner import Expectation, Phase
from kvmem_core.chat.template import PLAIN_STOP, Template, say
from kvmem_core.chat.values import Copier, Json, dumps
from kvmem_core.chat.vocabulary import Vocabulary
from kvmem_core.errors import ContextLengthError, InvalidRequestError
from kvmem_core.options import Messages, Options

log = logging.getLogger("kvmem")


class ChatFormat:
    """Safe from any thread. `vocab_size` is the width of the logits, which may be padded."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._width = vocab_size
        self._template = Template(tokenizer)
        self._vocabulary = Vocabulary(tokenizer, self._template.source)
        self._encoder = Encoder(tokenizer, self._vocabulary)
        self._dialect = dialect = Dialect(tokenizer, self._template, self._vocabulary)
        self._layout = Layout(dialect, self._template.habits, dialect.native, self._encoder.escape)
        self._compiler: Compiler | None = None
        self._compiler_lock = threading.Lock()

    def prompt(self, messages: Messages, options: Options, context: int | None = None) -> Prompt:
        copier = Copier()
        clean = clean_messages(messages, copier)
        demand = Demand.parse(options, copier)
        options = _detached(options, demand, copier)
        last = clean[-1]
        # JSON or a forced call cannot go on from prose, so they start a turn of their own.
        prefilled = last["role"] == "assistant" and "tool_calls" not in last and not demand.forced
        continues = prefilled and bool(last["content"])
        shown = clean[:-1] if prefilled and not continues and len(clean) > 1 else clean
        renderer, text = self._render(shown, demand, options.reasoning, continues)
        phase: Phase = "text"
        if not continues:
            text, phase = self._open_turn(text, options.reasoning)
        native = renderer.layout.native
        expectation = Expectation(
            self._dialect,
            demand,
            native.syntax if native else self._dialect.builtin,
            phase,
            may_think=options.reasoning is not False and not self._has_thought(text),
            prefilled=prefilled,
        )
        if context and self._vocabulary.surely_exceeds(text, context):
            raise ContextLengthError(
                f"context length exceeded: the prompt has {len(text)} characters, and the "
                f"model's context holds {context} tokens"
            )
        tokens = self._encoder.encode(text)
        if not len(tokens):
            raise InvalidRequestError("the messages render to an empty prompt")
        return Prompt(tokens, options, clean, demand.tools, renderer, expectation)

    def constraint(self, prompt: Prompt) -> Constraint | None:
        demand = prompt.expectation.demand
        if not demand.tools and demand.schema is None:
            return None
        with self._compiler_lock:
            if self._compiler is None:
                self._compiler = Compiler(self._dialect, self._encoder, self._width)
        return Constraint(prompt.expectation, self._compiler, prompt.options.max_tokens)

    def parser(self, prompt: Prompt) -> ReplyParser:
        plain = self._template.plain
        # The space that starts a reply is the template's, or SentencePiece's mark of a word.
        spaced = plain or self._vocabulary.space == "▁"
        return ReplyParser(
            prompt.expectation,
            prompt.options.stop + (PLAIN_STOP,) * plain,
            drop_space=spaced and prompt.expectation.phase != "text",
        )

    def history(self, prompt: Prompt, parser: ReplyParser) -> History | None:
        """None if the template refuses the longer conversation."""
        messages, reply = list(prompt.messages), say("assistant", parser.text)
        if prompt.expectation.prefilled:
            begun = messages.pop()
            reply = begun | {"content": begun["content"] + parser.text}
        if parser.tool_calls:
            calls = parser.tool_calls
            reply["tool_calls"] = [call_entry(c.id, c.name, dumps(c.arguments)) for c in calls]
        messages.append(reply)
        try:
            tokens = prompt.renderer.prefix(messages, "tool" if parser.tool_calls else "user")
        except InvalidRequestError as error:
            log.debug("the reply cannot be rendered as history: %s", error)
            return None
        return History(tokens, messages)

    def _render(
        self, messages: list[Json], demand: Demand, reasoning: bool | None, continues: bool
    ) -> tuple[Renderer, str]:
        if demand.hint and not continues:
            messages = _with_hint(messages, demand.hint)
        usual = Renderer(
            self._template, self._dialect, self._encoder, self._layout, demand.tools, reasoning
        )
        refusals = []
        for renderer in (usual, *usual.fallbacks()):
            try:
                return renderer, (renderer.continuation if continues else renderer.text)(messages)
            except InvalidRequestError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _open_turn(self, text: str, reasoning: bool | None) -> tuple[str, Phase]:
        """Switches reasoning off in templates that have no switch of their own."""
        dialect, spell = self._dialect, self._vocabulary.spell
        if channels := dialect.channels:
            skipped = spell(channels.reasoning + channels.end + channels.restart)
            return text + skipped * (reasoning is False), "header"
        if not text.rstrip().endswith(spell(dialect.think_open)):
            return text, "start"
        if reasoning is False:
            gap = "\n" * text.endswith("\n")
            return text + gap + spell(dialect.think_close) + 2 * gap, "start"
        return text, "reasoning"

    def _has_thought(self, text: str) -> bool:
        return text.rstrip().endswith(self._vocabulary.spell(self._dialect.think_close))


def _with_hint(messages: list[Json], hint: str) -> list[Json]:
    """At the very end, so that everything before it is shared with requests that have no hint."""
    last = messages[-1]
    if last["role"] == "assistant":
        return [*messages, say("user", hint)]
    return [*messages[:-1], last | {"content": f"{last['content']}\n\n{hint}"}]


def _detached(options: Options, demand: Demand, copier: Copier) -> Options:
    """Frameworks go on changing the objects that they passed."""
    return replace(
        options,
        tools=demand.tools or None,
        tool_choice=copier.data(options.tool_choice, "tool_choice"),
        response_format=copier.data(options.response_format, "response_format"),
    )
