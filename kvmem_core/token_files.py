"""How a server without API keys hands its token to the other programs of the same user.

A server writes the token to a private file that is named after its address, and holds a lock on
that file for as long as it runs. A client uses only locked files. So a token never goes to another
address, nor to whoever takes the port after the server has died.
"""

import contextlib
import fcntl
import logging
import os
import secrets
import socket
import sys
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs

from kvmem_core.wire import is_loopback

log = logging.getLogger("kvmem")


class Found(NamedTuple):
    """The token of the server at the IP address `host`.

    Where several processes share the port, it has each one's token, separated by commas.
    """

    host: str
    token: str


class TokenFiles:
    """The files that hold one server's token. They go at `close`, or with this object."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._addresses: set[tuple[str, int]] = set()
        self._files = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._files.close)

    def publish(self, host: str, port: int) -> None:
        """Offer the token to this user's clients of that address. Repeating it does nothing."""
        if not is_loopback(host) or (host, port) in self._addresses:
            return
        self._addresses.add((host, port))
        try:
            self._files.enter_context(_locked_file(host, port, self._token))
        except OSError as error:  # chat works without it
            log.warning("clients will not find the server's token by themselves: %s", error)


def find(host: str, port: int) -> Found | None:
    """Find the token of the server that this user runs at that address, if there is one."""
    if not is_loopback(host):
        return None
    for address in ("127.0.0.1", "::1") if host == "localhost" else (host,):
        tokens = {_live_token(path) for path in _folder().glob(f"{address}_{port}_*")} - {""}
        if tokens:
            return Found(address, ",".join(sorted(tokens)))
    return None


def urls() -> list[str]:
    """List the addresses of the servers that this user runs without keys."""
    found = set()
    for path in _folder().glob("[!.]*"):
        if _live_token(path):
            host, port, _ = path.name.split("_")
            found.add(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
    return sorted(found)


def _folder() -> Path:
    # Linux machines often share a home folder. A Mac's host name changes with the network.
    machine = "localhost" if sys.platform == "darwin" else socket.gethostname()
    return platformdirs.user_state_path("kvmem") / "tokens" / machine


@contextlib.contextmanager
def _locked_file(host: str, port: int, token: str) -> Iterator[None]:
    folder = _folder()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for other in folder.glob("[!.]*"):
        if not _live_token(other):  # its server was killed
            other.unlink(missing_ok=True)
    descriptor, draft = tempfile.mkstemp(prefix=".", dir=folder)
    path = folder / f"{host}_{port}_{secrets.token_hex(4)}"
    with open(descriptor, "w", encoding="ascii") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(token)
        file.flush()
        os.rename(draft, path)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _live_token(path: Path) -> str:
    """Read a token. Empty if no running server holds the file."""
    with contextlib.suppress(OSError), path.open(encoding="ascii") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read()
    return ""
