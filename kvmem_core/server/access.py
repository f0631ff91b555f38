"""Who may call the server, and which namespace they see."""

import dataclasses
import hashlib
import os
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kvmem_core.errors import InvalidRequestError
from kvmem_core.options import check_name
from kvmem_core.server.http.failures import RefusedError
from kvmem_core.wire import is_loopback

_KEY = re.compile(r"[!-~]+")
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::\d{1,5})?")


@dataclass(frozen=True)
class Access:
    """With no keys, anyone who can connect may chat, and the stored agents need `token`.

    `keys` maps a key's digest to its namespace, or to None for all of them. `hosts` are the names
    accepted in the Host header beside loopback's; None accepts any.
    """

    keys: Mapping[bytes, str | None] = field(default_factory=dict, repr=False)
    hosts: frozenset[str] | None = frozenset()
    # New for each run, so that one sent to the port of a stopped server is worth nothing.
    token: str = field(default_factory=lambda: secrets.token_hex(24), repr=False)

    @classmethod
    def parse(
        cls, address: str = "127.0.0.1", keys: Iterable[str] = (), hosts: Iterable[str] = ()
    ) -> "Access":
        """For a server that listens on `address`. Each key is `KEY` or `KEY:NAMESPACE`."""
        table: dict[bytes, str | None] = {}
        for entry in keys:
            key, tied, name = entry.strip().partition(":")
            if not _KEY.fullmatch(key) or "," in key:
                raise InvalidRequestError("an API key must be visible ASCII, with no comma")
            namespace = check_name("a key's namespace", name.strip()) if tied else None
            if table.setdefault(_digest(key), namespace) != namespace:
                raise InvalidRequestError("one API key is given twice, with different namespaces")
        names = frozenset(_host_name(host) or host.lower() for host in hosts)
        return cls(table, names).listening_on(address)

    def listening_on(self, address: str) -> "Access":
        names = self.hosts or frozenset()
        if not self.keys and (names or not is_loopback(address)):
            raise InvalidRequestError(
                f"serving on {min(names, default=address)!r} needs an API key, since it is not "
                "loopback: set KVMEM_API_KEY, or give --api-key-file or --api-key"
            )
        return dataclasses.replace(self, hosts=names if names or is_loopback(address) else None)

    @property
    def namespaces(self) -> set[str]:
        return {namespace for namespace in self.keys.values() if namespace}

    def check_site(self, headers: Mapping[str, str]) -> None:
        """Refuse other sites' pages: Host stops DNS rebinding, and Origin stops the rest."""
        host = headers.get("host", "").lower()
        name = _host_name(host)
        if self.hosts is not None and not (name in self.hosts or is_loopback(name)):
            message = f"the Host {host!r} is not this server's; see --allow-host"
            raise RefusedError(message, 403, "host_not_allowed")
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            message = f"pages from {origin!r} may not call this server"
            raise RefusedError(message, 403, "origin_not_allowed")

    def authenticate(self, headers: Mapping[str, str]) -> str | None:
        """Check the caller's key, and return the namespace that it is tied to, if any."""
        if not self.keys:
            return None
        offered = _offered(headers)
        for key in offered:
            # Looking up a digest takes a time that says nothing about the keys.
            digest = _digest(key)
            if digest in self.keys:
                return self.keys[digest]
        problem = "the API key is wrong" if offered else "this server needs an API key"
        message = f"{problem}: send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        raise RefusedError(message, 401, "invalid_api_key")

    def authenticate_owner(self, headers: Mapping[str, str]) -> str | None:
        """Like `authenticate`, for a route that shows or changes the stored agents."""
        if self.keys:
            return self.authenticate(headers)
        tokens = [token for value in _offered(headers) for token in value.split(",")]
        if _digest(self.token) not in map(_digest, tokens):
            raise RefusedError(
                "the stored agents need this server's token. The user who runs the server gets it "
                "from `kvmem token`; send it as the API key",
                401,
                "invalid_token",
            )
        return None


def gather_keys(given: Iterable[str], file: Path | None) -> list[str]:
    """Return the keys that are given, those in `KVMEM_API_KEY` and those in the file."""
    keys = list(given)
    variable = os.environ.get("KVMEM_API_KEY")
    if variable:
        keys += variable.split(",")
    if file:
        try:
            lines = [line.strip() for line in file.read_text("utf-8-sig").splitlines()]
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8")
            raise InvalidRequestError(f"cannot read the keys in {file}: {cause}") from error
        found = [line for line in lines if line and not line.startswith("#")]
        if not found:
            raise InvalidRequestError(f"{file} holds no API key")
        keys += found
    return keys


def _offered(headers: Mapping[str, str]) -> list[str]:
    """The keys in a request. Anthropic's clients may send two, one left in the environment."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    values = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [value.strip() for value in values if value.strip()]


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _host_name(host: str) -> str:
    match = _HOST.fullmatch(host.lower())
    return match[1] or match[2] if match else ""
