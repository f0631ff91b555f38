"""Messages to tokens and tokens to replies, for one model."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvmem_core.chat.constraint.compiler import Compiler
from kvmem_core.chat.constraint.constraint import Constraint
from kvmem_core.chat.prompt.encoder import Encoder, Tokens
from kvmem_core.chat.prompt.messages import call_entry, clean_messages
from kvmem_core.chat.prompt.normalizer import Normalizer
from kvmem_core.chat.prompt.prompt import History, Prompt
from kvmem_core.chat.prompt.renderer import Renderer
from kvmem_core.chat.reply.parser import ReplyParser
from kvmem_core.chat.reply.scanner import Expectation, Phase
from kvmem_core.chat.spec import OutputSpec
from kvmem_core.chat.template.jinja import PLAIN_STOP, Template, say
from kvmem_core.chat.template.markup import Markup
from kvmem_core.chat.template.vocabulary import Vocabulary
from kvmem_core.chat.values import Copier, Json, dumps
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
        self._markup = markup = Markup(tokenizer, self._template, self._vocabulary)
        self._normalizer = Normalizer(
            markup, self._template.capabilities, markup.native, self._encoder.escape
        )
        self._compiler: Compiler | None = None
        self._compiler_lock = threading.Lock()

    @property
    def builtin_parts(self) -> tuple[str, ...]:
        """Which of "tools", "calls" and "results" the template lacks, so that kvmem writes them."""
        return () if self._markup.native else ("tools", "calls", "results")

    def token_bytes(self, token_id: int) -> bytes:
        """Return a token's bytes, which may be part of a character. Empty for a padding id."""
        return self._vocabulary.piece(token_id)

    def render(self, messages: Messages, options: Options) -> str:
        """Return the text of the prompt that these messages and options give."""
        return self._encoder.unescape(self._rendered(messages, options)[0])

    def prompt(self, messages: Messages, options: Options, context: int | None = None) -> Prompt:
        """Check, render and encode a request. `context` refuses a hopeless one early."""
        text, with_tokens = self._rendered(messages, options)
        if context and self._vocabulary.surely_exceeds(text, context):
            raise ContextLengthError(
                f"context length exceeded: the prompt is too long. It has {len(text)} characters, "
                f"and the model's context holds {context} tokens"
            )
        tokens = self._encoder.encode(text)
        if not len(tokens):
            raise InvalidRequestError("the messages render to an empty prompt")
        return with_tokens(tokens)

    def constraint(self, prompt: Prompt) -> Constraint | None:
        spec = prompt.expectation.spec
        if not spec.tools and spec.schema is None:
            return None
        with self._compiler_lock:
            if self._compiler is None:
                self._compiler = Compiler(self._markup, self._encoder, self._width)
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

    def _rendered(
        self, messages: Messages, options: Options
    ) -> tuple[str, Callable[[Tokens], Prompt]]:
        copier = Copier()
        clean = clean_messages(messages, copier)
        spec = OutputSpec.parse(options, copier)
        options = _detached(options, spec, copier)
        last = clean[-1]
        # JSON or a forced call cannot go on from prose, so they start a turn of their own.
        prefilled = last["role"] == "assistant" and "tool_calls" not in last and not spec.forced
        continues = prefilled and bool(last["content"])
        shown = clean[:-1] if prefilled and not continues and len(clean) > 1 else clean
        renderer, text = self._render(shown, spec, options.reasoning, continues)
        phase: Phase = "text"
        if not continues:
            text, phase = self._open_turn(text, options.reasoning)
        native = renderer.normalizer.native
        expectation = Expectation(
            self._markup,
            spec,
            native.syntax if native else self._markup.builtin,
            phase,
            may_think=options.reasoning is not False and not self._has_thought(text),
            prefilled=prefilled,
        )
        return text, lambda tokens: Prompt(
            tokens, options, clean, spec.tools, renderer, expectation
        )

    def _render(
        self, messages: list[Json], spec: OutputSpec, reasoning: bool | None, continues: bool
    ) -> tuple[Renderer, str]:
        if spec.hint and not continues:
            messages = _with_hint(messages, spec.hint)
        usual = Renderer(
            self._template, self._markup, self._encoder, self._normalizer, spec.tools, reasoning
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
        markup, spell = self._markup, self._vocabulary.spell
        if channels := markup.channels:
            skipped = spell(channels.reasoning + channels.end + channels.restart)
            return text + skipped * (reasoning is False), "header"
        if not text.rstrip().endswith(spell(markup.think_open)):
            return text, "start"
        if reasoning is False:
            gap = "\n" * text.endswith("\n")
            return text + gap + spell(markup.think_close) + 2 * gap, "start"
        return text, "reasoning"

    def _has_thought(self, text: str) -> bool:
        return text.rstrip().endswith(self._vocabulary.spell(self._markup.think_close))


def _with_hint(messages: list[Json], hint: str) -> list[Json]:
    """At the very end, so that everything before it is shared with requests that have no hint."""
    last = messages[-1]
    if last["role"] == "assistant":
        return [*messages, say("user", hint)]
    return [*messages[:-1], last | {"content": f"{last['content']}\n\n{hint}"}]


def _detached(options: Options, spec: OutputSpec, copier: Copier) -> Options:
    """Frameworks go on changing the objects that they passed."""
    return replace(
        options,
        tools=spec.tools or None,
        tool_choice=copier.data(options.tool_choice, "tool_choice"),
        response_format=copier.data(options.response_format, "response_format"),
    )
