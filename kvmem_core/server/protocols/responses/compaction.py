"""Shortening a conversation: the model writes a summary, which replaces all but the questions."""

import time
import uuid

from kvmem_core.errors import ContextLengthError, KVMemError
from kvmem_core.server.protocols.body import Arguments
from kvmem_core.server.protocols.fields import Json
from kvmem_core.server.protocols.reports import extras
from kvmem_core.server.protocols.responses import stored
from kvmem_core.server.protocols.responses.items import PLAIN
from kvmem_core.server.protocols.responses.listing import with_ids
from kvmem_core.server.protocols.responses.reply import usage_of
from kvmem_core.types import Reply

_REQUEST = (
    "Summarize this conversation, so that you can go on from the summary alone. Say what was "
    "asked, what has been done and found out, and what is left to do. Keep names, paths and "
    "numbers exact."
)
_KEPT_ROLES = ("system", "developer", "user")


def asking_for_summary(arguments: Arguments) -> Arguments:
    """The tools stay in the prompt, and the request comes last, so the cache holds."""
    messages = [*arguments.messages, {"role": "user", "content": _REQUEST}]
    options = arguments.options | {"tool_choice": "none", "response_format": None}
    return Arguments(messages, options, arguments.toolbox)


def compacted(items: list[Json], reply: Reply, arguments: Arguments) -> Json:
    """Write the answer. Its `output` is the input of the next request."""
    if reply.finish_reason == "length":
        raise ContextLengthError("the prompt is too long to leave room for its summary")
    if not reply.text.strip():
        raise KVMemError("the model wrote an empty summary")
    id = stored.new_id()
    kept = [item for item in items if item.get("role") in _KEPT_ROLES]
    summary = {
        "type": "compaction",
        "id": f"cmp_{uuid.uuid4().hex}",
        "encrypted_content": PLAIN + reply.text,
    }
    return {
        "id": id,
        "object": "response.compaction",
        "created_at": int(time.time()),
        "output": [*with_ids(kept, id), summary],
        "usage": usage_of(reply),
        "kvmem": extras(reply, arguments),
    }
