"""The chat client."""

import contextlib
import inspect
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
from kvmem import _adapter
from kvmem._settings import Settings
from kvmem.agent_framework import _convert

_FRAMEWORK_OPTIONS = (
    *("middleware", "function_invocation_configuration"),
    *("compaction_strategy", "tokenizer", "additional_properties"),
)
_CALLER = "kvmem_caller"


class KVMemChatClient(
    FunctionInvocationLayer[Any],
    ChatMiddlewareLayer[Any],
    ChatTelemetryLayer[Any],
    BaseChatClient[Any],
):
    """A local model that keeps a persistent KV cache for each agent, under the agent's name.

    `model` is a Hugging Face id, a folder or a `kvmem.Engine`. One client can serve every agent.
    docs/agent-framework.md lists the options.
    """

    OTEL_PROVIDER_NAME: ClassVar[str] = "kvmem"

    def __init__(self, model: _adapter.ModelArgument = None, **options: Any) -> None:
        theirs = {name: options.pop(name) for name in _FRAMEWORK_OPTIONS if name in options}
        self._settings = Settings.model_validate({"model": model, **options})
        self.model = self._settings.model
        super().__init__(**theirs)

    @property
    def engine(self) -> "kvmem.Engine | kvmem.Client":
        """Shared by all adapters with the same engine options. The first use loads the model."""
        return _adapter.backend(self._settings)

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
        name, settings, id = extra.get(_CALLER), self._settings, uuid.uuid4().hex
        output = options.get("response_format")
        with _as_framework_errors():
            chat = _convert.to_messages(messages, options.get("instructions"), name)
            agent = settings.agent or _adapter.cache_id("agent-framework", [name or ""], chat)
            request: dict[str, Any] = {"agent": agent}
            request |= _adapter.request_options(settings) | _convert.to_options(options)

        async def updates() -> AsyncIterator[ChatResponseUpdate]:
            with _as_framework_errors():
                engine = await _adapter.backend_async(settings)
                async with contextlib.aclosing(engine.astream(chat, **request)) as chunks:
                    async for chunk in chunks:
                        if (update := _convert.to_update(chunk, id)).contents:
                            yield update

        async def response() -> ChatResponse[Any]:
            with _as_framework_errors():
                engine = await _adapter.backend_async(settings)
                reply = await engine.achat(chat, **request)
            whole = kvmem.Chunk(reply.text, reply.reasoning, reply.tool_calls, reply)
            return self._finalize_response_updates(
                [_convert.to_update(whole, id)], response_format=output
            )

        if stream:
            return self._build_response_stream(updates(), response_format=output)
        return response()


def _calling_agent() -> str | None:
    """Find the name of the agent whose method is calling. The framework passes a client none.

    The search ends at the first coroutine, so a call that a tool or a summariser makes during an
    agent's run does not count as that agent's.
    """
    frame = inspect.currentframe()
    while frame and not frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        if isinstance(owner := frame.f_locals.get("self"), BaseAgent):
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
