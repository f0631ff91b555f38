"""Conversions to and from OpenAI's shapes that several adapters need."""

import json
from typing import Any

from pydantic import BaseModel

from kvmem import InvalidToolCall, Reply


def with_cues(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add "Continue." after an assistant's message that nobody answered.

    The framework wants a new reply there, and the engine would continue the old one. The cue
    stays in later prompts, so that their prefix is unchanged.
    """
    cued = []
    for index, message in enumerate(messages):
        cued.append(message)
        if all(m.get("role") == "assistant" for m in messages[index : index + 2]):
            cued.append({"role": "user", "content": "Continue."})
    return cued


def to_tool_choice(choice: Any) -> Any:
    """Turn a tool's name into the choice of that tool. Anything else stays as it is."""
    if isinstance(choice, str) and choice not in ("auto", "required", "none"):
        return {"type": "function", "function": {"name": choice}}
    return choice


def to_response_format(output: Any) -> Any:
    """Turn a pydantic class into a `response_format`. Anything else stays as it is."""
    if isinstance(output, type) and issubclass(output, BaseModel):
        schema = {"name": output.__name__, "schema": output.model_json_schema()}
        return {"type": "json_schema", "json_schema": schema}
    return output


def resolve_logprobs(options: dict[str, Any]) -> None:
    """Fold OpenAI's `logprobs` switch into `top_logprobs`, the engine's one option for both."""
    if (wanted := options.pop("logprobs")) is not None:
        options["top_logprobs"] = (options["top_logprobs"] or 0) if wanted else None


def calls_of(reply: Reply) -> list[tuple[str, str, str]]:
    """Return each call's id, name and arguments as text. An invalid call's are never JSON.

    The frameworks answer such arguments with an error result, and run nothing.
    """
    calls = [(c.id, c.name, json.dumps(c.arguments, ensure_ascii=False)) for c in reply.tool_calls]
    return calls + [(c.id, c.name or "unknown", _not_json(c)) for c in reply.invalid_tool_calls]


def _not_json(call: InvalidToolCall) -> str:
    try:
        json.loads(call.arguments or "{}")  # CrewAI reads none at all as an empty object
    except ValueError:
        return call.arguments
    return f"{call.arguments} ({call.error})"
