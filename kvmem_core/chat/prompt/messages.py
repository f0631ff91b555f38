"""A caller's messages, checked and copied into one plain OpenAI shape."""

import json
from collections.abc import Mapping
from typing import Any

from kvmem_core import limits
from kvmem_core.chat.values import Copier, Json, describe, dumps, mapping, sequence
from kvmem_core.errors import InvalidRequestError

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_BLOCKS = ("reasoning", "thinking", "redacted_thinking")


def clean_messages(messages: Any, copier: Copier) -> list[Json]:
    """Cleaning the result again changes nothing, so stored messages give the same tokens."""
    given = sequence(messages, "messages")
    if not given:
        raise InvalidRequestError("messages is empty")
    if len(given) > limits.MAX_MESSAGES:
        raise InvalidRequestError(f"there are more than {limits.MAX_MESSAGES} messages")
    return [_message(message, f"messages[{at}]", copier) for at, message in enumerate(given)]


def call_entry(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _message(value: Any, where: str, copier: Copier) -> Json:
    message = mapping(value, where)
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise InvalidRequestError(
            f"{where}.role must be one of {', '.join(_ROLES)}, not {describe(role)}"
        )
    if "content" not in message and role != "assistant":
        raise InvalidRequestError(f"{where} has no content")
    clean: Json = {
        "role": "system" if role == "developer" else str.__str__(role),
        "content": _content(message.get("content"), f"{where}.content", copier),
    }
    for field in ("name", "tool_call_id") if role == "tool" else ("name",):
        given = message.get(field)
        if given is not None and (text := copier.text(given, f"{where}.{field}")):
            clean[field] = text
    given = message.get("tool_calls")
    if given is not None and (calls := sequence(given, f"{where}.tool_calls")):
        if role != "assistant":
            raise InvalidRequestError(f"{where} has tool_calls, but its role is {role!r}")
        clean["tool_calls"] = [
            _call(call, f"{where}.tool_calls[{at}]", copier) for at, call in enumerate(calls)
        ]
    return clean


def _content(content: Any, where: str, copier: Copier) -> str:
    if content is None:
        return ""
    if not isinstance(content, list | tuple):
        return copier.text(content, where)
    texts = []
    for at, block in enumerate(content):
        if not isinstance(block, Mapping):
            texts.append(copier.text(block, f"{where}[{at}]"))
            continue
        kind = copier.text(block.get("type"), f"{where}[{at}].type")
        if field := _TEXT_FIELDS.get(kind):
            texts.append(copier.text(block.get(field), f"{where}[{at}].{field}"))
        elif kind not in _REASONING_BLOCKS:
            raise InvalidRequestError(
                f"{where}[{at}] is a block of type {describe(kind)}; only text is supported"
            )
    return "\n".join(texts)


def _call(value: Any, where: str, copier: Copier) -> Json:
    call = mapping(value, where)
    function = mapping(call.get("function"), f"{where}.function")
    call_id = call.get("id")
    return call_entry(
        "" if call_id is None else copier.text(call_id, f"{where}.id"),
        copier.text(function.get("name"), f"{where}.function.name"),
        _arguments(function.get("arguments"), f"{where}.function.arguments", copier),
    )


def _arguments(value: Any, where: str, copier: Copier) -> str:
    """Always a JSON object in one spelling, however a framework serialised it."""
    if value is None:
        return "{}"
    if isinstance(value, str):
        text = copier.text(value, where)
        try:
            value = json.loads(text.strip() or "{}", parse_constant=str)
        except RecursionError:
            raise InvalidRequestError(f"{where} is nested too deep") from None
        except ValueError:
            value = None
        if not isinstance(value, dict):
            # Frameworks send an invalid call back with its error, for the model to try again.
            value = {"raw": text}
    return dumps(copier.data(mapping(value, where), where))
