"""Messages to tokens and tokens to replies, for one model."""

import itertools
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
from kvmem_core.chat.reply.expectation import Expectation, Phase
from kvmem_core.chat.reply.parser import ReplyParser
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
        capabilities, escape = self._template.capabilities, self._encoder.escape
        self._normalizer = Normalizer(markup, capabilities, markup.tools, escape)
        self._compiler: Compiler | None = None
        self._compiler_lock = threading.Lock()
        self._reported: set[tuple[str, ...]] = {()}
        if self._template.plain:
            log.warning("the model has no usable chat template, so a plain built-in one is used")

    @property
    def builtin_parts(self) -> tuple[str, ...]:
        """Which of "tools", "calls" and "results" the template lacks, so that kvmem writes them."""
        return self._markup.tools.builtin_parts

    def ignore_eos(self) -> None:
        """Let no token end a turn, so that a benchmark's replies all run to `max_tokens`."""
        if self._markup.end_tokens:  # a grammar needs them
            self._grammars()
        self._markup.end_tokens = frozenset()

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
        """Return what limits the reply's tokens, or None if nothing can."""
        expectation, markup = prompt.expectation, self._markup
        spec, channels, compiler = expectation.spec, markup.channels, None
        reasons = markup.thinks or channels or prompt.options.reasoning_budget is not None
        if spec.tools or spec.schema is not None:
            compiler = self._grammars()
        elif not reasons or expectation.phase == "text":
            return None
        closer = markup.think_close
        if channels:
            closer = channels.end + ("" if spec.callable else channels.restart + channels.answer)
        closing = self._encoder.encode_marked(closer)
        return Constraint(expectation, prompt.options, compiler, closing, self._width)

    def parser(self, prompt: Prompt) -> ReplyParser:
        """Return a parser for the reply's tokens."""
        plain = self._template.plain
        # The space that starts a reply is the template's, or SentencePiece's mark of a word.
        spaced = plain or self._vocabulary.space == "▁"
        return ReplyParser(
            prompt.expectation,
            prompt.options.stop + (PLAIN_STOP,) * plain,
            drop_space=spaced and prompt.expectation.phase != "text",
        )

    def history(self, prompt: Prompt, parser: ReplyParser) -> History | None:
        """Foresee the next prompt. None if the template refuses the longer conversation."""
        messages, reply = list(prompt.messages), say("assistant", parser.text)
        if prompt.expectation.prefilled:
            begun = messages.pop()
            reply = begun | {"content": begun["content"] + parser.text}
        if parser.tool_calls:
            calls = parser.tool_calls
            reply["tool_calls"] = [call_entry(c.id, c.name, dumps(c.arguments)) for c in calls]
        messages.append(reply)
        try:
            if parser.reasoning and self._reasoning_returns(prompt, parser):
                reply["reasoning_content"] = parser.reasoning
            tokens = prompt.renderer.prefix(messages, "tool" if parser.tool_calls else "user")
        except InvalidRequestError as error:
            log.debug("the reply cannot be rendered as history: %s", error)
            return None
        return History(tokens, messages)

    def _grammars(self) -> Compiler:
        with self._compiler_lock:
            self._compiler = self._compiler or Compiler(self._markup, self._encoder, self._width)
            return self._compiler

    def _reasoning_returns(self, prompt: Prompt, parser: ReplyParser) -> bool:
        """Whether the next prompt will show this reasoning. Some clients never send any back."""
        earlier = [message for message in prompt.messages if message["role"] == "assistant"]
        dropped = earlier and not any("reasoning_content" in message for message in earlier)
        if not self._markup.reasoning_field or (dropped and "tool_calls" in earlier[-1]):
            return False
        return bool(parser.tool_calls) or (not dropped and prompt.renderer.keeps_old_reasoning())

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
        renderer, text = self._render(shown, spec, options, continues)
        phase: Phase = "text"
        if not continues:
            text, phase = self._open_turn(text, options.reasoning)
        expectation = Expectation(
            self._markup,
            spec,
            renderer.normalizer.tool_format.syntax,
            phase,
            may_think=options.reasoning is not False and not self._has_thought(text),
            prefilled=prefilled,
        )
        return text, lambda tokens: Prompt(
            tokens, options, clean, spec.tools, renderer, expectation
        )

    def _render(
        self, messages: list[Json], spec: OutputSpec, options: Options, continues: bool
    ) -> tuple[Renderer, str]:
        if spec.hint and not continues:
            messages = _with_hint(messages, spec.hint)
        given = self._encoder.escape(options.template_args or {})
        variables = self._template.variables(options, given)
        usual = Renderer(
            self._template, self._markup, self._encoder, self._normalizer, spec.tools, variables
        )
        refusals = []
        for renderer in itertools.chain([usual], usual.fallbacks()):
            try:
                text = (renderer.continuation if continues else renderer.text)(messages)
            except InvalidRequestError as refusal:
                refusals.append(refusal)
                continue
            parts = renderer.normalizer.tool_format.builtin_parts
            if spec.tools and parts not in self._reported:
                self._reported.add(parts)
                cause = refusals[0] if refusals else "the model's chat template lacks them"
                log.warning("the built-in format is used for: %s (%s)", ", ".join(parts), cause)
            return renderer, text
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
    """Copy the options, since frameworks go on changing the objects that they passed."""
    arguments = copier.data(options.template_args, "template_args")
    switch = (arguments or {}).get("enable_thinking")
    return replace(
        options,
        tools=spec.tools or None,
        tool_choice=copier.data(options.tool_choice, "tool_choice"),
        response_format=copier.data(options.response_format, "response_format"),
        template_args=arguments,
        reasoning=switch if isinstance(switch, bool) else options.reasoning,
    )
