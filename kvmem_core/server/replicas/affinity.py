"""Which agent a request is about, before any engine has seen it."""

import hashlib
from collections.abc import Mapping
from typing import Any

from kvmem_core import wire
from kvmem_core.cache.naming import default_agent, scoped_agent
from kvmem_core.chat.prompt.messages import as_text, clean_messages
from kvmem_core.chat.prompt.volatile import find_moves, with_pointers
from kvmem_core.errors import InvalidRequestError
from kvmem_core.options import Options
from kvmem_core.server.protocols.completions.request import Completion
from kvmem_core.server.protocols.fields import Json
from kvmem_core.server.protocols.messages.request import MessageRequest
from kvmem_core.server.protocols.responses.request import ResponseRequest

_IDENTITY = ("agent", "user", "cache_salt", "volatile")


def routing_key(
    path: str,
    fields: Mapping[str, Any],
    session: str | None,
    namespace: str,
    records: Mapping[str, Json] | None = None,
) -> str:
    """Hash a request's agent, alike on every route. Empty if it has none: any replica will do.

    `records` are the stored responses that the request refers to.
    """
    try:
        if path.startswith("/v1/agents/"):
            agent = fields.get("id")
        elif path == "/v1/chat/completions":
            agent = _agent(*Completion.parse(fields).arguments(session)[:2])
        elif path in ("/v1/responses", "/v1/responses/compact"):
            agent = _agent(*ResponseRequest.parse(fields).arguments(session, records or {})[:2])
        elif path == "/v1/messages":
            agent = _agent(*MessageRequest.parse(fields).arguments(session)[:2])
        elif path.startswith("/v1/engine/"):
            agent = _agent(fields.get("messages"), fields)
        else:
            agent = None
    except InvalidRequestError:  # a replica says why
        return ""
    name = [fields.get("namespace") or namespace, agent]
    return hashlib.sha256(wire.dumps(name)).hexdigest()[:32] if agent else ""


def _agent(messages: Any, given: Mapping[str, Any]) -> str:
    """Work out the id as the engine will."""
    options = Options.parse({name: given.get(name) for name in _IDENTITY})
    agent = options.agent
    if agent is None:
        first = as_text(clean_messages(messages[:1] if isinstance(messages, list) else None))
        agent = default_agent(with_pointers(first, find_moves(first, options.volatile)))
    return scoped_agent(agent, options.user, options.cache_salt)
