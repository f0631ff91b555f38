"""What the model wrote before its tool calls. CrewAI's history keeps only the calls."""

import weakref
from typing import Any

from kvmem import Reply


class _CallId(str):
    """It carries the reply's text, which thus lives no longer than the history that has the id."""

    fields: dict[str, str]


_live_ids: weakref.WeakValueDictionary[str, _CallId] = weakref.WeakValueDictionary()


def carrying(call_id: str, reply: Reply) -> str:
    """Return an equal id, by which `restored` finds the reply's reasoning and text."""
    carrier = _CallId(call_id)
    fields = {"reasoning_content": reply.reasoning, "content": reply.text}
    carrier.fields = {name: text for name, text in fields.items() if text}
    _live_ids[call_id] = carrier
    return carrier


def restored(message: dict[str, Any]) -> dict[str, Any]:
    """Fill the message's empty reasoning and text with those that its first call carries."""
    match message:
        case {"tool_calls": [{"id": str(call_id)}, *_]} if carrier := _live_ids.get(call_id):
            fields = carrier.fields.items()
            return message | {name: message.get(name) or text for name, text in fields}
    return message
