"""HTTP to one server, with every failure turned into one of kvmem's errors."""

import contextlib
import json
import os
import re
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any, TypeVar

import httpx

from kvmem_core import token_files, wire
from kvmem_core.errors import (
    EngineClosedError,
    InvalidRequestError,
    KVMemError,
    RequestTimeoutError,
)
from kvmem_core.options import check_name

T = TypeVar("T")

# A long prompt on a busy CPU can take any time, so only connecting is limited.
_TIMEOUT = httpx.Timeout(None, connect=10)
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=32)
_GRACE_SECONDS = 2.0


def patience(timeout: float | None) -> httpx.Timeout:
    """Limit the wait for a server that hangs. A healthy one enforces `timeout` first."""
    if timeout is None:
        return _TIMEOUT
    # Sockets refuse a limit of centuries.
    return httpx.Timeout(min(timeout + _GRACE_SECONDS, 1e8), connect=_TIMEOUT.connect)


def json_body(value: Any) -> dict[str, Any]:
    """Keywords for `send`."""
    try:
        return {"content": wire.dumps(value), "headers": {"Content-Type": "application/json"}}
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the request is not plain JSON: {error}") from error


class Connection:
    def __init__(self, base_url: str, api_key: str | None, model: str | None) -> None:
        # The query of the calls that need a model. An empty name is the server's first.
        self.model = {"model": check_name("model", model) if model else ""}
        url = parse_url(base_url)
        self.url = str(url.copy_with(userinfo=b"")).rstrip("/").removesuffix("/v1")
        local = wire.is_loopback(url.host)
        self._settings: dict[str, Any] = {
            "base_url": f"{self.url}/v1/",
            "headers": _authorization(api_key or key_in_environment()),
            "auth": _OwnToken(),
            "timeout": _TIMEOUT,
            "limits": _LIMITS,
            "trust_env": not local,  # a proxy's loopback is not ours
            "verify": httpx.create_ssl_context(),  # slow to make, so made once
        }
        self._http = httpx.Client(**self._settings)
        self.closed = False

    def close(self) -> None:
        self.closed = True
        self._http.close()

    def check_open(self) -> None:
        if self.closed:
            raise EngineClosedError("the client is closed")

    def call(self, method: str, path: str, read: Callable[[Any], T], **request: Any) -> T:
        with self.send(method, path, **request) as response:
            return self.decode(response.read(), read)

    @contextlib.contextmanager
    def send(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        """Leaving before the response's end drops the connection, which cancels the request."""
        with self._translating(), self._http.stream(method, path, **request) as response:
            if not response.is_success:
                response.read()
                raise self._failure(response)
            yield response

    @contextlib.asynccontextmanager
    async def asend(self, method: str, path: str, **request: Any) -> AsyncIterator[httpx.Response]:
        # A pool would belong to one event loop, and callers start and close many.
        with self._translating():
            async with (
                httpx.AsyncClient(**self._settings) as http,
                http.stream(method, path, **request) as response,
            ):
                if not response.is_success:
                    await response.aread()
                    raise self._failure(response)
                yield response

    def decode(self, text: str | bytes, read: Callable[[Any], T]) -> T:
        self.check_open()
        try:
            data = json.loads(text)
            if "error" not in data:
                return read(data)
            failure = wire.read_error(data["error"])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise KVMemError(f"{self.url} does not answer as a kvmem server does") from error
        raise failure

    def _failure(self, response: httpx.Response) -> KVMemError:
        try:
            return wire.read_error(response.json()["error"])
        except (ValueError, LookupError, TypeError):
            status = f"{response.status_code} {response.reason_phrase}"
            return KVMemError(f"{self.url} answered {status}; is it a kvmem server?")

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        self.check_open()
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            message = f"cannot reach {self.url} ({error}); is `kvmem serve` running there?"
            raise KVMemError(message) from error
        except httpx.TimeoutException as error:
            raise RequestTimeoutError(f"{self.url} did not answer within the timeout") from error
        except httpx.HTTPError as error:
            self.check_open()
            raise KVMemError(f"the connection to {self.url} failed: {error!r}") from error
        except RuntimeError:  # httpx's, if another thread has just closed the client
            self.check_open()
            raise


class _OwnToken(httpx.Auth):
    """Adds the token of a server that this user runs. A restart changes it, so none is kept."""

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        url = request.url
        sent = self._add(request, url)
        response = yield request
        # An app in another ASGI server writes its token only at its first request.
        repeatable = isinstance(request.stream, httpx.ByteStream)
        if response.status_code == 401 and repeatable and self._add(request, url) != sent:
            yield request

    def _add(self, request: httpx.Request, url: httpx.URL) -> token_files.Found | None:
        found = find_token(url)
        if found:
            request.headers["x-api-key"] = found.token
            # "localhost" has two addresses, and another user may listen on the other one.
            request.url = url.copy_with(host=found.host)
            request.extensions["sni_hostname"] = url.host
        return found


def find_token(url: httpx.URL) -> token_files.Found | None:
    return token_files.find(url.host, url.port or (443 if url.scheme == "https" else 80))


def parse_url(base_url: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL, TypeError, ValueError):
        url = httpx.URL(base_url)
        plain = not (url.query or url.fragment) and (url.port or 0) < 65536
        if url.scheme in ("http", "https") and url.host and plain:
            return url
    raise InvalidRequestError(f"base_url must look like http://127.0.0.1:8000, not {base_url!r}")


def key_in_environment() -> str:
    """The server reads the same variable, as a list such as `KEY:NAMESPACE,KEY`."""
    return re.split("[:,]", os.environ.get("KVMEM_API_KEY", ""))[0]


def _authorization(key: str) -> dict[str, str]:
    if not key:
        return {}
    if not isinstance(key, str) or not (key.isascii() and key.strip().isprintable()):
        raise InvalidRequestError("api_key must be a string of visible ASCII")
    return {"Authorization": f"Bearer {key.strip()}".strip()}
