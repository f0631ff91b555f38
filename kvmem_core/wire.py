"""Values and errors as JSON, for the server and the client."""

import dataclasses
import functools
import ipaddress
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pydantic import ConfigDict, TypeAdapter

from kvmem_core import errors
from kvmem_core.types import TokenLogprob


class ErrorKind(NamedTuple):
    error: type[errors.KVMemError]
    status: int
    code: str


# A subclass stands before its parent.
KINDS = (
    ErrorKind(errors.ContextLengthError, 400, "context_length_exceeded"),
    ErrorKind(errors.UnknownAgentError, 404, "agent_not_found"),
    ErrorKind(errors.InvalidRequestError, 400, "invalid_request"),
    ErrorKind(errors.UnsupportedModelError, 400, "unsupported_model"),
    ErrorKind(errors.QueueFullError, 429, "queue_full"),
    ErrorKind(errors.CapacityError, 413, "memory_budget_exceeded"),
    ErrorKind(errors.StorageError, 507, "storage_error"),
    ErrorKind(errors.EngineClosedError, 503, "engine_closed"),
    ErrorKind(errors.RequestTimeoutError, 504, "timeout"),
    ErrorKind(errors.KVMemError, 500, "server_error"),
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
    if isinstance(value, TokenLogprob):
        return vars(value) | {"pieces": {id: data.hex() for id, data in value.pieces.items()}}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return vars(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


@functools.cache
def reader(kind: Any) -> Callable[[Any], Any]:
    """Make the function that rebuilds a value from its JSON. It drops a newer server's fields."""
    # In a tuple, since pydantic takes no config for a dataclass itself.
    adapter = TypeAdapter(tuple[kind], config=ConfigDict(val_json_bytes="hex"))
    return lambda data: adapter.validate_python((data,))[0]


def read_error(data: Mapping[str, Any]) -> errors.KVMemError:
    known = {kind.code: kind.error for kind in KINDS}
    fallback = errors.KVMemError if data["type"] == "server_error" else errors.InvalidRequestError
    kind = known.get(data["code"], fallback)
    if kind is errors.ContextLengthError and "memory_budget" in data["message"]:
        kind = errors.PromptOverBudgetError  # it shares the code that other clients know
    return kind(data["message"])
