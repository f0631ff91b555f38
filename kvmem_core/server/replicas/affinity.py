"""Which agent a request is about, before any engine has seen it."""

import hashlib
from collections.abc import Mapping
from typing import Any

from kvmem_core import wire
from kvmem_core.engine.prepare import default_agent
from kvmem_core.errors import InvalidRequestError
from kvmem_core.server.protocols.fields import agent_id, first_message


def routing_key(path: str, fields: Mapping[str, Any], session: str | None, namespace: str) -> str:
    """The same for one agent on every route. Empty if there is none: a replica then says why."""
    try:
        if path.startswith("/v1/agents/"):
            agent = fields.get("id")
        elif path == "/v1/chat/completions":
            agent = agent_id(fields.get("prompt_cache_key"), session) or _unnamed(fields)
        else:
            agent = fields.get("agent") or _unnamed(fields)
    except InvalidRequestError:
        return ""
    name = [fields.get("namespace") or namespace, agent]
    return hashlib.sha256(wire.dumps(name)).hexdigest()[:32] if agent else ""


def _unnamed(fields: Mapping[str, Any]) -> str:
    return default_agent(first_message(fields.get("messages")))
