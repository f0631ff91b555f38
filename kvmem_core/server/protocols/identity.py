"""Who is calling: the agent, and the end user behind it."""

import contextlib
import json
import re
from typing import Any

from kvmem_core import limits
from kvmem_core.cache.naming import text_hash
from kvmem_core.options import check_name

# Claude Code's `metadata.user_id` is JSON, or in older versions this text.
_WITH_SESSION = re.compile(r"(user_\w+_account_[\w-]*)_session_[\w-]+")


def agent_id(key: Any, session: str | None) -> str | None:
    """Return the id that the caller gave, as `prompt_cache_key` or else as `X-Session-ID`."""
    if key not in (None, ""):
        return check_name("prompt_cache_key", key)
    if not session:
        return None
    with contextlib.suppress(UnicodeError):  # headers are read as Latin-1, but most are UTF-8
        session = session.encode("latin-1").decode()
    return check_name("X-Session-ID", session)


def end_user(user: Any, *others: Any) -> str | None:
    """Make the engine's `user` from all the fields that name one. Each of them counts."""
    names = [None if name == "" else name for name in (user, *others)]
    while names and names[-1] is None:
        names.pop()
    if not names:
        return None
    if names == [user] and isinstance(user, str) and len(user) <= limits.MAX_NAME_CHARS:
        return user
    return text_hash(json.dumps(names))


def without_session(user_id: str) -> str:
    """Keep the part of Claude Code's `user_id` that is the same in every session."""
    if len(user_id) > limits.MAX_NAME_CHARS:
        return user_id
    if found := _WITH_SESSION.fullmatch(user_id):
        return found[1]
    with contextlib.suppress(ValueError):
        parsed = json.loads(user_id)
        if isinstance(parsed, dict) and parsed.keys() >= {"device_id", "account_uuid"}:
            return json.dumps([parsed["device_id"], parsed["account_uuid"]])
    return user_id
