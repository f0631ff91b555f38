"""The status and the code with which the server reports each error."""

from collections.abc import Mapping

from kvmem_core import wire
from kvmem_core.errors import ContextLengthError, InvalidRequestError, KVMemError

_MAX_MESSAGE_CHARS = 2000  # a message may quote the value that was wrong
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    504: {"X-Should-Retry": "false"},  # or OpenAI's and Anthropic's SDKs triple the timeout
}


class RefusedError(InvalidRequestError):
    """A request that the server turns down itself, with its own status."""

    def __init__(
        self,
        message: str,
        status: int = 400,
        code: str = "invalid_request",
        *,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message[:_MAX_MESSAGE_CHARS])
        self.status = status
        self.code = code
        self.param = param
        self.headers = headers or _HEADERS.get(status)

    @classmethod
    def of(cls, error: KVMemError) -> "RefusedError":
        """Give any of kvmem's errors its status and code."""
        if isinstance(error, RefusedError):
            return error
        _, status, code = next(kind for kind in wire.KINDS if isinstance(error, kind.error))
        param = "messages" if isinstance(error, ContextLengthError) else None
        return cls(str(error), status, code, param=param)


def unsupported(param: str, problem: str = "is not supported") -> RefusedError:
    """Refuse a field that would make the answer other than was asked for."""
    return RefusedError(f"{param} {problem}", code="unsupported_parameter", param=param)
