"""Messages to tokens and tokens to replies, for one model."""

import logging
import math
import re
import threading
from dataclasses import replace
from typing import Any

from kvmem_core.chat.constraint.compiler import Compiler
from kvmem_core.chat.constraint.constraint import Constraint
from kvmem_core.chat.constraint.scalars import forget_scalars
from kvmem_core.chat.prompt import clock, volatile
from kvmem_core.chat.prompt.builder import PromptBuilder
from kvmem_core.chat.prompt.encoder import Encoder
from kvmem_core.chat.prompt.messages import call_entry
from kvmem_core.chat.prompt.prompt import ChatPrompt, History
from kvmem_core.chat.reply.parser import ReplyParser
from kvmem_core.chat.schema import grammars, patterns
from kvmem_core.chat.spec import forget_schemas
from kvmem_core.chat.template.jinja import PLAIN_STOP, Template, say
from kvmem_core.chat.template.markup import Markup
from kvmem_core.chat.template.vocabulary import Vocabulary
from kvmem_core.chat.values import Json, dumps
from kvmem_core.errors import InvalidRequestError
from kvmem_core.options import Messages, Options
from kvmem_core.vision.sight import Sight

log = logging.getLogger("kvmem")


class ChatFormat:
    """Safe from any thread. `vocab_size` is the width of the logits, which may be padded."""

    def __init__(self, tokenizer: Any, vocab_size: int, sight: Sight | None = None) -> None:
        self._sight = sight
        self._width = vocab_size
        self._template = Template(tokenizer)
        self._vocabulary = Vocabulary(tokenizer, self._template.source)
        self._encoder = Encoder(tokenizer, self._vocabulary)
        self._markup = Markup(tokenizer, self._template, self._vocabulary)
        self._builder = PromptBuilder(self._template, self._markup, self._encoder, sight)
        self._compiler: Compiler | None = None
        self._compiler_lock = threading.RLock()  # only callers take it; see `lazy`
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
        if self._sight:
            self._sight.forget()
        if self._compiler:
            self._compiler.forget()
        clock.timed_lines.cache_clear()
        forget_schemas()
        forget_scalars()
        grammars.rewritten.cache_clear()
        patterns.compiled.cache_clear()
        re.purge()

    def render(self, messages: Messages, options: Options) -> str:
        """Return the text of the prompt that these messages and options give."""
        text, _ = self._builder.text(messages, options)
        return self._encoder.unescape(text)

    def count_tokens(self, messages: Messages, options: Options) -> int:
        """Return the length of the prompt, which may be longer than any context."""
        text, image_tokens = self._builder.text(messages, options)
        return self._encoder.count(text) + image_tokens

    def prompt(self, messages: Messages, options: Options, context: float = math.inf) -> ChatPrompt:
        """Check, render and encode a request. One far longer than `context` is refused early."""
        return self._builder.prompt(messages, options, context, generate=True)

    def prefix(self, messages: Messages, options: Options, context: float = math.inf) -> ChatPrompt:
        """As `prompt`, but only the tokens that later prompts will start with, for `prime`."""
        prompt = self._builder.prompt(messages, options, context, generate=False)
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
        replaces_prompt = bool(parser.tool_calls) or not prompt.opening
        placeholders = prompt.renderer.pictures.placeholders(tokens)
        return History(tokens, messages, stem, replaces_prompt, placeholders=placeholders)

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
