"""Errors in OpenAI's shape."""

from typing import Any

from kvmem_core import wire
from kvmem_core.errors import InvalidRequestError, KVMemError


class RefusedError(InvalidRequestError):
    """A request that the server turns down itself, with its own status."""

    def __init__(
        self,
        message: str,
        status: int = 400,
        code: str = "invalid_request",
        *,
        param: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


_MAX_MESSAGE_CHARS = 2000  # a message may quote the value that was wrong
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def describe(error: KVMemError) -> tuple[int, dict[str, Any]]:
    if isinstance(error, RefusedError):
        status, code, param = error.status, error.code, error.param
    else:
        _, status, code = next(kind for kind in wire.KINDS if isinstance(error, kind.error))
        param = "messages" if code == "context_length_exceeded" else None
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    message = str(error)[:_MAX_MESSAGE_CHARS]
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
