"""Running the app under uvicorn, from the socket to the last save."""

import asyncio
import contextlib
import resource
import signal
import socket
import threading
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from kvmem_core.errors import InvalidRequestError
from kvmem_core.server.models import Models

_BACKLOG = 2048
_OPEN_FILES = 8192
_LAST_WORDS_SECONDS = 5
# Longer than clients and proxies keep a connection, so that none is closed just as it is reused.
_KEEP_ALIVE_SECONDS = 75


def listen(host: str, port: int) -> socket.socket:
    """Done before the model loads, so that a port in use is reported at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns off Nagle's delay only on a socket whose protocol is named.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen(_BACKLOG)
    except (OSError, TypeError) as error:
        listener.close()
        cause = getattr(error, "strerror", error)
        raise InvalidRequestError(f"cannot listen on {host} port {port}: {cause}") from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def allow_many_connections() -> None:
    """macOS starts a process with 256 open files, fewer than the queue holds requests."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Server(uvicorn.Server):
    """Stops on a signal or when an engine dies, and gives running requests time to finish."""

    def __init__(self, app: ASGIApp, models: Models, drain_seconds: float) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                lifespan="off",
                http="h11",  # httptools, which uvicorn prefers, sets no limit on the headers' size
                ws="none",
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )
        self._models = models
        self._drain_seconds = drain_seconds
        self._signals = 0
        self.engine_died = False

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own would raise the signal again, and end the process before the save."""

        def stop(*_: object) -> None:
            self._signals += 1
            self.should_exit = True

        main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
        before = {number: signal.signal(number, stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    async def on_tick(self, counter: int) -> bool:
        self.engine_died = self._models.closed
        return await super().on_tick(counter) or self.engine_died

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._drain_seconds
        drained = asyncio.create_task(super().shutdown(sockets))
        while not drained.done() and loop.time() < deadline and self._signals < 2:
            await asyncio.wait([drained], timeout=0.1)
        # This saves every finished turn, and answers whatever still runs with an error.
        await asyncio.to_thread(self._models.close)
        await asyncio.wait([drained], timeout=_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):  # callers that read nothing
            connection.transport.abort()
        await drained
