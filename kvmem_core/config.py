"""An engine's settings, from arguments and `KVMEM_<NAME>` variables."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import platformdirs
from pydantic import BeforeValidator, ByteSize, Field, PlainValidator, StrictInt

from kvmem_core.options import Label
from kvmem_core.validation import must_be, reject_unknown, validate


class EngineArguments(TypedDict, total=False):
    """The keywords of `Engine`. None means the environment's value, else the default.

    Type checkers cannot derive this from `Config`, so a test keeps their names the same.
    """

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
    context_length: int | None
    revision: str | None
    wire_weights: bool | None
    speculate: bool | None
    image_sources: str | Sequence[str | os.PathLike[str]] | None


_URL = re.compile(r"s3://[\w.-]+(/(?!\.\.?(/|$))[^/?#]+)*|file:///.+")


class _ByteSize(ByteSize):
    """pydantic ignores what follows a size, so it would read "1,5GB" as one byte."""

    byte_string_re = re.compile(ByteSize.byte_string_pattern + "$")


def _absolute(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        raise ValueError(f"must be a path, not {value!r}")
    return Path(os.path.expanduser(value)).absolute()


def _url(value: Any) -> str:
    url = value.rstrip("/") if isinstance(value, str) else ""
    if not url.isprintable() or not _URL.fullmatch(url):
        # The value is left out, since a wrong one may hold a password.
        raise ValueError(
            "must look like 's3://bucket/prefix' or 'file:///shared/folder'. "
            "The endpoint and the keys go in the AWS_* variables"
        )
    return url


def _sources(value: Any) -> tuple[str, ...]:
    """Take web addresses and folders, in a list or with commas between them."""
    listed = value.split(",") if isinstance(value, str) else value
    sources = []
    for source in listed if isinstance(listed, list | tuple) else [listed]:
        source = source.strip() if isinstance(source, str) else source
        is_web = isinstance(source, str) and re.match(r"https?://[^/]", source)
        sources.append(source if is_web else str(_absolute(source)))
    return tuple(sources)


def _as_typed(value: Any) -> Any:
    """Read a value as a variable or a flag would spell it: digits are a number."""
    text = str(value).strip()
    return int(text) if text.isdecimal() else text


_typed = BeforeValidator(_as_typed)
_Flag = Annotated[bool, _typed]
_Count = Annotated[StrictInt, Field(ge=1), _typed]
_Path = Annotated[Path, BeforeValidator(_absolute)]
_Size = Annotated[
    int,
    PlainValidator(lambda value: int(validate(_ByteSize, _as_typed(value)))),
    must_be("bytes or a size such as '2GiB'"),
]


@dataclass(frozen=True)
class Config:
    """Checked `EngineArguments`. What is still None is chosen once the device is known."""

    cache_dir: _Path = field(default_factory=lambda: platformdirs.user_cache_path("kvmem"))
    namespace: Label = "default"
    kv_bits: Annotated[Literal[4, 8, 16], _typed] = 4
    memory_budget: _Size | None = None
    disk_budget: _Size = 20 * 2**30
    share_prefixes: _Flag = True
    remote_cache: Annotated[str, BeforeValidator(_url)] | None = None
    adapter_path: _Path | None = None
    trust_remote_code: _Flag = False
    kernels: Annotated[Literal["portable", "cpu", "cuda", "metal"], _typed] | None = None
    prefill_chunk: _Count | None = None
    max_batch: _Count = 32
    prefetch: _Flag = True
    progress: _Flag | None = None
    context_length: _Count | None = None
    revision: Label | None = None
    wire_weights: _Flag = True
    speculate: _Flag = True
    image_sources: Annotated[tuple[str, ...], BeforeValidator(_sources)] = ()

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> "Config":
        """Validate an engine's keywords. The environment fills in those missing or None."""
        reject_unknown(arguments, ENGINE_OPTIONS)
        values = {}
        for name, kind in cls.__annotations__.items():
            variable = f"KVMEM_{name.upper()}"
            if arguments.get(name) is not None:
                values[name] = validate(kind, arguments[name], name)
            elif os.environ.get(variable):
                values[name] = validate(kind, os.environ[variable], variable)
        return cls(**values)


ENGINE_OPTIONS = tuple(option.name for option in fields(Config))


def parse_size(name: str, value: Any) -> int:
    """Return the bytes in a number, or in a size such as "2GiB". Errors call it `name`."""
    return validate(_Size, value, name)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
