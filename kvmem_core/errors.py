"""Every error that kvmem raises.

KVMemError
├── InvalidRequestError
│   └── ContextLengthError
├── UnsupportedModelError
├── CapacityError
├── RequestTimeoutError
├── StorageError
└── EngineClosedError
"""


class KVMemError(Exception):
    """Raised as itself when the model fails in the middle of a request."""


class InvalidRequestError(KVMemError, ValueError):
    """A message, an option or a setting is wrong. No work was done."""


class ContextLengthError(InvalidRequestError):
    """The prompt leaves no room for a reply, in the model's context or in the memory budget."""


class UnsupportedModelError(KVMemError):
    """The model cannot be found or loaded, or kvmem cannot run it correctly."""


class CapacityError(KVMemError):
    """The request can never fit the memory budget, or the queue is full."""


class RequestTimeoutError(KVMemError, TimeoutError):
    """The request's `timeout` passed before its reply ended, and it was cancelled."""


class StorageError(KVMemError):
    """The cache folder or a file cannot be used as asked."""


class EngineClosedError(KVMemError):
    """The engine was closed, or its worker has died."""


class UnknownAgentError(InvalidRequestError):
    """Not exported: it lets the server answer 404."""

    @classmethod
    def of(cls, name: tuple[str, str]) -> "UnknownAgentError":
        namespace, agent = name
        return cls(f"there is no agent {agent!r} in namespace {namespace!r}")


class PromptOverBudgetError(ContextLengthError, CapacityError):
    """Not exported: the cure is a shorter prompt, which clients try on a ContextLengthError."""


class QueueFullError(CapacityError):
    """Not exported: it lets the server answer 429, since a later try may succeed."""


class NewerFormatError(StorageError):
    """Not exported: a later kvmem wrote this, and it must be left alone."""


class DamageError(Exception):
    """Stored bytes are not what was written. It never reaches a caller."""


def summary(error: BaseException) -> str:
    """Describe any error in one line."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
