"""The options that every adapter takes, and the engine that they stand for."""

import asyncio
import os
import typing
import uuid
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

from pydantic import (
    BaseModel,
    ConfigDict,
    PrivateAttr,
    SecretStr,
    create_model,
    field_validator,
    model_validator,
)

import kvmem
from kvmem._engines import Backend, Lease
from kvmem_core.config import Config, EngineArguments
from kvmem_core.options import ChatArguments

ModelArgument: TypeAlias = "str | os.PathLike[str] | Backend | None"

# Each framework has its own form of these, so its adapter declares the ones that it takes.
_FRAMEWORK_SPECIFIC = {
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "stop",
    "top_logprobs",
}
_REQUEST_TYPES = {
    name: kind
    for name, kind in typing.get_type_hints(ChatArguments).items()
    if name not in _FRAMEWORK_SPECIFIC
}
_ENGINE_TYPES = typing.get_type_hints(EngineArguments)

# `namespace` is both. It goes with each request, so that all namespaces share one engine.
REQUEST_OPTIONS = tuple(_REQUEST_TYPES)
ENGINE_OPTIONS = tuple(name for name in _ENGINE_TYPES if name not in _REQUEST_TYPES)

if TYPE_CHECKING:

    class _Options(BaseModel):
        agent: str | None = None

else:
    _Options = create_model(
        "_Options",
        **{name: (kind, None) for name, kind in (_ENGINE_TYPES | _REQUEST_TYPES).items()},
    )

# The engines and clients that users passed in. An adapter's fields have only the id, so that a
# framework can still copy, pickle and save it.
_passed: weakref.WeakValueDictionary[str, Backend] = weakref.WeakValueDictionary()
_passed_ids: weakref.WeakKeyDictionary[Backend, str] = weakref.WeakKeyDictionary()


class Settings(_Options):
    """The engine's options and the request options of docs/api.md. None means the default."""

    model_config = ConfigDict(extra="forbid")

    model: str
    engine_id: str | None = None  # set when `model` was given as an `Engine` or a `Client`
    base_url: str | None = None  # use `kvmem serve` there, and load nothing here
    api_key: SecretStr | None = None
    logit_bias: dict[int, float] | None = None  # restores the keys that JSON made strings

    _lease: Lease = PrivateAttr(default_factory=Lease)

    @model_validator(mode="before")
    @classmethod
    def _accept_engine(cls, values: Any) -> Any:
        return with_engine_id(values) if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _hold_passed_engine(self) -> Self:
        if self.engine_id and (engine := _passed.get(self.engine_id)):
            self._lease.hold(self.engine_id, engine)
        return self

    @field_validator("*", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("api_key")
    @classmethod
    def _forget_mask(cls, key: SecretStr | None) -> SecretStr | None:
        """A saved component or checkpoint holds asterisks in place of the key."""
        return None if key and key.get_secret_value() == str(key) else key


def with_engine_id(values: Mapping[str, Any]) -> dict[str, Any]:
    """If `model` is an `Engine` or a `Client`, replace it with its model's name and an id."""
    engine = values.get("model")
    if isinstance(engine, str | os.PathLike | None):
        return dict(values)
    # Two tests, since reading `kvmem.Client` imports httpx.
    if not isinstance(engine, kvmem.Engine) and not isinstance(engine, kvmem.Client):
        raise ValueError(f"{engine!r} is not a model's name, a kvmem.Engine or a kvmem.Client")
    for name in ("base_url", "api_key", *ENGINE_OPTIONS):
        if values.get(name) is not None:
            raise ValueError(f"{name} cannot be given with an engine, which has its own")
    engine_id = _passed_ids.setdefault(engine, uuid.uuid4().hex)
    _passed[engine_id] = engine
    return {**values, "model": engine.model, "engine_id": engine_id}


def request_options(settings: Settings) -> dict[str, Any]:
    """Return the request options that are set, as keywords for `chat`."""
    return _given(settings, REQUEST_OPTIONS)


def backend(settings: Settings) -> Backend:
    """Return the engine or the client that these settings name. The first call loads the model."""
    if settings.engine_id:
        return _passed_engine(settings, settings.engine_id)
    return settings._lease.open(_key(settings), lambda: _open(settings), settings.model)


async def backend_async(settings: Settings) -> Backend:
    """Return what `backend` does, without loading a model on the event loop."""
    if settings.engine_id:
        return _passed_engine(settings, settings.engine_id)
    return settings._lease.find(_key(settings)) or await asyncio.to_thread(backend, settings)


def sees(settings: Settings) -> bool:
    """Whether the model takes images. Frameworks ask on the event loop, so it is not loaded."""
    if settings.engine_id or settings.base_url:
        return backend(settings).sees
    from kvmem_core.model.files import peek_config
    from kvmem_core.vision.sight import obstacle

    revision = Config.parse(_given(settings, ENGINE_OPTIONS)).revision
    return not obstacle(peek_config(settings.model, revision))


class Facts(dict[str, Any]):
    """What a framework may assume of a model. Those in `ASKED` are found out when they are read."""

    ASKED: ClassVar[Mapping[str, Callable[[Settings], Any]]] = {}
    settings: Settings

    def __missing__(self, key: str) -> Any:
        return self.ASKED[key](self.settings)

    def __contains__(self, key: object) -> bool:
        return key in self.ASKED or super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class Closing:
    """Gives `with` and `async with` to an adapter that has a `_lease`."""

    if TYPE_CHECKING:
        _lease: Lease

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lease.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self._lease.close)


def _passed_engine(settings: Settings, engine_id: str) -> Backend:
    engine = _passed.get(engine_id)
    if engine is None:
        raise kvmem.EngineClosedError(
            "the engine that this adapter was given is closed, or was another process's. "
            "An adapter that is saved and restored needs the model's name and options instead"
        )
    if engine.model != settings.model:
        raise kvmem.InvalidRequestError(
            f"model is {settings.model!r}, but this adapter's engine runs {engine.model!r}"
        )
    settings._lease.hold(engine_id, engine)
    return engine


def _given(settings: Settings, names: tuple[str, ...]) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _api_key(settings: Settings) -> str | None:
    key = settings.api_key  # a plain string, if it was assigned after validation
    return key.get_secret_value() if isinstance(key, SecretStr) else key


def _key(settings: Settings) -> Hashable:
    """Return a value that is equal for all settings that one engine or client can serve."""
    if settings.base_url:
        return settings.base_url, settings.model, _api_key(settings)
    return kvmem.Engine.settings_key(settings.model, **_given(settings, ENGINE_OPTIONS))


def _open(settings: Settings) -> Backend:
    if settings.base_url:
        return kvmem.Client(settings.base_url, api_key=_api_key(settings), model=settings.model)
    return kvmem.Engine(settings.model, **_given(settings, ENGINE_OPTIONS))
