"""Conversions to and from OpenAI's shapes that several adapters need."""

import json
from typing import Any

from pydantic import BaseModel

from kvmem import InvalidToolCall, Reply

_CUE = {"role": "user", "content": "Continue."}


def with_cues(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add "Continue." after an assistant's message that nobody answered.

    The framework wants a new reply there, and the engine would continue the old one. The cue
    stays in later prompts, so that their prefix is unchanged.
    """
    cued = []
    for index, message in enumerate(messages):
        cued.append(message)
        is_last = index == len(messages) - 1
        unanswered = is_last or messages[index + 1].get("role") == "assistant"
        if message.get("role") == "assistant" and unanswered:
            cued.append(_CUE)
    return cued


def without_last_cue(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Undo `with_cues` at the end, for a history that is primed and not yet answered."""
    return messages[:-1] if messages and messages[-1] is _CUE else messages


def tool_call(id: str | None, name: str | None, arguments: Any) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def named_tool(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name}}


def image_block(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def to_content(blocks: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Join blocks into one string if all are text."""
    if any(block["type"] != "text" for block in blocks):
        return blocks
    return "\n".join(block["text"] for block in blocks)


def to_tool_choice(choice: Any) -> Any:
    """Turn a tool's name into the choice of that tool. Anything else stays as it is."""
    if isinstance(choice, str) and choice not in ("auto", "required", "none"):
        return named_tool(choice)
    return choice


def to_response_format(output: Any) -> Any:
    """Turn a pydantic class into a `response_format`. Anything else stays as it is."""
    if isinstance(output, type) and issubclass(output, BaseModel):
        schema = {"name": output.__name__, "schema": output.model_json_schema()}
        return {"type": "json_schema", "json_schema": schema}
    return output


def resolve_logprobs(options: dict[str, Any]) -> None:
    """Fold OpenAI's `logprobs` switch into `top_logprobs`, the engine's one option for both."""
    wanted = options.pop("logprobs")
    if wanted is not None:
        options["top_logprobs"] = (options["top_logprobs"] or 0) if wanted else None


def calls_of(reply: Reply) -> list[tuple[str, str, str]]:
    """Return each call's id, name and arguments as text. An invalid call's are never JSON.

    The frameworks answer such arguments with an error result, and run nothing.
    """
    valid = [
        (call.id, call.name, json.dumps(call.arguments, ensure_ascii=False))
        for call in reply.tool_calls
    ]
    invalid = [
        (call.id, call.name or "unknown", _not_json(call)) for call in reply.invalid_tool_calls
    ]
    return valid + invalid


def _not_json(call: InvalidToolCall) -> str:
    """Return the call's arguments, with its error appended if they would parse as JSON."""
    try:
        json.loads(call.arguments or "{}")  # CrewAI reads empty arguments as {}
    except ValueError:
        return call.arguments
    return f"{call.arguments} ({call.error})"
