"""The options of a set of replicas, checked before any of them starts."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from kvmem_core import limits
from kvmem_core.config import Config, EngineArguments
from kvmem_core.errors import InvalidRequestError
from kvmem_core.server.access import Access, gather_keys
from kvmem_core.server.defaults import request_defaults
from kvmem_core.validation import must_be, reject_unknown, validate

_MOST = limits.MAX_QUEUED_REQUESTS
_Path = Annotated[str, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, Path) else v)]
_Texts = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value),
    must_be("a string or a list of them"),
]


class _Arguments(BaseModel):
    """Those that are not the engine's. A command line gives every value as text."""

    model: _Path = ""
    embedding_model: _Path = ""
    api_key_file: _Path = ""
    api_key: _Texts = ()
    allow_host: _Texts = ()
    max_requests: Annotated[int, Field(ge=1, le=_MOST), must_be(f"between 1 and {_MOST}")] = _MOST
    volatile: Any = None
    num_replicas: Annotated[int, Field(ge=1)] = 1
    num_cpus: Annotated[float, Field(ge=0)] = 1
    num_gpus: Annotated[float, Field(ge=0)] | None = None


@dataclass(frozen=True)
class Settings:
    """`engine` stays as it was given, so that each replica fills it in from its own machine."""

    model: str
    embedding_model: str | None
    engine: dict[str, Any] = field(repr=False)
    access: Access
    max_requests: int
    defaults: dict[str, Any]
    num_replicas: int
    num_cpus: float
    num_gpus: float | None

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> "Settings":
        """Validate the application's `args`, and fill them in from the environment."""
        reject_unknown(arguments, [*_Arguments.model_fields, *EngineArguments.__annotations__])
        given = {name: value for name, value in arguments.items() if value is not None}
        engine = {k: v for k, v in given.items() if k not in _Arguments.model_fields}
        Config.parse(engine)
        for name in ("model", "embedding_model", "api_key_file"):
            given.setdefault(name, os.environ.get(f"KVMEM_{name.upper()}", ""))
        own: _Arguments = validate(_Arguments, given)
        if not own.model:
            raise InvalidRequestError("give model, a Hugging Face id or a folder")
        keys = gather_keys(own.api_key, Path(own.api_key_file) if own.api_key_file else None)
        return cls(
            model=own.model,
            embedding_model=own.embedding_model or None,
            engine=engine,
            access=Access.parse(keys=keys, hosts=own.allow_host),
            max_requests=own.max_requests,
            defaults=request_defaults(own.volatile),
            num_replicas=own.num_replicas,
            num_cpus=own.num_cpus,
            num_gpus=own.num_gpus,
        )
