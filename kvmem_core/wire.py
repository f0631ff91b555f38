"""Values and errors as JSON, for the server and the client."""

import dataclasses
import ipaddress
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from kvmem_core import errors
from kvmem_core.types import (
    CacheInfo,
    Chunk,
    InvalidToolCall,
    Reply,
    Timing,
    TokenLogprob,
    ToolCall,
    Usage,
)

T = TypeVar("T")


class Kind(NamedTuple):
    error: type[errors.KVMemError]
    status: int
    code: str


# A subclass stands before its parent.
KINDS = (
    Kind(errors.ContextLengthError, 400, "context_length_exceeded"),
    Kind(errors.UnknownAgentError, 404, "agent_not_found"),
    Kind(errors.InvalidRequestError, 400, "invalid_request"),
    Kind(errors.UnsupportedModelError, 400, "unsupported_model"),
    Kind(errors.QueueFullError, 429, "queue_full"),
    Kind(errors.CapacityError, 413, "memory_budget_exceeded"),
    Kind(errors.StorageError, 507, "storage_error"),
    Kind(errors.EngineClosedError, 503, "engine_closed"),
    Kind(errors.KVMemError, 500, "server_error"),
)


def is_loopback(host: str) -> bool:
    """By its spelling alone: what any other name resolves to can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def dumps(value: Any) -> bytes:
    """ASCII, so that a lone surrogate travels, and no character can be taken for a line's end."""
    return json.dumps(value, separators=(",", ":"), default=_plain).encode()


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return vars(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def read(kind: type[T], data: Mapping[str, Any]) -> T:
    """A flat dataclass. Fields that a newer server has added are left out."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in data.items() if name in names})


def read_reply(data: Mapping[str, Any]) -> Reply:
    steps = data["logprobs"]
    nested = {
        "usage": read(Usage, data["usage"]),
        "timing": read(Timing, data["timing"]),
        "cache": read(CacheInfo, data["cache"]),
        "tool_calls": [read(ToolCall, call) for call in data["tool_calls"]],
        "invalid_tool_calls": [read(InvalidToolCall, call) for call in data["invalid_tool_calls"]],
        "logprobs": None if steps is None else [_read_logprob(step) for step in steps],
    }
    return read(Reply, {**data, **nested})


def _read_logprob(data: Mapping[str, Any]) -> TokenLogprob:
    top = {int(token): logprob for token, logprob in data["top"].items()}
    return read(TokenLogprob, {**data, "top": top})


def read_chunk(data: Mapping[str, Any]) -> Chunk:
    nested = {
        "tool_calls": [read(ToolCall, call) for call in data["tool_calls"]],
        "reply": data["reply"] and read_reply(data["reply"]),
    }
    return read(Chunk, {**data, **nested})


def read_error(data: Mapping[str, Any]) -> errors.KVMemError:
    known = {kind.code: kind.error for kind in KINDS}
    fallback = errors.KVMemError if data["type"] == "server_error" else errors.InvalidRequestError
    return known.get(data["code"], fallback)(data["message"])
