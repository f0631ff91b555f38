"""What the model wrote before its tool calls. CrewAI's history keeps only the calls."""

import collections
import threading
from typing import Any

from kvmem import Reply

_REMEMBERED = 4096

_lock = threading.Lock()
_by_call_id: collections.OrderedDict[str, dict[str, str]] = collections.OrderedDict()


def remember(call_id: str, reply: Reply) -> None:
    """Keep the reply's reasoning and text under the id of its first call."""
    fields = {"reasoning_content": reply.reasoning, "content": reply.text}
    fields = {name: text for name, text in fields.items() if text}
    if fields:
        with _lock:
            _by_call_id[call_id] = fields
            if len(_by_call_id) > _REMEMBERED:
                _by_call_id.popitem(last=False)


def restored(message: dict[str, Any]) -> dict[str, Any]:
    """Fill the message's empty reasoning and text with those remembered for its first call."""
    match message:
        case {"tool_calls": [{"id": str(call_id)}, *_]}:
            fields = _by_call_id.get(call_id, {})
            return message | {name: message.get(name) or text for name, text in fields.items()}
    return message
