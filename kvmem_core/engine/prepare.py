"""Turning a call's messages and options into a request, on the caller's thread."""

import bisect
import dataclasses
import functools
import json
import time
from collections.abc import Mapping
from typing import Any

from kvmem_core.cache.keys import Fence, Fences
from kvmem_core.cache.messages import arguments_for
from kvmem_core.cache.naming import Name, default_agent, scoped_agent, text_hash
from kvmem_core.cache.sequence import peak_bytes
from kvmem_core.cache.spec import CacheSpec
from kvmem_core.chat.format import ChatFormat
from kvmem_core.chat.prompt.messages import as_text
from kvmem_core.chat.prompt.prompt import ChatPrompt
from kvmem_core.config import format_size
from kvmem_core.engine.generation import Generation
from kvmem_core.engine.request import Priority, Request
from kvmem_core.engine.transcript import Transcript
from kvmem_core.errors import ContextLengthError, InvalidRequestError, PromptOverBudgetError
from kvmem_core.gil import sharing_the_gil
from kvmem_core.model.model import Model
from kvmem_core.model.sampling import Sampler
from kvmem_core.options import Messages, Options
from kvmem_core.tiers.turn import Turn

# The options that can change a prompt's tokens or keys. A branch keeps them, to be rebuilt.
_RENDERING = (
    *("tool_choice", "response_format", "reasoning"),
    *("reasoning_effort", "reasoning_budget", "template_args"),
    *("user", "cache_salt", "volatile", "image_tokens"),
)


