"""Agents' names, and the ids that callers get when they give none."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kvmem_core import limits

_DEFAULT_ID = re.compile(r"(system|chat)/[0-9a-f]{12}(\+[0-9a-f]{12})?")


class Name(NamedTuple):
    namespace: str
    agent: str

    @property
    def digest(self) -> str:
        """Stands for the name in paths and in the catalog."""
        return text_hash(json.dumps(self))[:32]

    @property
    def is_default(self) -> bool:
        """Whether the id was made from a first message alone, so that strangers may share it."""
        return bool(_DEFAULT_ID.fullmatch(self.agent))


def default_agent(messages: Sequence[Mapping[str, Any]]) -> str:
    """Make an id from a hash of the system prompt, or else of the first message."""
    kind = "system" if messages[0]["role"] == "system" else "chat"
    return f"{kind}/{text_hash(str(messages[0].get('content')))[:12]}"


def scoped_agent(agent: str, user: str | None, cache_salt: str | None) -> str:
    """Add hashes of the salt and the end user to an id, unless it has them from an earlier turn."""
    marks = {"+": cache_salt, "@": user}
    suffix = "".join(mark + text_hash(value)[:12] for mark, value in marks.items() if value)
    return agent.removesuffix(suffix)[: limits.MAX_NAME_CHARS - len(suffix)] + suffix


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
