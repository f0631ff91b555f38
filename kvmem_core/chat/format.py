"""Messages to tokens and tokens to replies, for one model."""

import datetime
import itertools
import logging
import math
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from kvmem_core.chat.constraint.compiler import Compiler
from kvmem_core.chat.constraint.constraint import Constraint
from kvmem_core.chat.constraint.scalars import forget_scalars
from kvmem_core.chat.prompt import volatile
from kvmem_core.chat.prompt.additions import schema_opening, with_additions
from kvmem_core.chat.prompt.encoder import Encoder, Tokens, TooManyTokensError
from kvmem_core.chat.prompt.messages import as_text, call_entry, check_question, clean_messages
from kvmem_core.chat.prompt.normalizer import Normalizer
from kvmem_core.chat.prompt.prompt import ChatPrompt, History
from kvmem_core.chat.prompt.renderer import Renderer
from kvmem_core.chat.reply.expectation import Expectation, Phase
from kvmem_core.chat.reply.parser import ReplyParser
from kvmem_core.chat.schema import grammars, patterns
from kvmem_core.chat.spec import OutputSpec, clean_options, forget_schemas
from kvmem_core.chat.template.jinja import PLAIN_STOP, Template, say
from kvmem_core.chat.template.markup import Markup
from kvmem_core.chat.template.vocabulary import Vocabulary
from kvmem_core.chat.values import Copier, Json, dumps, too_long
from kvmem_core.errors import InvalidRequestError
from kvmem_core.options import Messages, Options

log = logging.getLogger("kvmem")

# A request with more characters than this for each token of the context will hardly fit.
_CHARS_PER_TOKEN = 6
_COUNTED_EXCESS = 50_000  # tokens past the context, up to which an error can give the exact length
_ANOTHER_DAY = datetime.datetime(2001, 2, 3)


