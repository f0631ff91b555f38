"""Finding the user's running server, or starting one."""

import contextlib
import logging
import os
import secrets
import shlex
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import click
import httpx
import platformdirs

from kvmem_core import token_files
from kvmem_core.client.client import Client
from kvmem_core.client.connection import key_in_environment
from kvmem_core.engine.engine import Engine
from kvmem_core.errors import InvalidRequestError, KVMemError
from kvmem_core.server.models import Models, matching
from kvmem_core.wire import is_loopback

_USUAL_URL = "http://127.0.0.1:8000"
_NO_KEY = "unused"  # clients ask for a sign-in unless they have some key


@dataclass(frozen=True)
class Endpoint:
    """What a client must be told. `context` is the length that fits the memory budget too."""

    url: str
    key: str
    model: str
    context: int

    @property
    def host(self) -> str:
        return httpx.URL(self.url).host

    @property
    def is_local(self) -> bool:
        return is_loopback(self.host)

    @property
    def max_output(self) -> int:
        """Clients set this much of the context aside for the reply."""
        return min(self.context // 4, 32_000)


def at(url: str, model: str | None) -> Endpoint:
    """Describe the server at `url`. Raises KVMemError unless it serves the model."""
    with Client(url, model=model) as client:
        if model and not matching(model, [client.model]):  # a lone model answers to any name
            raise InvalidRequestError(f"{client.base_url} serves {client.model}, not {model}")
        key = key_in_environment() or _NO_KEY
        return Endpoint(client.base_url, key, client.model, client.capacity)


def running(model: str | None) -> Endpoint | None:
    """Find a server of this user's. Whatever else listens on the usual port gets no source code."""
    for url in sorted(token_files.urls(), key=lambda url: url != _USUAL_URL):
        with contextlib.suppress(KVMemError):
            return at(url, model)
    return None


def planned(model: str, options: Mapping[str, Any]) -> Endpoint:
    """Describe the server that `command_line` would start."""
    with Engine(model, **options) as engine:
        return Endpoint(_USUAL_URL, _NO_KEY, engine.model, engine.capacity)


def command_line(model: str, options: Mapping[str, Any]) -> str:
    words = ["kvmem", "serve", "--model", model]
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", value]
    return shlex.join(words)


@contextlib.contextmanager
def started(model: str, options: Mapping[str, Any]) -> Iterator[Endpoint]:
    """Serve from a thread, so that no server outlives this process.

    It has a key of its own, which keeps other programs from coming to depend on it.
    """
    try:
        from kvmem_core.server import run
        from kvmem_core.server.access import Access
        from kvmem_core.server.app import create_app
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f'a server needs {error.name}. In your clone of kvmem, run: pip install ".[server]"'
        ) from error
    key = secrets.token_hex(24)
    with (
        run.listen("127.0.0.1", 0) as listener,
        Engine(model, progress=False, **options) as engine,
        _logging_to_a_file(),
    ):
        endpoint = Endpoint(run.url_of(listener), key, engine.model, engine.capacity)
        models = Models.of(engine)
        server = run.Server(create_app(models, Access.parse(keys=[key])), models, drain_seconds=0)
        thread = threading.Thread(target=server.run, args=([listener],), name="kvmem-server")
        thread.start()
        try:
            yield endpoint
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def _logging_to_a_file() -> Iterator[None]:
    """The client draws on the whole terminal, and a warning would land in the middle of it."""
    folder = platformdirs.user_log_path("kvmem")
    os.makedirs(folder, 0o700, exist_ok=True)
    handler = logging.FileHandler(folder / "launch.log", encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s: %(message)s"))
    usual = logging.root.handlers
    logging.root.handlers = [handler]
    try:
        yield
    finally:
        logging.root.handlers = usual
        if handler.stream:
            click.echo(f"kvmem logged warnings to {handler.baseFilename}", err=True)
        handler.close()