class Preparer:
    """Safe from any thread. It holds no weights and no pages, so it may outlive its engine."""

    def __init__(self, model: Model, spec: CacheSpec, chunk: int, namespace: str) -> None:
        self.chat = ChatFormat(model.tokenizer, model.vocab_size, model.sight)
        self.sees = not model.sight.obstacle
        self.context_length: int = model.context_length
        self.peak_bytes = functools.partial(peak_bytes, spec, chunk=chunk)
        self._model_name = model.name
        self._vocab_size = model.vocab_size
        self._sampling_defaults = model.sampling_defaults
        self._share = model.share
        self._rewinds = spec.rewinds
        self._namespace = namespace

    @property
    def capacity(self) -> int:
        """The most tokens of a prompt and its reply that fit the context and the memory budget."""
        return self._capacity(images=0)

    def _capacity(self, images: int) -> int:
        lengths = range(1, self.context_length)
        peak = functools.partial(self.peak_bytes, images=images)
        cached = bisect.bisect_right(lengths, self._share.entitled, key=peak)
        return cached + 1  # the last token of a reply is never cached

    @sharing_the_gil()
    def count_tokens(self, messages: Messages, arguments: Mapping[str, Any]) -> int:
        return self.chat.count_tokens(messages, Options.parse(arguments))

    @sharing_the_gil()
    def render(self, messages: Messages, arguments: Mapping[str, Any]) -> str:
        return self.chat.render(messages, Options.parse(arguments))

    @sharing_the_gil()
    def request(self, messages: Messages, arguments: Mapping[str, Any], prime: bool) -> Request:
        """Check and render a call."""
        started = time.perf_counter()
        options = self._options(arguments)
        render = self.chat.prefix if prime else self.chat.prompt
        prompt = render(messages, options, self.context_length)
        self._check_fit(prompt, prime)
        agent = options.agent or default_agent(as_text(prompt.stable_messages[:1]))
        turn = Turn(
            name=Name(
                options.namespace or self._namespace,
                scoped_agent(agent, options.user, options.cache_salt),
            ),
            prompt=prompt,
            messages=prompt.messages,
            rendering=_rendering(prompt, options),
            checkpoints=() if self._rewinds else prompt.checkpoints(),
            fences=_fences(prompt, options),
            generates=not prime,
        )
        request = Request(turn, started=started, timeout=options.timeout, model=self._model_name)
        request.images = prompt.renderer.pictures.count
        if prime:
            request.stem = prompt.end
        else:
            # The stem takes more rendering, which can wait until after the first token.
            request.generation = self._generation(prompt, options)
            request.transcript = Transcript(self.chat, prompt, request.generation.parser)
        return request

    @sharing_the_gil()
    def guess(
        self, name: Name, messages: Messages, rendering: dict[str, Any], role: str, at: float
    ) -> Request:
        """Render how a prompt will start that adds a message of `role` to a finished turn."""
        options = self._options(arguments_for(messages, rendering))
        following = {"role": role, "content": "a"}
        prompt = self.chat.prompt([*messages, following], options, self.context_length)
        start = dataclasses.replace(prompt, tokens=prompt.tokens[: prompt.input_start])
        self._check_fit(start, prime=False)
        # The client may send the reply back in other words, and keep all that came before it.
        before_reply = () if self._rewinds else (prompt.last_reply_start,)
        turn = Turn(
            name=name,
            prompt=start,
            messages=prompt.messages[:-1],
            rendering=_rendering(prompt, options),
            checkpoints=before_reply,
            fences=_fences(prompt, options),
            background=True,
            provisional=True,
            created=at,
        )
        return Request(turn, stem=len(start.tokens), priority=Priority.IDLE)

    def _options(self, arguments: Mapping[str, Any]) -> Options:
        options = Options.parse(arguments, self._sampling_defaults)
        highest = max(options.logit_bias or [0])
        if highest >= self._vocab_size:
            raise InvalidRequestError(
                f"logit_bias names the token {highest}, but the model's ids end at "
                f"{self._vocab_size - 1}"
            )
        return options

    def _check_fit(self, prompt: ChatPrompt, prime: bool) -> None:
        tokens = len(prompt.tokens)
        images = prompt.image_pages
        if not tokens:
            raise InvalidRequestError("the messages come to no tokens")
        with_reply = tokens if prime else tokens + 1
        if with_reply > self.context_length:
            raise ContextLengthError(
                f"{_too_long(tokens, self._capacity(images))}. The model's context holds "
                f"{self.context_length} tokens, the reply included"
            )
        needed = self.peak_bytes(tokens, images=images)
        budget = self._share.entitled
        if needed > budget:
            capacity = self._capacity(images)
            raise PromptOverBudgetError(
                f"{_too_long(tokens, capacity)}. Only {capacity} fit in memory, the reply "
                f"included: {tokens} tokens need {format_size(needed)}, but memory_budget is "
                f"{format_size(budget)}"
            )

    def _generation(self, prompt: ChatPrompt, options: Options) -> Generation:
        capacity = self._capacity(prompt.image_pages)
        room = max(1, capacity - len(prompt.tokens))  # another engine may just have opened
        return Generation(
            prompt,
            self.chat.parser(prompt),
            self.chat.constraint(prompt),
            Sampler(options, prompt.text_tokens),
            max_tokens=min(options.max_tokens or room, room),
        )


def _too_long(tokens: int, capacity: int) -> str:
    """Clients know these very words, and work out from them how much history to drop."""
    counts = f"{tokens} tokens > {capacity - 1} maximum"
    return f"context length exceeded: the prompt is too long: {counts}"


def _rendering(prompt: ChatPrompt, options: Options) -> dict[str, Any]:
    """Return a private copy of the options that shaped a prompt, as the store will give it back."""
    rendering = {name: getattr(options, name) for name in _RENDERING}
    rendering["tools"] = prompt.tools or None
    rendering["template_date"] = options.template_date and options.template_date.isoformat()
    # These two are no options, but they explain why a prompt differs from the one before.
    rendering["today"] = prompt.today
    rendering["moved"] = prompt.moves or None
    given = {name: value for name, value in rendering.items() if value is not None}
    try:
        return json.loads(json.dumps(given, default=dict))
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"the options are not plain JSON: {error}") from error


def _fences(prompt: ChatPrompt, options: Options) -> Fences:
    """A salt keeps the whole prompt from others. An end user shares the system prompt and tools."""
    fences = []
    if options.cache_salt:
        fences.append(Fence(0, text_hash(f"salt {options.cache_salt}")))
    if options.user:
        fences.append(Fence(prompt.system_end, text_hash(f"user {options.user}")))
    return tuple(fences)
