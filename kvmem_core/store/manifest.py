"""Branches and models as JSON, for exports and the shared tier. What is read back is checked."""

import math
from typing import Any

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import Fence, Tokens
from kvmem_core.cache.messages import text_of
from kvmem_core.cache.naming import Name
from kvmem_core.options import check_name
from kvmem_core.store.models import ModelRecord

# What reading JSON of the wrong shape can raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def require(condition: object) -> None:
    if not condition:
        raise ValueError


def whole(value: Any, low: int, high: int) -> int:
    require(type(value) is int and low <= value <= high)
    return value


def real(value: Any) -> float:
    require(type(value) is float and math.isfinite(value))
    return value


def read_model(stored: Any) -> ModelRecord:
    name, base = (check_name(field, stored[field]) for field in ("name", "base"))
    return ModelRecord(name, base, [real(x) for x in stored["probe"]])


def describe(branch: Branch) -> dict[str, Any]:
    fields = ("messages", "rendering", "stem", "checkpoints", "fences")
    return {field: getattr(branch, field) for field in fields}


def read_branch(stored: Any, tokens: Tokens) -> Branch:
    """Return a branch with no owner, model, time or pages yet."""
    require(isinstance(stored["messages"], list) and stored["messages"])
    for message in stored["messages"]:
        require(isinstance(message["role"], str))
        text_of(message)  # raises if a block is malformed
        require(all(isinstance(call, dict) for call in message.get("tool_calls") or ()))
    for index, start, end in stored["rendering"].get("moved", ()):
        text = stored["messages"][whole(index, 0, len(stored["messages"]))]["content"]
        require(isinstance(text, str) and whole(start, 0, whole(end, 0, len(text))) >= 0)
    stem = whole(stored["stem"], 0, len(tokens))
    checkpoints = tuple(whole(position, 0, len(tokens)) for position in stored["checkpoints"])
    fences = tuple(Fence(int(at), str(secret)) for at, secret in stored.get("fences", ()))
    text = (stored["messages"], stored["rendering"])
    return Branch(Name("", ""), "", "", tokens, stem, checkpoints, {}, *text, 0.0, fences=fences)
