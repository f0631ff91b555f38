"""Turning a call's messages and options into a request, on the caller's thread."""

import json
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kvmem_core.cache.keys import Fence, Fences
from kvmem_core.cache.naming import Name, default_agent, scoped_agent, text_hash
from kvmem_core.config import format_size
from kvmem_core.engine.generation import Generation
from kvmem_core.engine.request import Request
from kvmem_core.errors import CapacityError, ContextLengthError, InvalidRequestError
from kvmem_core.options import Messages, Options
from kvmem_core.tiers.turn import Conversation, Turn

if TYPE_CHECKING:
    from kvmem_core.chat.prompt.prompt import Prompt
    from kvmem_core.engine.core import Core

# The options that can change a prompt's tokens or keys. A branch keeps them, to be rebuilt.
_RENDERING = (
    *("tool_choice", "response_format", "reasoning"),
    *("reasoning_effort", "reasoning_budget", "template_args"),
    *("user", "cache_salt"),
)


def prepare(
    core: "Core", messages: Messages, arguments: Mapping[str, Any], *, generate: bool = True
) -> Request:
    """Check and render a call. Reads only the parts of `core` that never change."""
    from kvmem_core.model.sampling import Sampler  # which loads MLX

    started = time.perf_counter()
    chat, context_length = core.chat, core.model.context_length
    options = Options.parse(arguments, core.model.sampling_defaults)
    if (token := max(options.logit_bias or [0])) >= core.model.vocab_size:
        raise InvalidRequestError(
            f"logit_bias names the token {token}, but the model's ids end at "
            f"{core.model.vocab_size - 1}"
        )
    prompt = (chat.prompt if generate else chat.prefix)(messages, options, context_length)
    tokens = prompt.tokens
    if not len(tokens):
        raise InvalidRequestError("the messages come to no tokens")
    if len(tokens) + generate > context_length:
        raise ContextLengthError(
            f"context length exceeded: the prompt is too long. It has {len(tokens)} tokens, and "
            f"the model's context holds {context_length}, the reply included"
        )
    if len(tokens) > (capacity := core.capacity):
        needed = format_size(core.peak_bytes(len(tokens)))
        raise CapacityError(
            f"the prompt's {len(tokens)} tokens need {needed} of cache memory, but "
            f"memory_budget is {format_size(core.model.share.entitled)}"
        )
    rendering = {name: getattr(options, name) for name in _RENDERING}
    rendering["tools"] = prompt.tools or None
    rendering["template_date"] = options.template_date and options.template_date.isoformat()
    agent = options.agent or default_agent(prompt.stable_messages)
    conversation = Conversation(
        name=Name(
            options.namespace or core.config.namespace,
            scoped_agent(agent, options.user, options.cache_salt),
        ),
        tokens=tokens,
        stem=lambda: prompt.end,
        marks=() if core.pages.spec.rewinds else prompt.checkpoints(),
        messages=prompt.messages,
        rendering=_as_stored({k: v for k, v in rendering.items() if v is not None}),
        fences=_fences(prompt, options),
    )
    request = Request(Turn(conversation, generate), None, started, options.timeout, core.model.name)
    if generate:
        room = min(context_length, capacity + 1) - len(tokens)
        request.generation = Generation(
            prompt,
            chat.parser(prompt),
            chat.constraint(prompt),
            Sampler(options, tokens),
            min(options.max_tokens or room, room),
        )
    return request


def _as_stored(value: dict[str, Any]) -> dict[str, Any]:
    """Return a private copy that equals what the catalog will give back."""
    try:
        return json.loads(json.dumps(value, default=dict))
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"the options are not plain JSON: {error}") from error


def _fences(prompt: "Prompt", options: Options) -> Fences:
    """A salt keeps the whole prompt from others. An end user shares the system prompt and tools."""
    fences = []
    if options.cache_salt:
        fences.append(Fence(0, text_hash(f"salt {options.cache_salt}")))
    if options.user:
        fences.append(Fence(prompt.system_end, text_hash(f"user {options.user}")))
    return tuple(fences)
