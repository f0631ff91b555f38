"""OpenAI's chat request, as the engine's options."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvmem_core.options import check_name, check_number, reject_unknown
from kvmem_core.server.failures import RefusedError

MAX_TOP_LOGPROBS = 20

# These go to the engine as they are. The last three are kvmem's own.
_PASSED = (
    *("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty", "seed"),
    *("stop", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("top_k", "min_p", "namespace"),
)
_TRANSLATED = (
    *("messages", "max_completion_tokens", "logprobs", "top_logprobs", "reasoning_effort"),
    *("prompt_cache_key", "stream", "stream_options"),
)
# None of these could change the reply.
_IGNORED = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_retention", "prompt_cache_options"),
)
# What kvmem lacks, with the values that ask for nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
    "functions": ([],),
    "function_call": ("none",),
}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class Completion:
    messages: Any
    options: dict[str, Any]
    stream: bool
    include_usage: bool

    @classmethod
    def parse(cls, body: Mapping[str, Any], session: str | None) -> "Completion":
        given = {name: value for name, value in body.items() if value is not None}
        reject_unknown(given, [*_PASSED, *_TRANSLATED, *_IGNORED, *_LACKING])
        for name, neutral in _LACKING.items():
            if name in given and given[name] not in neutral:
                raise _unsupported(name, neutral)
        options = {name: given[name] for name in _PASSED if name in given}
        if (count := given.get("max_completion_tokens")) is not None:
            check_number("max_completion_tokens", count, int, 1, float("inf"))
            options["max_tokens"] = count
        options["agent"] = agent_id(given.get("prompt_cache_key", ""), session)
        options["top_logprobs"] = _top_logprobs(given)
        options["reasoning"] = _reasoning(given.get("reasoning_effort"))
        extras = given.get("stream_options", {})
        if not isinstance(extras, dict):
            raise RefusedError("stream_options must be an object", param="stream_options")
        return cls(
            given.get("messages"), options, _flag(given, "stream"), _flag(extras, "include_usage")
        )


def _unsupported(name: str, neutral: tuple[Any, ...]) -> RefusedError:
    if name.startswith("function"):
        message = f"{name} is not supported; use tools and tool_choice"
    else:
        message = f"{name} is not supported" + (f", except as {neutral[0]!r}" if neutral else "")
    return RefusedError(message, code="unsupported_parameter", param=name)


def _flag(given: Mapping[str, Any], name: str) -> bool:
    if not isinstance(value := given.get(name), bool | None):
        raise RefusedError(f"{name} must be true or false, not {value!r}", param=name)
    return bool(value)


def agent_id(key: Any, session: str | None) -> str | None:
    if key != "":
        return check_name("prompt_cache_key", key)
    if not session:
        return None
    try:  # headers are read as Latin-1, but most programs write UTF-8
        return check_name("X-Session-ID", session.encode("latin-1").decode())
    except UnicodeError:
        return check_name("X-Session-ID", session)


def _top_logprobs(given: Mapping[str, Any]) -> int | None:
    count = given.get("top_logprobs", 0)
    check_number("top_logprobs", count, int, 0, MAX_TOP_LOGPROBS)
    if _flag(given, "logprobs"):
        return count
    if count:
        raise RefusedError("top_logprobs needs logprobs to be true", param="top_logprobs")
    return None


def _reasoning(effort: Any) -> bool | None:
    if effort is not None and effort not in _EFFORTS:
        message = f"reasoning_effort must be one of {', '.join(_EFFORTS)}, not {effort!r}"
        raise RefusedError(message, param="reasoning_effort")
    return None if effort is None else effort not in _EFFORTS[:2]
