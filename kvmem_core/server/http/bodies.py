"""Reading a request's body within limits."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator
from typing import Any, NoReturn

import numpy as np
from fastapi import Request
from numpy.typing import NDArray

from kvmem_core import limits
from kvmem_core.config import format_size
from kvmem_core.server.http.failures import RefusedError

MAX_BODY_BYTES = 256 << 20  # clients send every screenshot of a conversation at each turn
MAX_BODY_DEPTH = 2 * limits.MAX_JSON_DEPTH  # so that the engine's limit on a schema comes first
MAX_BODY_VALUES = 1_000_000
STALL_SECONDS = 30

_SMALL_BYTES = 64 << 10
_SLICE_BYTES = 1 << 20


async def pieces(request: Request, limit: int) -> AsyncIterator[bytes]:
    def check(size: int) -> None:
        if size > limit:
            message = f"the request's body is larger than {format_size(limit)}"
            raise RefusedError(message, 413, "request_too_large")

    declared = request.headers.get("content-length", "")
    check(int(declared) if declared.isdecimal() else 0)
    size = 0
    stream = request.stream()
    while True:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                piece = await anext(stream, None)
        except TimeoutError:
            message = f"no part of the request's body came for {STALL_SECONDS} seconds"
            raise RefusedError(message, 408, "request_timeout") from None
        if piece is None:
            return
        size += len(piece)
        check(size)
        yield piece


async def read_object(request: Request) -> dict[str, Any]:
    body = bytearray()
    async for piece in pieces(request, MAX_BODY_BYTES):
        body += piece
    return await parse_object(body)


async def parse_object(body: bytearray) -> dict[str, Any]:
    """Parse a JSON object. This empties `body`, so that a large one is not held three times."""
    return _parse(body) if len(body) < _SMALL_BYTES else await asyncio.to_thread(_parse, body)


def _parse(body: bytearray) -> dict[str, Any]:
    _check_shape(body)
    try:
        text = body.decode("utf-8-sig")
        body.clear()
        value = json.loads(text, parse_constant=_not_a_number)
    except ValueError as error:
        raise RefusedError(f"the body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(value, dict):
        raise RefusedError("the body must be a JSON object", code="invalid_json")
    return value


def _not_a_number(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")


def _check_shape(body: bytearray) -> None:
    """Check before parsing, which would make a gigabyte of objects from 32 MiB of brackets."""
    values = 0
    depth = 0
    for outside in _outside_strings(body):
        opens = (outside == ord("[")) | (outside == ord("{"))
        closes = (outside == ord("]")) | (outside == ord("}"))
        values += int(np.count_nonzero(outside == ord(",")) + np.count_nonzero(opens))
        if values > MAX_BODY_VALUES:
            message = f"the body holds more than {MAX_BODY_VALUES:,} JSON values"
            raise RefusedError(message, 413, "request_too_large")
        steps = np.where(opens[opens | closes], 1, -1)
        if depth + steps.cumsum().max(initial=0) > MAX_BODY_DEPTH:
            message = f"the body is nested more than {MAX_BODY_DEPTH} levels deep"
            raise RefusedError(message, code="invalid_json")
        depth += int(steps.sum())


def _outside_strings(body: bytearray) -> Iterator[NDArray[np.uint8]]:
    """Yield the bytes that are in no JSON string, a slice at a time."""
    text = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    in_string = False
    for start in range(0, len(text), _SLICE_BYTES):
        part = text[start : start + _SLICE_BYTES]
        inside = np.logical_xor.accumulate(part == ord('"')) ^ in_string
        in_string = bool(inside[-1])
        yield part[~inside]
