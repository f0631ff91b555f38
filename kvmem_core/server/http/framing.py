"""How each protocol writes its errors and its server-sent events."""

from typing import Any

from kvmem_core import wire
from kvmem_core.server.http.failures import RefusedError

Json = dict[str, Any]

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Framing:
    """That of Chat Completions, which kvmem's own routes share."""

    keep_alive = b": keep-alive\n\n"
    end = b"data: [DONE]\n\n"

    def event(self, value: Any, number: int) -> bytes:
        """Encode a stream's event. `number` counts from 0."""
        return b"data: " + wire.dumps(value) + b"\n\n"

    def error(self, error: RefusedError) -> Json:
        """The body of an error response."""
        usual = "invalid_request_error" if error.status < 500 else "server_error"
        fields = {"message": str(error), "type": _TYPES.get(error.status, usual)}
        return {"error": fields | {"param": error.param, "code": error.code}}

    def error_event(self, error: RefusedError) -> Json:
        """The last event of a stream that failed."""
        return self.error(error)


class _NamedEvents(Framing):
    end = b""

    def event(self, value: Any, number: int) -> bytes:
        return f"event: {value['type']}\n".encode() + super().event(value, number)


class _Responses(_NamedEvents):
    def event(self, value: Any, number: int) -> bytes:
        return super().event(value | {"sequence_number": number}, number)

    def error(self, error: RefusedError) -> Json:
        body = super().error(error)
        if error.code == "context_length_exceeded":
            body["error"]["param"] = "input"
        return body

    def error_event(self, error: RefusedError) -> Json:
        # The event's own fields are flat, but OpenAI's SDK raises only if it finds `error`.
        body = self.error(error)
        return body | body["error"] | {"type": "error"}


class _Messages(_NamedEvents):
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'

    def error(self, error: RefusedError) -> Json:
        types = _TYPES | {404: "not_found_error", 413: "request_too_large", 504: "timeout_error"}
        usual = "invalid_request_error" if error.status < 500 else "api_error"
        fields = {"type": types.get(error.status, usual), "message": str(error)}
        return {"type": "error", "error": fields | {"details": {"error_code": error.code}}}


def framing_of(path: str) -> Framing:
    """Choose by a request's path, so that even a wrong key is refused in the caller's protocol."""
    if "/v1/messages" in path:
        return _Messages()
    return _Responses() if "/v1/responses" in path else Framing()
