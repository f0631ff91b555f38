"""Errors that a handler for either LangChain's classes or kvmem's will catch."""

import contextlib
from collections.abc import Iterator

from langchain_core import exceptions

import kvmem


class InvalidRequestError(kvmem.InvalidRequestError, exceptions.ModelInvalidRequestError):
    pass


class ContextOverflowError(kvmem.ContextLengthError, exceptions.ContextOverflowError):
    pass


class RequestTimeoutError(kvmem.RequestTimeoutError, exceptions.ModelTimeoutError):
    pass


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except exceptions.ModelError:
        raise
    except kvmem.RequestTimeoutError as error:
        raise RequestTimeoutError(str(error)) from error
    except kvmem.ContextLengthError as error:
        raise ContextOverflowError(str(error)) from error
    except kvmem.InvalidRequestError as error:
        raise InvalidRequestError(str(error)) from error
