"""The options of a set of replicas, checked before any of them starts."""

import contextlib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvmem_core import limits
from kvmem_core.config import Config, EngineArguments
from kvmem_core.errors import InvalidRequestError
from kvmem_core.options import check_number, reject_unknown
from kvmem_core.server.access import Access, gather_keys

_OWN = (
    *("model", "num_replicas", "num_gpus", "num_cpus", "max_requests"),
    *("api_key", "api_key_file", "allow_host"),
)


@dataclass(frozen=True)
class Settings:
    """`engine` stays as it was given, so that each replica fills it in from its own machine."""

    model: str
    engine: dict[str, Any] = field(repr=False)
    access: Access
    max_requests: int
    num_replicas: int
    num_cpus: float
    num_gpus: float | None

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> "Settings":
        """A command line gives every value as text."""
        reject_unknown(arguments, [*_OWN, *EngineArguments.__annotations__])
        given = {name: value for name, value in arguments.items() if value is not None}
        engine = {name: value for name, value in given.items() if name not in _OWN}
        Config.parse(engine)
        if not (model := _path(given, "model")):
            raise InvalidRequestError("give model, a Hugging Face id or a folder")
        file = _path(given, "api_key_file")
        keys = gather_keys(_texts(given, "api_key"), Path(file) if file else None)
        most = limits.MAX_QUEUED_REQUESTS
        return cls(
            model=model,
            engine=engine,
            access=Access.parse(keys=keys, hosts=_texts(given, "allow_host")),
            max_requests=_number(given, "max_requests", most, int, 1, most),
            num_replicas=_number(given, "num_replicas", 1, int, 1),
            num_cpus=_number(given, "num_cpus", 1, float, 0),
            num_gpus=_number(given, "num_gpus", None, float, 0),
        )


def _path(given: Mapping[str, Any], name: str) -> str:
    value = given.get(name, os.environ.get(f"KVMEM_{name.upper()}", ""))
    if not isinstance(value, str | os.PathLike):
        raise InvalidRequestError(f"{name} must be a string, not {value!r}")
    return os.fspath(value)


def _texts(given: Mapping[str, Any], name: str) -> list[str]:
    value = given.get(name, [])
    texts = value.split(",") if isinstance(value, str) else value
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise InvalidRequestError(f"{name} must be a string or a list of them")
    return list(texts)


def _number(
    given: Mapping[str, Any], name: str, default: Any, kind: type, low: int, high: float = math.inf
) -> Any:
    if (value := given.get(name)) is None:
        return default
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = kind(value)
    check_number(name, value, kind, low, high)
    return value
