"""`Client`: what a program holds in place of an `Engine`."""

import contextlib
import functools
import hashlib
import operator
from collections.abc import AsyncGenerator, Generator, Mapping
from typing import Any, Self, Unpack, cast

from kvmem_core import wire
from kvmem_core.client.agents import Agents
from kvmem_core.client.connection import Connection, json_body
from kvmem_core.errors import KVMemError
from kvmem_core.options import ChatArguments, Messages, Options
from kvmem_core.types import Chunk, Reply, Stats


class Client:
    """An engine in another process. Safe from any thread and any event loop.

    `base_url` may end in `/v1`. `api_key` defaults to `KVMEM_API_KEY`.
    """

    def __init__(self, base_url: str, *, api_key: str | None = None) -> None:
        self._connection = Connection(base_url, api_key)
        self.base_url = self._connection.url
        self.agents = Agents(self._connection)

    @property
    def model(self) -> str:
        return self._facts[0]

    @property
    def namespace(self) -> str:
        return self._facts[1]

    @property
    def context_length(self) -> int:
        return self._facts[2]

    @property
    def closed(self) -> bool:
        return self._connection.closed

    def chat(self, messages: Messages, **options: Unpack[ChatArguments]) -> Reply:
        request = _request(messages, options)
        return self._connection.call("POST", "engine/chat", wire.read_reply, **request)

    async def achat(self, messages: Messages, **options: Unpack[ChatArguments]) -> Reply:
        request = _request(messages, options)
        async with self._connection.asend("POST", "engine/chat", **request) as response:
            return self._connection.decode(await response.aread(), wire.read_reply)

    def stream(
        self, messages: Messages, **options: Unpack[ChatArguments]
    ) -> Generator[Chunk, None, None]:
        """Leaving the loop cancels the request."""
        chunks = self._stream(_request(messages, options))
        next(chunks)  # so that a bad request raises here, as it does on an engine
        return cast(Generator[Chunk, None, None], chunks)

    async def astream(
        self, messages: Messages, **options: Unpack[ChatArguments]
    ) -> AsyncGenerator[Chunk, None]:
        request, last = _request(messages, options), None
        async with (
            self._connection.asend("POST", "engine/stream", **request) as response,
            contextlib.aclosing(cast(AsyncGenerator[str, None], response.aiter_lines())) as lines,
        ):
            async for line in lines:
                if (chunk := self._chunk(line)) and chunk.reply:
                    last = chunk
                elif chunk:
                    yield chunk
        yield self._last(last)

    def prime(self, messages: Messages, **options: Unpack[ChatArguments]) -> Reply:
        """Compute and store these messages without generating. The reply has no text."""
        request = _request(messages, options)
        return self._connection.call("POST", "engine/prime", wire.read_reply, **request)

    def count_tokens(self, messages: Messages, **options: Unpack[ChatArguments]) -> int:
        """The `prompt_tokens` that `chat` would report."""
        request, read = _request(messages, options), operator.itemgetter("tokens")
        return self._connection.call("POST", "engine/count_tokens", read, **request)

    def stats(self) -> Stats:
        return self._connection.call("GET", "engine/stats", functools.partial(wire.read, Stats))

    def flush(self) -> None:
        """Wait until every finished turn is on the server's disk."""
        self._connection.call("POST", "engine/flush", dict)

    def close(self) -> None:
        """The server goes on."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def _facts(self) -> tuple[str, str, int]:
        read = operator.itemgetter("model", "namespace", "context_length")
        return self._connection.call("GET", "engine", read)

    def _stream(self, request: Mapping[str, Any]) -> Generator[Chunk | None, None, None]:
        last = None
        with self._connection.send("POST", "engine/stream", **request) as response:
            yield None
            for line in response.iter_lines():
                if (chunk := self._chunk(line)) and chunk.reply:
                    last = chunk  # held back, so that a caller who stops at it has not hung up
                elif chunk:
                    yield chunk
        yield self._last(last)

    def _chunk(self, line: str) -> Chunk | None:
        if not line.startswith("data: {"):
            return None
        return self._connection.decode(line.removeprefix("data: "), wire.read_chunk)

    def _last(self, chunk: Chunk | None) -> Chunk:
        if not chunk:
            raise KVMemError(f"the stream from {self.base_url} ended before the reply did")
        return chunk


def _request(messages: Messages, options: Mapping[str, Any]) -> dict[str, Any]:
    agent = Options.parse(options).agent
    request = json_body({"messages": messages, **options})
    if agent:  # for a load balancer, which can then send an agent back to the replica that has it
        request["headers"]["X-Session-ID"] = hashlib.sha256(agent.encode()).hexdigest()[:32]
    return request
