"""The chat client."""

import asyncio
import contextlib
import inspect
import traceback
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from agent_framework import (
    BaseAgent,
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    ChatResponseUpdate,
    FunctionInvocationLayer,
    Message,
)
from agent_framework.exceptions import ChatClientException, ChatClientInvalidRequestException
from agent_framework.observability import ChatTelemetryLayer

import kvmem
from kvmem._adapter import cache_id
from kvmem._settings import (
    Closing,
    ModelArgument,
    Settings,
    backend,
    backend_async,
    request_options,
)
from kvmem._shapes import without_last_cue
from kvmem.agent_framework import _convert

_FRAMEWORK_OPTIONS = (
    "middleware",
    "function_invocation_configuration",
    "compaction_strategy",
    "tokenizer",
    "additional_properties",
)
_CALLER = "kvmem_caller"


class KVMemChatClient(
    FunctionInvocationLayer[Any],
    ChatMiddlewareLayer[Any],
    ChatTelemetryLayer[Any],
    BaseChatClient[Any],
    Closing,
):
    """A local model that keeps a persistent KV cache for each agent, under the agent's name.

    `model` is a Hugging Face id, a folder or a `kvmem.Engine`. One client can serve every agent.
    docs/agent-framework.md lists the options.
    """

    OTEL_PROVIDER_NAME: ClassVar[str] = "kvmem"

    def __init__(self, model: ModelArgument = None, **options: Any) -> None:
        inherited = {name: options.pop(name) for name in _FRAMEWORK_OPTIONS if name in options}
        self._settings = Settings.model_validate({"model": model, **options})
        self._lease = self._settings._lease
        self.model = self._settings.model
        super().__init__(**inherited)

    @property
    def engine(self) -> "kvmem.Engine | kvmem.Client":
        """Shared by all adapters with the same engine options. The first use loads the model."""
        return backend(self._settings)

    async def close(self) -> None:
        """Save and free the engine, unless another adapter uses it. A later call opens it again."""
        await asyncio.to_thread(self._lease.close)

    async def __aexit__(self, *_: object) -> None:
        # `async with Agent(client)` enters and leaves its client, which other agents may be using.
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        if not any(isinstance(caller, BaseAgent) for caller in callers):
            await self.close()

    async def prime(
        self,
        messages: Sequence[Message] = (),
        *,
        name: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> kvmem.Reply:
        """Compute and store the start of a prompt, for the agent called `name`.

        `options` has the agent's `instructions` and `tools`, as its `default_options` do.
        """
        chat, request = self._request(messages, options or {}, name)
        with _as_framework_errors():
            engine = await backend_async(self._settings)
            return await asyncio.to_thread(engine.prime, without_last_cue(chat), **request)

    def get_response(  # type: ignore[override]
        self,
        messages: Sequence[Message],
        *,
        client_kwargs: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> Any:
        """Return an awaitable `ChatResponse`, or with `stream=True` a `ResponseStream`.

        `options` takes `ChatOptions`, and any request option of `kvmem.Engine.chat`.
        """
        client_kwargs = {**(client_kwargs or {}), _CALLER: _calling_agent()}
        return super().get_response(messages, client_kwargs=client_kwargs, **arguments)

    def service_url(self) -> str:
        """Return the server's address, for traces."""
        return self._settings.base_url or "in-process"

    def to_dict(self, *, exclude: set[str] | None = None, exclude_none: bool = True) -> Any:
        """Return the options from which `from_dict` builds the same client, without the API key."""
        options = self._settings.model_dump(mode="json", exclude={"api_key"}, exclude_none=True)
        saved = {"type": self._get_type_identifier(), **options}
        return {name: value for name, value in saved.items() if name not in (exclude or ())}

    def _inner_get_response(
        self, *, messages: Sequence[Message], stream: bool, options: Mapping[str, Any], **extra: Any
    ) -> Any:
        settings = self._settings
        response_id = uuid.uuid4().hex
        output = options.get("response_format")
        chat, request = self._request(messages, options, extra.get(_CALLER))

        async def updates() -> AsyncIterator[ChatResponseUpdate]:
            with _as_framework_errors():
                engine = await backend_async(settings)
                async with contextlib.aclosing(engine.astream(chat, **request)) as chunks:
                    async for chunk in chunks:
                        update = _convert.to_update(chunk, response_id)
                        if update.contents:
                            yield update

        async def response() -> ChatResponse[Any]:
            with _as_framework_errors():
                engine = await backend_async(settings)
                reply = await engine.achat(chat, **request)
            whole = kvmem.Chunk(reply.text, reply.reasoning, reply.tool_calls, reply)
            return self._finalize_response_updates(
                [_convert.to_update(whole, response_id)], response_format=output
            )

        if stream:
            return self._build_response_stream(updates(), response_format=output)
        return response()

    def _request(
        self, messages: Sequence[Message], options: Mapping[str, Any], name: str | None
    ) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Return the messages and the keywords for the engine, in a call by the agent `name`."""
        with _as_framework_errors():
            chat = _convert.to_messages(messages, options.get("instructions"), name)
            request = request_options(self._settings) | _convert.to_options(options)
        request.setdefault("agent", cache_id("agent-framework", [name]))
        return chat, request


def _calling_agent() -> str | None:
    """Find the name of the agent whose method is calling. The framework passes a client none.

    The search ends at the first coroutine, so a call that a tool or a summariser makes during an
    agent's run does not count as that agent's.
    """
    frame = inspect.currentframe()
    while frame and not frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        owner = frame.f_locals.get("self")
        if isinstance(owner, BaseAgent):
            return owner.name
        frame = frame.f_back
    return None


@contextlib.contextmanager
def _as_framework_errors() -> Iterator[None]:
    try:
        yield
    except kvmem.InvalidRequestError as error:
        raise ChatClientInvalidRequestException(str(error)) from error
    except kvmem.KVMemError as error:
        raise ChatClientException(str(error)) from error