class ChatFormat:
    """Safe from any thread. `vocab_size` is the width of the logits, which may be padded."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._width = vocab_size
        self._template = Template(tokenizer)
        self._vocabulary = Vocabulary(tokenizer, self._template.source)
        self._encoder = Encoder(tokenizer, self._vocabulary)
        self._markup = markup = Markup(tokenizer, self._template, self._vocabulary)
        capabilities = self._template.capabilities
        self._normalizer = Normalizer(markup, capabilities, markup.tools, self._encoder.escape)
        self._compiler: Compiler | None = None
        self._compiler_lock = threading.RLock()  # only callers take it; see `lazy`
        self._reported: set[tuple[str, ...]] = {()}
        # pydantic imports modules on its first use, which a signal handler's call cannot interrupt.
        Options.parse({})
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

    def forget_text(self) -> None:
        """Drop every cache that holds callers' text: prompts, words, schemas and stop strings."""
        self._encoder.forget()
        if self._compiler:
            self._compiler.forget()
        forget_schemas()
        forget_scalars()
        grammars.rewritten.cache_clear()
        patterns.compiled.cache_clear()
        re.purge()

    def render(self, messages: Messages, options: Options) -> str:
        """Return the text of the prompt that these messages and options give."""
        text, _ = self._rendered(messages, options)
        return self._encoder.unescape(text)

    def count_tokens(self, messages: Messages, options: Options) -> int:
        """Return the length of the prompt, which may be longer than any context."""
        text, _ = self._rendered(messages, options)
        return self._encoder.count(text)

    def prompt(self, messages: Messages, options: Options, context: float = math.inf) -> ChatPrompt:
        """Check, render and encode a request. One far longer than `context` is refused early."""
        return self._prompt(messages, options, context, generate=True)

    def prefix(self, messages: Messages, options: Options, context: float = math.inf) -> ChatPrompt:
        """As `prompt`, but only the tokens that later prompts will start with, for `prime`."""
        prompt = self._prompt(messages, options, context, generate=False)
        return replace(prompt, tokens=prompt.tokens[: prompt.input_end])

    def constraint(self, prompt: ChatPrompt) -> Constraint | None:
        """Return what limits the reply's tokens, or None if nothing can."""
        expectation = prompt.expectation
        spec = expectation.spec
        markup = self._markup
        channels = markup.channels
        compiler = None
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

    def parser(self, prompt: ChatPrompt) -> ReplyParser:
        """Return a parser for the reply's tokens."""
        plain = self._template.plain
        # The space that starts a reply is the template's, or SentencePiece's mark of a word.
        spaced = plain or self._vocabulary.space == "▁"
        return ReplyParser(
            prompt.expectation,
            (*prompt.options.stop, PLAIN_STOP) if plain else prompt.options.stop,
            drop_space=spaced and prompt.expectation.phase != "text",
        )

    def with_reply(self, prompt: ChatPrompt, parser: ReplyParser) -> list[Json]:
        """Return the conversation with its reply, as the caller is expected to send it back."""
        messages = list(prompt.messages)
        reply = say("assistant", parser.text)
        if prompt.expectation.prefilled:
            begun = messages.pop()
            reply = begun | {"content": begun["content"] + parser.text}
        if parser.tool_calls:
            calls = parser.tool_calls
            reply["tool_calls"] = [call_entry(c.id, c.name, dumps(c.arguments)) for c in calls]
        if parser.reasoning and self._reasoning_returns(prompt, parser):
            reply["reasoning_content"] = parser.reasoning
        return [*messages, reply]

    def history(self, prompt: ChatPrompt, parser: ReplyParser) -> History | None:
        """Foresee the next prompt. None if the template refuses the longer conversation."""
        messages = self.with_reply(prompt, parser)
        stable = volatile.with_pointers(messages, prompt.moves)
        try:
            tokens = prompt.renderer.prefix(stable, "tool" if parser.tool_calls else "user")
        except InvalidRequestError as error:
            log.debug("the reply cannot be rendered as history: %s", error)
            return None
        # Moved text ends the prompt's own stem early, and the history has none.
        stem = (
            prompt.renderer.settled(tokens, prompt.stable_messages) if prompt.moves else prompt.end
        )
        return History(tokens, messages, stem, bool(parser.tool_calls) or not prompt.opening)

    def _grammars(self) -> Compiler:
        with self._compiler_lock:
            self._compiler = self._compiler or Compiler(self._markup, self._encoder, self._width)
            return self._compiler

    def _reasoning_returns(self, prompt: ChatPrompt, parser: ReplyParser) -> bool:
        """Whether the next prompt will show this reasoning. Some clients never send any back."""
        earlier = [message for message in prompt.messages if message["role"] == "assistant"]
        dropped = earlier and not any("reasoning_content" in message for message in earlier)
        if not self._markup.reasoning_field or (dropped and "tool_calls" in earlier[-1]):
            return False
        return bool(parser.tool_calls) or (not dropped and prompt.keeps_old_reasoning)

    def _prompt(
        self, messages: Messages, options: Options, context: float, *, generate: bool
    ) -> ChatPrompt:
        try:
            text, with_tokens = self._rendered(messages, options, context, generate=generate)
            tokens = self._encoder.encode(text, context + _COUNTED_EXCESS)
        except TooManyTokensError:
            raise too_long(
                f"It has more than the {context} tokens that the model's context holds"
            ) from None
        if not len(tokens):
            raise InvalidRequestError("the messages render to an empty prompt")
        return with_tokens(tokens)

    def _rendered(
        self,
        messages: Messages,
        options: Options,
        context: float = math.inf,
        *,
        generate: bool = True,
    ) -> tuple[str, Callable[[Tokens], ChatPrompt]]:
        """Return a request's text, and a function that makes its `ChatPrompt` from its tokens."""
        copier = Copier()
        clean = clean_messages(messages, copier)
        if generate:
            check_question(clean)
        clean = as_text(clean)
        options = clean_options(options, copier)
        # Parsing the schemas of a hopeless request and rendering it would take seconds.
        suspect = copier.characters > _CHARS_PER_TOKEN * (context + _COUNTED_EXCESS)
        if suspect and self._encoder.surely_exceeds(self._shown_texts(clean, options), context):
            raise TooManyTokensError
        spec = OutputSpec.parse(options)

        last = clean[-1]
        # JSON or a forced call cannot go on from prose, so they start a turn of their own.
        prefilled = last["role"] == "assistant" and "tool_calls" not in last and not spec.forced
        continues = prefilled and bool(last["content"])
        moves = volatile.find_moves(clean, options.volatile)
        shown = volatile.with_pointers(clean, moves)
        if prefilled and not continues and len(shown) > 1:
            shown.pop()
        system = volatile.system_prompt(shown)
        opening = schema_opening(shown, spec)
        moved = volatile.moved_text(clean, moves) if generate else ""
        shown = with_additions(shown, spec, moved, continues)

        now = datetime.datetime.now().astimezone()
        if options.template_date:
            now = datetime.datetime.combine(options.template_date, datetime.time())
        renderer, text = self._render(shown, spec, options, now, continues)
        today = None
        if self._template.has_clock and not options.template_date:
            other_day = self._variables(options, _ANOTHER_DAY)
            today = now.date().isoformat() if renderer.differs_with(other_day, system) else None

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
        return text, lambda tokens: ChatPrompt(
            tokens, options, clean, spec.tools, moves, today, opening, renderer, expectation
        )

    def _shown_texts(self, messages: list[Json], options: Options) -> Iterator[str]:
        """Yield the parts of a request that reach its prompt under any template."""
        think_close = self._vocabulary.spell(self._markup.think_close)
        for message in messages:
            text = message["content"]
            if message["role"] == "assistant":
                text = text.rpartition(think_close)[2]
            yield text.strip()
            yield from (call["function"]["arguments"] for call in message.get("tool_calls", ()))
        yield from (dumps(t["function"]) for t in options.tools or () if t.get("listed", True))
        yield dumps(options.response_format)

    def _variables(self, options: Options, now: datetime.datetime) -> Json:
        given = self._encoder.escape(options.template_args or {})
        return self._template.date_variables(now) | self._template.variables(options, given)

    def _render(
        self,
        messages: list[Json],
        spec: OutputSpec,
        options: Options,
        now: datetime.datetime,
        continues: bool,
    ) -> tuple[Renderer, str]:
        variables = self._variables(options, now)
        usual = Renderer(
            self._template, self._markup, self._encoder, self._normalizer, spec.listed, variables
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
        markup = self._markup
        spell = self._vocabulary.spell
        if channels := markup.channels:
            skipped = spell(channels.reasoning + channels.end + channels.restart)
            return (text + skipped if reasoning is False else text), "header"
        if not text.rstrip().endswith(spell(markup.think_open)):
            return text, "start"
        if reasoning is False:
            gap = "\n" if text.endswith("\n") else ""
            return text + gap + spell(markup.think_close) + 2 * gap, "start"
        return text, "reasoning"

    def _has_thought(self, text: str) -> bool:
        return text.rstrip().endswith(self._vocabulary.spell(self._markup.think_close))
