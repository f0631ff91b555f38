"""Which agent a request is about, before any engine has seen it."""

import hashlib
from collections.abc import Mapping
from typing import Any

from kvmem_core import wire
from kvmem_core.cache.naming import default_agent
from kvmem_core.errors import InvalidRequestError
from kvmem_core.server.protocols.fields import Json, agent_id, first_message
from kvmem_core.server.protocols.messages.request import MessageRequest
from kvmem_core.server.protocols.responses.request import ResponseRequest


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
            agent = agent_id(fields.get("prompt_cache_key"), session) or _unnamed(fields)
        elif path == "/v1/responses":
            agent = ResponseRequest.parse(fields).arguments(session, records or {}).options["agent"]
        elif path == "/v1/messages":
            agent = MessageRequest.parse(fields).arguments(session).options["agent"]
        elif path.startswith("/v1/engine/"):
            agent = fields.get("agent") or _unnamed(fields)
        else:
            agent = None
    except InvalidRequestError:  # a replica says why
        return ""
    name = [fields.get("namespace") or namespace, agent]
    return hashlib.sha256(wire.dumps(name)).hexdigest()[:32] if agent else ""


def _unnamed(fields: Mapping[str, Any]) -> str:
    return default_agent(first_message(fields.get("messages")))
