"""`Client`: what a program holds in place of an `Engine`."""

import contextlib
import functools
import hashlib
import operator
from collections.abc import AsyncGenerator, Generator, Mapping
from typing import Any, Self, Unpack, cast

from kvmem_core import wire
from kvmem_core.client.agents import Agents
from kvmem_core.client.connection import Connection, json_body, patience
from kvmem_core.errors import KVMemError
from kvmem_core.options import ChatArguments, Messages, Options
from kvmem_core.types import Chunk, Reply, Stats


class Client:
    """An engine in another process. Safe from any thread and any event loop.

    `base_url` may end in `/v1`. `api_key` defaults to `KVMEM_API_KEY`. `model` chooses among a
    server's several models, and defaults to its first. A server with one model answers any name.
    The token of a server that the same user runs on this machine is found automatically.
    """

    def __init__(
        self, base_url: str, *, api_key: str | None = None, model: str | None = None
    ) -> None:
        self._connection = Connection(base_url, api_key, model)
        self.base_url = self._connection.url
        self.agents = Agents(self._connection)

    @property
    def model(self) -> str:
        """The model that answers, whichever name was asked for."""
        return self._facts[0]

    @property
    def namespace(self) -> str:
        """The namespace of calls that name none: the key's, else the server's."""
        return self._facts[1]

    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._facts[2]

    @property
    def sees(self) -> bool:
        """Whether the model takes images."""
        return self._facts[3]

    @property
    def capacity(self) -> int:
        """The most tokens of a prompt and its reply that fit the context and the memory budget."""
        read = operator.itemgetter("capacity")  # not kept: it changes as other models load
        return self._connection.call("GET", "engine", read, params=self._connection.model)

    @property
    def closed(self) -> bool:
        return self._connection.closed

    def chat(self, messages: Messages, **options: Unpack[ChatArguments]) -> Reply:
        """Generate the next turn of a conversation. The options are those of `Engine.chat`."""
        request = self._request(messages, options)
        return self._connection.call("POST", "engine/chat", wire.reader(Reply), **request)

    async def achat(self, messages: Messages, **options: Unpack[ChatArguments]) -> Reply:
        """Like `chat`, for asyncio. Cancelling the task cancels the request."""
        request = self._request(messages, options)
        async with self._connection.asend("POST", "engine/chat", **request) as response:
            return self._connection.decode(await response.aread(), wire.reader(Reply))

    def stream(
        self, messages: Messages, **options: Unpack[ChatArguments]
    ) -> Generator[Chunk, None, None]:
        """Yield the reply in chunks; the last has `reply`. Leaving the loop cancels it."""
        chunks = self._stream(self._request(messages, options))
        next(chunks)  # so that a bad request raises here, as it does on an engine
        return cast(Generator[Chunk, None, None], chunks)

    async def astream(
        self, messages: Messages, **options: Unpack[ChatArguments]
    ) -> AsyncGenerator[Chunk, None]:
        """Like `stream`, for asyncio."""
        request = self._request(messages, options)
        last = None
        async with (
            self._connection.asend("POST", "engine/stream", **request) as response,
            contextlib.aclosing(cast(AsyncGenerator[str, None], response.aiter_lines())) as lines,
        ):
            async for line in lines:
                chunk = self._chunk(line)
                if chunk and chunk.reply:
                    last = chunk
                elif chunk:
                    yield chunk
        yield self._last(last)

    def prime(self, messages: Messages, **options: Unpack[ChatArguments]) -> Reply:
        """Compute and store these messages without generating. The reply has no text."""
        request = self._request(messages, options)
        return self._connection.call("POST", "engine/prime", wire.reader(Reply), **request)

    def count_tokens(self, messages: Messages, **options: Unpack[ChatArguments]) -> int:
        """Count the `prompt_tokens` that `chat` would report."""
        request = self._request(messages, options)
        read = operator.itemgetter("tokens")
        return self._connection.call("POST", "engine/count_tokens", read, **request)

    def render(self, messages: Messages, **options: Unpack[ChatArguments]) -> str:
        """Return the text of the prompt that `chat` would give the model."""
        request = self._request(messages, options)
        read = operator.itemgetter("text")
        return self._connection.call("POST", "engine/render", read, **request)

    def stats(self) -> Stats:
        """Report the server's memory, disk and requests, summed over its loaded models."""
        return self._connection.call("GET", "engine/stats", wire.reader(Stats))

    def flush(self) -> None:
        """Wait until every finished turn is on the server's disk."""
        self._connection.call("POST", "engine/flush", dict)

    def close(self) -> None:
        """Close this client's connections. The server goes on."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def _facts(self) -> tuple[str, str, int, bool]:
        read = operator.itemgetter("model", "namespace", "context_length", "sees")
        return self._connection.call("GET", "engine", read, params=self._connection.model)

    def _request(self, messages: Messages, options: Mapping[str, Any]) -> dict[str, Any]:
        parsed = Options.parse(options)
        body = {"messages": messages, **options}
        if parsed.template_date:  # "today" is the caller's
            body["template_date"] = parsed.template_date.isoformat()
        request = json_body(body)
        if parsed.agent:  # so that a load balancer can send an agent to the replica that has it
            digest = hashlib.sha256(parsed.agent.encode()).hexdigest()
            request["headers"]["X-Session-ID"] = digest[:32]
        return request | {"params": self._connection.model, "timeout": patience(parsed.timeout)}

    def _stream(self, request: Mapping[str, Any]) -> Generator[Chunk | None, None, None]:
        last = None
        with self._connection.send("POST", "engine/stream", **request) as response:
            yield None
            for line in response.iter_lines():
                chunk = self._chunk(line)
                if chunk and chunk.reply:
                    last = chunk  # held back, so that a caller who stops at it has not hung up
                elif chunk:
                    yield chunk
        yield self._last(last)

    def _chunk(self, line: str) -> Chunk | None:
        if not line.startswith("data: {"):
            return None
        return self._connection.decode(line.removeprefix("data: "), wire.reader(Chunk))

    def _last(self, chunk: Chunk | None) -> Chunk:
        if not chunk:
            raise KVMemError(f"the stream from {self.base_url} ended before the reply did")
        return chunk
