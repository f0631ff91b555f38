"""What the framework adapters share: their settings, their engine, and their cache ids."""

import asyncio
import contextlib
import hashlib
import os
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import kvmem

ModelArgument: TypeAlias = "str | os.PathLike[str] | kvmem.Engine | kvmem.Client | None"

_MAX_ID_PART = 80

_ENGINE_OPTIONS = (
    *("cache_dir", "kv_bits", "memory_budget", "disk_budget", "share_prefixes", "adapter_path"),
    *("trust_remote_code", "kernels", "prefill_chunk", "max_batch", "prefetch", "progress"),
    *("remote_cache", "context_length", "revision", "wire_weights", "speculate"),
)
_REQUEST_OPTIONS = (
    *("namespace", "max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "reasoning"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "timeout"),
    *("reasoning_effort", "reasoning_budget", "template_args", "template_date"),
)


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps an adapter's imports."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"kvmem.{extra.replace('-', '_')} needs {error.name}. In your clone of kvmem, run: "
            f'pip install ".[{extra}]" (the extra is kvmem[{extra}])',
            name=error.name,
        ) from error


class _Shared:
    """The process's engines and clients, one for each set of options."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[str, Any] = {}

    def peek(self, key: str) -> Any:
        backend = self._open.get(key)
        return None if backend is None or backend.closed else backend

    def get(self, key: str, settings: Any) -> Any:
        if backend := self.peek(key):
            return backend
        with self._lock:  # agents that start together must not each load the model
            if not self.peek(key):
                self._open[key] = _open(settings)
            return self._open[key]

    def close(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1].close()


shared = _Shared()

# The engines and clients that callers passed in. An adapter holds only the id, so that frameworks
# can still copy, pickle and save it.
_passed: dict[str, "kvmem.Engine | kvmem.Client"] = {}
_passed_lock = threading.Lock()


def with_engine_id(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace an `Engine` or a `Client`, given as `model` or as `engine`, by its name and an id."""
    values = dict(values)
    model, engine = values.get("model"), values.pop("engine", None)
    if engine is None:
        if isinstance(model, str | os.PathLike | None):
            return values
        engine, values["model"] = model, None
    if not isinstance(engine, kvmem.Engine) and not isinstance(engine, kvmem.Client):
        raise ValueError(f"{engine!r} is not a model's name, a kvmem.Engine or a kvmem.Client")
    for name in ("model", "base_url", "api_key", *_ENGINE_OPTIONS):
        if values.get(name) is not None:
            raise ValueError(f"{name} cannot be given with an engine, which has its own")
    with _passed_lock:
        for closed in [id for id, other in _passed.items() if other.closed]:
            del _passed[closed]
        id = next((id for id, other in _passed.items() if other is engine), uuid.uuid4().hex)
        _passed[id] = engine
    return values | {"model": engine.model, "engine_id": id}


def _passed_engine(settings: Any) -> "kvmem.Engine | kvmem.Client":
    if not (engine := _passed.get(settings.engine_id)):
        raise kvmem.EngineClosedError(
            "the engine that this adapter was given is closed, or was another process's. "
            "An adapter that is saved and restored needs the model's name and options instead"
        )
    if engine.model != settings.model:
        raise kvmem.InvalidRequestError(
            f"model is {settings.model!r}, but this adapter's engine runs {engine.model!r}"
        )
    return engine


def _given(settings: Any, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(settings, name)) is not None}


def _api_key(settings: Any) -> str | None:
    key = settings.api_key
    return key.get_secret_value() if hasattr(key, "get_secret_value") else key


def _key(settings: Any) -> str:
    if settings.base_url:
        return repr((settings.base_url, settings.model, _api_key(settings)))
    options = _given(settings, _ENGINE_OPTIONS)
    for name in options.keys() & {"cache_dir", "adapter_path"}:
        options[name] = os.path.abspath(os.path.expanduser(options[name]))
    variables = sorted(item for item in os.environ.items() if item[0].startswith("KVMEM_"))
    return repr((str(settings.model), sorted(options.items()), variables))


def _open(settings: Any) -> Any:
    if settings.base_url:
        return kvmem.Client(settings.base_url, api_key=_api_key(settings), model=settings.model)
    return kvmem.Engine(settings.model, **_given(settings, _ENGINE_OPTIONS))


def backend(settings: Any) -> "kvmem.Engine | kvmem.Client":
    """`settings` has the attributes of `Settings`. The first call loads the model."""
    return _passed_engine(settings) if settings.engine_id else shared.get(_key(settings), settings)


async def backend_async(settings: Any) -> "kvmem.Engine | kvmem.Client":
    if settings.engine_id:
        return _passed_engine(settings)
    return shared.peek(_key(settings)) or await asyncio.to_thread(backend, settings)


def request_options(settings: Any) -> dict[str, Any]:
    """The defaults for `chat`. The namespace is among them, so that it splits no engine."""
    return _given(settings, _REQUEST_OPTIONS)


def cache_id(framework: str, parts: Sequence[str], messages: Sequence[Mapping[str, Any]]) -> str:
    """A readable id such as `autogen/critic`. With no parts, the system prompt decides."""
    names = [_shortened(name) for part in parts if (name := " ".join(str(part).split()))]
    if not names:
        system = [m.get("content") for m in messages[:1] if m.get("role") == "system"]
        names = [f"system-{_digest(str(system[0]))}" if system else "default"]
    return _shortened("/".join([framework, *names]), 5 * _MAX_ID_PART)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _shortened(name: str, limit: int = _MAX_ID_PART) -> str:
    return name if len(name) <= limit else f"{name[: limit - 13]}-{_digest(name)}"
