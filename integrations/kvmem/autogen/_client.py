"""The model client."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Coroutine, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeVar, cast

from autogen_core import EVENT_LOGGER_NAME, CancellationToken, Component
from autogen_core.logging import LLMCallEvent, LLMStreamEndEvent, LLMStreamStartEvent
from autogen_core.models import (
    ChatCompletionClient,
    CreateResult,
    LLMMessage,
    ModelFamily,
    ModelInfo,
    RequestUsage,
)
from autogen_core.tools import Tool, ToolSchema
from pydantic import BaseModel, field_validator

import kvmem
from kvmem import _shapes
from kvmem._adapter import cache_id
from kvmem._settings import (
    Closing,
    Facts,
    ModelArgument,
    Settings,
    backend,
    backend_async,
    request_options,
    sees,
)
from kvmem.autogen import _convert, _identity

T = TypeVar("T")

_events = logging.getLogger(EVENT_LOGGER_NAME)
_MODEL_INFO = {
    "function_calling": True,
    "json_output": True,
    "structured_output": True,
    "multiple_system_messages": True,
    "family": ModelFamily.UNKNOWN,
}


class _ModelInfo(Facts):
    ASKED: ClassVar = {"vision": sees}  # without it, an agent takes the images out of its messages


class Config(Settings):
    stop: str | list[str] | None = None
    tool_choice: str | dict[str, Any] | None = None  # replaces "auto", which agents always send
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    model_info: dict[str, Any] | None = None

    @field_validator("response_format", mode="before")
    @classmethod
    def _class_as_schema(cls, value: Any) -> Any:
        return _convert.to_response_format(value)


class KVMemChatCompletionClient(ChatCompletionClient, Component[Config], Closing):
    """A local model that keeps a persistent KV cache for each agent.

    `model` is a Hugging Face id or a folder, which the first call loads, or an `Engine` or a
    `Client`. One client can serve every agent. docs/autogen.md lists the options.
    """

    component_type = "model"
    component_config_schema = Config
    component_provider_override = "kvmem.autogen.KVMemChatCompletionClient"

    def __init__(self, model: ModelArgument = None, **options: Any) -> None:
        self._config = Config.model_validate({"model": model, **options})
        self._lease = self._config._lease
        self._usage = RequestUsage(0, 0)

    @property
    def engine(self) -> "kvmem.Engine | kvmem.Client":
        """Shared by all adapters with the same engine options. The first use loads the model."""
        return backend(self._config)

    async def create(
        self,
        messages: Sequence[LLMMessage],
        *,
        tools: Sequence[Tool | ToolSchema] = (),
        tool_choice: Tool | Literal["auto", "required", "none"] = "auto",
        json_output: bool | type[BaseModel] | None = None,
        extra_create_args: Mapping[str, Any] | None = None,
        cancellation_token: CancellationToken | None = None,
    ) -> CreateResult:
        chat, options = self._request(messages, tools, tool_choice, json_output, extra_create_args)

        async def ask() -> kvmem.Reply:
            engine = await backend_async(self._config)
            return await engine.achat(chat, **options)

        reply = await _cancellable_task(ask(), cancellation_token)
        result = self._result(reply)
        _events.info(LLMCallEvent(messages=chat, **_event_fields(reply, result)))
        return result

    async def create_stream(
        self,
        messages: Sequence[LLMMessage],
        *,
        tools: Sequence[Tool | ToolSchema] = (),
        tool_choice: Tool | Literal["auto", "required", "none"] = "auto",
        json_output: bool | type[BaseModel] | None = None,
        extra_create_args: Mapping[str, Any] | None = None,
        cancellation_token: CancellationToken | None = None,
    ) -> AsyncGenerator[str | CreateResult, None]:
        """Reasoning is streamed between `<think>` tags, as AutoGen's OpenAI client does."""
        chat, options = self._request(messages, tools, tool_choice, json_output, extra_create_args)
        _events.info(LLMStreamStartEvent(messages=chat))
        thinking = False
        async with contextlib.aclosing(self._chunks(chat, options, cancellation_token)) as chunks:
            async for chunk in chunks:
                if chunk.reasoning:
                    yield chunk.reasoning if thinking else f"<think>{chunk.reasoning}"
                    thinking = True
                if thinking and (chunk.text or chunk.reply):
                    yield "</think>"
                    thinking = False
                if chunk.text:
                    yield chunk.text
                if chunk.reply:
                    result = self._result(chunk.reply)
                    _events.info(LLMStreamEndEvent(**_event_fields(chunk.reply, result)))
                    yield result

    async def close(self) -> None:
        """Save and free the engine, unless another adapter uses it. A later call opens it again."""
        await asyncio.to_thread(self._lease.close)

    async def prime(
        self,
        messages: Sequence[LLMMessage],
        *,
        name: str | None = None,
        tools: Sequence[Tool | ToolSchema] = (),
    ) -> kvmem.Reply:
        """Compute and store the start of a prompt, for the agent called `name`."""
        agent = self._config.agent or cache_id("autogen", [name])
        chat, options = self._request(
            messages, tools, "auto", None, {"agent": agent} if agent else None
        )
        engine = await backend_async(self._config)
        return await asyncio.to_thread(engine.prime, _shapes.without_last_cue(chat), **options)

    def actual_usage(self) -> RequestUsage:
        return self._usage

    def total_usage(self) -> RequestUsage:
        return self._usage

    def count_tokens(
        self, messages: Sequence[LLMMessage], *, tools: Sequence[Tool | ToolSchema] = ()
    ) -> int:
        if not messages:  # a token-limited context may trim itself to nothing
            return 0
        chat, options = self._request(messages, tools, "auto", None, None)
        return self.engine.count_tokens(chat, **options)

    def remaining_tokens(
        self, messages: Sequence[LLMMessage], *, tools: Sequence[Tool | ToolSchema] = ()
    ) -> int:
        return self.engine.context_length - self.count_tokens(messages, tools=tools)

    @property
    def model_info(self) -> ModelInfo:
        info = _ModelInfo(_MODEL_INFO | (self._config.model_info or {}))
        info.settings = self._config
        return cast(ModelInfo, info)

    @property
    def capabilities(self) -> Any:
        return self.model_info

    def _to_config(self) -> Config:
        return self._config

    @classmethod
    def _from_config(cls, config: Config) -> Self:
        return cls(**dict(config))

    def _request(
        self,
        messages: Sequence[LLMMessage],
        tools: Sequence[Tool | ToolSchema],
        tool_choice: Tool | str,
        json_output: bool | type[BaseModel] | None,
        extra: Mapping[str, Any] | None,
    ) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        config = self._config
        chat = _convert.to_messages(messages)
        options = request_options(config) | {
            "agent": config.agent or cache_id("autogen", _identity.caller(messages)),
            "stop": config.stop,
            "logprobs": config.logprobs,
            "top_logprobs": config.top_logprobs,
            "response_format": config.response_format if json_output is None else json_output,
        }
        if tools:
            options["tools"] = _convert.to_tools(tools)
            options["tool_choice"] = config.tool_choice if tool_choice == "auto" else tool_choice
            options["parallel_tool_calls"] = config.parallel_tool_calls
        elif tool_choice not in ("auto", "none"):
            raise kvmem.InvalidRequestError("tool_choice demands a call, but there are no tools")
        options |= extra or {}
        _shapes.resolve_logprobs(options)
        options["tool_choice"] = _convert.to_tool_choice(options.get("tool_choice"))
        options["response_format"] = _convert.to_response_format(options["response_format"])
        return chat, options

    async def _chunks(
        self, chat: list[dict[str, Any]], options: dict[str, Any], token: CancellationToken | None
    ) -> AsyncGenerator[kvmem.Chunk, None]:
        """Read the stream in its own task, so that the token also cancels it between chunks."""
        queue: asyncio.Queue[kvmem.Chunk | None] = asyncio.Queue()

        async def read() -> None:
            engine = await backend_async(self._config)
            async for chunk in engine.astream(chat, **options):
                queue.put_nowait(chunk)

        task = _cancellable_task(read(), token)
        task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while chunk := await queue.get():
                if token and token.is_cancelled():
                    raise asyncio.CancelledError
                yield chunk
            await task
        finally:
            task.cancel()

    def _result(self, reply: kvmem.Reply) -> CreateResult:
        self._usage = RequestUsage(
            self._usage.prompt_tokens + reply.usage.prompt_tokens,
            self._usage.completion_tokens + reply.usage.completion_tokens,
        )
        return _convert.to_result(reply)


def _cancellable_task(
    work: Coroutine[Any, Any, T], token: CancellationToken | None
) -> "asyncio.Task[T]":
    task = asyncio.create_task(work)

    def cancel() -> None:  # unlike `link_future`, this is safe from any thread
        with contextlib.suppress(RuntimeError):  # the loop has closed
            task.get_loop().call_soon_threadsafe(task.cancel)

    if token and token.is_cancelled():
        task.cancel()
    elif token:
        token.add_callback(cancel)
    return task


def _event_fields(reply: kvmem.Reply, result: CreateResult) -> dict[str, Any]:
    """Return the fields of a log event. AutoGen's usage has no place for those of the cache."""
    return {
        "model": reply.model,
        "response": result.model_dump(),
        "prompt_tokens": reply.usage.prompt_tokens,
        "completion_tokens": reply.usage.completion_tokens,
        "cached_tokens": reply.usage.cached_tokens,
        "reasoning_tokens": reply.usage.reasoning_tokens,
        "cache_id": reply.cache.agent,
        "cache_source": reply.cache.source,
        "cache_reason": reply.cache.reason,
    }
