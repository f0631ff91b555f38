"""An engine's settings, from arguments and `KVMEM_<NAME>` variables."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import platformdirs

from kvmem_core.errors import InvalidRequestError
from kvmem_core.options import check_name, check_number, reject_unknown


class EngineArguments(TypedDict, total=False):
    """The keywords of `Engine`. None means the environment's value, else the default."""

    cache_dir: str | os.PathLike[str] | None
    namespace: str | None
    kv_bits: int | None
    memory_budget: int | str | None
    disk_budget: int | str | None
    share_prefixes: bool | None
    remote_cache: str | None
    adapter_path: str | os.PathLike[str] | None
    trust_remote_code: bool | None
    kernels: str | None
    prefill_chunk: int | None
    max_batch: int | None
    prefetch: bool | None
    progress: bool | None


@dataclass(frozen=True)
class Config:
    """Checked `EngineArguments`. What is still None is chosen once the device is known."""

    cache_dir: Path = field(default_factory=lambda: platformdirs.user_cache_path("kvmem"))
    namespace: str = "default"
    kv_bits: int = 4
    memory_budget: int | None = None
    disk_budget: int = 20 * 2**30
    share_prefixes: bool = True
    remote_cache: str | None = None
    adapter_path: Path | None = None
    trust_remote_code: bool = False
    kernels: str | None = None
    prefill_chunk: int | None = None
    max_batch: int = 32
    prefetch: bool = True
    progress: bool | None = None

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> "Config":
        reject_unknown(arguments, list(_PARSERS))
        values = {}
        for name, parse in _PARSERS.items():
            variable = f"KVMEM_{name.upper()}"
            if arguments.get(name) is not None:
                values[name] = parse(name, arguments[name])
            elif os.environ.get(variable):
                values[name] = parse(variable, os.environ[variable])
        return cls(**values)


_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(name: str, value: Any) -> int:
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        value = float(number) * (1024 if binary else 1000) ** power
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return int(value)
    raise InvalidRequestError(f"{name} must be bytes or a size such as '2GiB', not {value!r}")


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def _path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        raise InvalidRequestError(f"{name} must be a path, not {value!r}")
    return Path(os.path.expanduser(value)).absolute()


_URL = re.compile(r"s3://[\w.-]+(/(?!\.\.?(/|$))[^/?#]+)*|file:///.+")


def _url(name: str, value: Any) -> str:
    if (
        not isinstance(value, str)
        or not value.isprintable()
        or not _URL.fullmatch(value.rstrip("/"))
    ):
        # The value is left out, since a wrong one may hold a password.
        raise InvalidRequestError(
            f"{name} must look like 's3://bucket/prefix' or 'file:///shared/folder'. "
            "The endpoint and the keys go in the AWS_* variables"
        )
    return value.rstrip("/")


def _flag(name: str, value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise InvalidRequestError(f"{name} must be true or false, not {value!r}")
    return word in ("1", "true", "yes", "on")


def _count(name: str, value: Any) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    check_number(name, value, int, 1, math.inf)
    return value


def _one_of(*choices: Any) -> Callable[[str, Any], Any]:
    def parse(name: str, value: Any) -> Any:
        for choice in choices:
            if str(value).strip() == str(choice):
                return choice
        raise InvalidRequestError(f"{name} must be one of {list(choices)}, not {value!r}")

    return parse


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "cache_dir": _path,
    "namespace": check_name,
    "kv_bits": _one_of(4, 8, 16),
    "memory_budget": parse_size,
    "disk_budget": parse_size,
    "share_prefixes": _flag,
    "remote_cache": _url,
    "adapter_path": _path,
    "trust_remote_code": _flag,
    "kernels": _one_of("portable", "cpu", "cuda"),
    "prefill_chunk": _count,
    "max_batch": _count,
    "prefetch": _flag,
    "progress": _flag,
}
