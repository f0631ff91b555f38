"""From a caller's messages and options to the text and the tokens of a prompt."""

import datetime
import itertools
import logging
import math
from collections.abc import Callable, Iterator

from kvmem_core.chat.prompt import volatile
from kvmem_core.chat.prompt.additions import schema_opening, with_additions
from kvmem_core.chat.prompt.encoder import Encoder, Tokens, TooManyTokensError
from kvmem_core.chat.prompt.messages import clean_messages
from kvmem_core.chat.prompt.normalizer import Normalizer
from kvmem_core.chat.prompt.pictures import Pictures
from kvmem_core.chat.prompt.prompt import ChatPrompt
from kvmem_core.chat.prompt.renderer import Renderer
from kvmem_core.chat.reply.expectation import Expectation, Phase
from kvmem_core.chat.spec import OutputSpec, clean_options
from kvmem_core.chat.template.jinja import Template
from kvmem_core.chat.template.markup import Markup
from kvmem_core.chat.values import Copier, Json, dumps, too_long
from kvmem_core.errors import InvalidRequestError
from kvmem_core.options import Messages, Options
from kvmem_core.vision.sight import Sight

log = logging.getLogger("kvmem")

# A request with more characters than this for each token of the context will hardly fit.
_CHARS_PER_TOKEN = 6
_COUNTED_EXCESS = 50_000  # tokens past the context, up to which an error can give the exact length
_IMAGE_TOKENS = 1024  # for each image, unless the request says otherwise
_ANOTHER_DAY = datetime.datetime(2001, 2, 3)


class PromptBuilder:
    """Safe from any thread."""

    def __init__(
        self, template: Template, markup: Markup, encoder: Encoder, sight: Sight | None
    ) -> None:
        self._sight = sight
        self._template = template
        self._markup = markup
        self._encoder = encoder
        self._vocabulary = markup.vocabulary
        self._normalizer = Normalizer(markup, template.capabilities, markup.tools, encoder.escape)
        self._reported: set[tuple[str, ...]] = {()}  # the built-in parts that the log has named

    def text(self, messages: Messages, options: Options) -> tuple[str, int]:
        """Return a prompt's text, and how many more tokens its images have than the text shows.

        Typed control tokens are still escaped.
        """
        clean, options, pictures = self._checked(messages, options, math.inf, generate=True)
        text, _ = self._rendered(clean, options, pictures, generate=True)
        return pictures.expanded(text), pictures.extra_tokens(text)

    def prompt(
        self, messages: Messages, options: Options, context: float, *, generate: bool
    ) -> ChatPrompt:
        """Without `generate`, the volatile text is left out, as later prompts will leave it."""
        try:
            clean, options, pictures = self._checked(messages, options, context, generate)
            text, with_tokens = self._rendered(clean, options, pictures, generate)
            tokens = pictures.encode(text, context + _COUNTED_EXCESS)
        except TooManyTokensError:
            raise too_long(
                f"It has more than the {context} tokens that the model's context holds"
            ) from None
        if not len(tokens):
            raise InvalidRequestError("the messages render to an empty prompt")
        return with_tokens(tokens)

    def _checked(
        self, messages: Messages, options: Options, context: float, generate: bool
    ) -> tuple[list[Json], Options, Pictures]:
        """Return clean copies. Raises TooManyTokensError if they are far too long."""
        copier = Copier()
        clean = clean_messages(messages, copier)
        pictures = Pictures(self._sight, self._template, self._encoder)
        image_tokens = options.image_tokens or _IMAGE_TOKENS
        clean = pictures.read(clean, image_tokens, generate, context + _COUNTED_EXCESS)
        options = clean_options(options, copier)
        # Parsing the schemas of a hopeless request and rendering it would take seconds.
        suspect = copier.characters > _CHARS_PER_TOKEN * (context + _COUNTED_EXCESS)
        if suspect and self._encoder.surely_exceeds(self._shown_texts(clean, options), context):
            raise TooManyTokensError
        return clean, options, pictures

    def _rendered(
        self, clean: list[Json], options: Options, pictures: Pictures, generate: bool
    ) -> tuple[str, Callable[[Tokens], ChatPrompt]]:
        """Return a request's text, and a function that makes its `ChatPrompt` from its tokens."""
        spec = OutputSpec.parse(options)
        last = clean[-1]
        # JSON or a forced call cannot go on from prose, so they start a turn of their own.
        prefilled = last["role"] == "assistant" and "tool_calls" not in last and not spec.forced
        continues = prefilled and bool(last["content"])
        moves = volatile.find_moves(clean, options.volatile)
        shown = volatile.with_pointers(pictures.marked(clean), moves)
        if prefilled and not continues and len(shown) > 1:
            shown.pop()
        system = volatile.system_prompt(shown)
        opening = schema_opening(shown, spec)
        moved = volatile.moved_text(clean, moves) if generate else ""
        shown = with_additions(shown, spec, moved, continues)

        now = datetime.datetime.now().astimezone()
        if options.template_date:
            now = datetime.datetime.combine(options.template_date, datetime.time())
        renderer, text = self._render(shown, spec, options, pictures, now, continues)
        today = now.date().isoformat() if self._prints_today(renderer, system, options) else None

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
            tokens,
            options,
            clean,
            spec.tools,
            moves,
            today,
            opening,
            renderer,
            expectation,
            placeholders=pictures.placeholders(tokens),
        )

    def _shown_texts(self, messages: list[Json], options: Options) -> Iterator[str]:
        """Yield the parts of a request that reach its prompt under any template."""
        think_close = self._vocabulary.spell(self._markup.think_close)
        for message in messages:
            text = message["content"]
            if not isinstance(text, str):
                text = "".join(block.get("text", "") for block in text)
            if message["role"] == "assistant":
                text = text.rpartition(think_close)[2]
            yield text.strip()
            yield from (call["function"]["arguments"] for call in message.get("tool_calls", ()))
        yield from (dumps(t["function"]) for t in options.tools or () if t.get("listed", True))
        yield dumps(options.response_format)

    def _prints_today(self, renderer: Renderer, system: list[Json], options: Options) -> bool:
        """Some templates print the date only in a request that has no system prompt."""
        if options.template_date or not self._template.has_clock:
            return False
        return renderer.differs_with(self._variables(options, _ANOTHER_DAY), system)

    def _variables(self, options: Options, now: datetime.datetime) -> Json:
        given = self._encoder.escape(options.template_args or {})
        return self._template.date_variables(now) | self._template.variables(options, given)

    def _render(
        self,
        messages: list[Json],
        spec: OutputSpec,
        options: Options,
        pictures: Pictures,
        now: datetime.datetime,
        continues: bool,
    ) -> tuple[Renderer, str]:
        variables = self._variables(options, now)
        usual = Renderer(
            self._template, self._markup, pictures, self._normalizer, spec.listed, variables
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
