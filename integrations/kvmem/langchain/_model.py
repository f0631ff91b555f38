"""`ChatKVMem`. Its fields are plain settings, so it can be copied and pickled."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, Literal, Self, cast

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel, LanguageModelInput, ModelProfile
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    convert_to_messages,
)
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool
from pydantic import ConfigDict, field_validator, model_validator

import kvmem
from kvmem._settings import (
    ENGINE_OPTIONS,
    Closing,
    ModelArgument,
    Settings,
    backend,
    backend_async,
    request_options,
)
from kvmem._shapes import resolve_logprobs
from kvmem.langchain import _schemas as schemas
from kvmem.langchain._errors import InvalidRequestError, translated
from kvmem.langchain._identity import agent_id, call_metadata
from kvmem.langchain._messages import to_engine
from kvmem.langchain._options import translated_options
from kvmem.langchain._profile import CAPABILITIES, Profile
from kvmem.langchain._replies import ChunkWriter, to_result

# The request options that are fields of `ChatKVMem`, beside those of `Settings`.
_OWN_OPTIONS = ("stop", "logprobs", "top_logprobs", "parallel_tool_calls", "response_format")
# The keywords of a call that choose the engine.
_ENGINE_CHOICES = ("model", *ENGINE_OPTIONS)
# The keywords of a call that only LangChain reads, or that have no effect here.
_IGNORED = (
    "stream",
    "streaming",
    "ls_structured_output_format",
    "strict",
    "stream_usage",
    "max_retries",
)
# The fields that can change a reply, beside the request options.
_IDENTIFYING = {"model", "base_url", "adapter_path", "revision", "kv_bits", "engine_id"}


class ChatKVMem(BaseChatModel, Settings, Closing):
    """A local chat model that keeps a KV cache for each agent, across turns and processes.

    `model` is a Hugging Face id or a folder, which the first call loads, or an `Engine` or a
    `Client`. One instance can serve a whole graph. docs/langchain.md lists the options.
    """

    model_config = ConfigDict(extra="forbid")

    stop: list[str] | str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    streaming: bool | None = None

    # Accepted so that a hosted model's arguments can stay as they are. They have no effect.
    max_retries: int | None = None
    stream_usage: bool | None = None

    def __init__(self, model: ModelArgument = None, **options: Any) -> None:
        if model is not None:  # it may come as `model_name` instead
            options["model"] = model
        super().__init__(**translated_options(options))

    @field_validator("response_format", mode="before")
    @classmethod
    def _schema_as_format(cls, value: Any) -> Any:
        return None if value is None else schemas.to_response_format(value)

    @model_validator(mode="after")
    def _complete_profile(self) -> Self:
        profile = Profile({**CAPABILITIES, **(self.profile or {})})
        profile.settings = Settings(**{name: getattr(self, name) for name in Settings.model_fields})
        profile.settings._lease = self._lease
        self.profile = cast(ModelProfile, profile)
        return self

    @property
    def engine(self) -> "kvmem.Engine | kvmem.Client":
        """Shared by all adapters with these engine options. A `Client` if `base_url` is set."""
        return backend(self)

    def close(self) -> None:
        """Save and free the engine, unless another adapter uses it. A later call opens it again."""
        self._lease.close()

    async def aclose(self) -> None:
        """Do what `close` does, off the event loop."""
        await asyncio.to_thread(self.close)

    def prime(
        self,
        input: LanguageModelInput,
        config: RunnableConfig | None = None,
        *,
        name: str | None = None,
        **kwargs: Any,
    ) -> kvmem.Reply:
        """Compute and store the start of a prompt, for the agent that will later send it.

        `name` is that agent's or node's name, and `config` has its `thread_id`. Pass the `tools`
        that it will have.
        """
        metadata = call_metadata(config)
        if name:
            metadata["kvmem_agent"] = name
        kwargs.setdefault("agent", self.agent or agent_id(metadata))
        settings, options = self._request(None, None, kwargs)
        prompt = to_engine(self._convert_input(input).to_messages())
        with translated():
            return backend(settings).prime(prompt, **options)

    @property
    def _llm_type(self) -> str:
        return "kvmem"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        names = _IDENTIFYING.union(_OWN_OPTIONS)
        given = self.model_dump(mode="json", include=names, exclude_none=True)
        given |= request_options(self)
        given.pop("timeout", None)  # it does not change the answer
        # LangChain overwrites "stop" with the call's own, even with None.
        return given | {"stop_sequences": self.stop}

    def _get_llm_string(self, stop: list[str] | None = None, **kwargs: Any) -> str:
        kwargs.pop("agent", None)  # who asks does not change the answer
        return super()._get_llm_string(stop, **kwargs)

    # LangChain gives `_stream` neither the call's config nor, as a rule, a run manager. So the
    # agent is named in these four methods, which have the config.

    def invoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        return super().invoke(input, config, **self._with_agent(config, kwargs))

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        return await super().ainvoke(input, config, **self._with_agent(config, kwargs))

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        return super().stream(input, config, **self._with_agent(config, kwargs))

    def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        return super().astream(input, config, **self._with_agent(config, kwargs))

    def _with_agent(self, config: RunnableConfig | None, kwargs: dict[str, Any]) -> dict[str, Any]:
        if kwargs.get("agent") or self.agent:
            return kwargs
        return kwargs | {"agent": agent_id(call_metadata(config))}

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        settings, options = self._request(stop, run_manager, kwargs)
        prompt = to_engine(messages)
        with translated():
            return to_result(backend(settings).chat(prompt, **options), settings.model)

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        settings, options = self._request(stop, run_manager, kwargs)
        prompt = to_engine(messages)
        with translated():
            engine = await backend_async(settings)
            return to_result(await engine.achat(prompt, **options), settings.model)

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        settings, options = self._request(stop, run_manager, kwargs)
        prompt = to_engine(messages)
        writer = ChunkWriter(settings.model)
        with (
            translated(),
            contextlib.closing(backend(settings).stream(prompt, **options)) as chunks,
        ):
            for chunk in chunks:
                yield from writer.pieces(chunk)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        settings, options = self._request(stop, run_manager, kwargs)
        prompt = to_engine(messages)
        writer = ChunkWriter(settings.model)
        with translated():
            engine = await backend_async(settings)
            async with contextlib.aclosing(engine.astream(prompt, **options)) as chunks:
                async for chunk in chunks:
                    for piece in writer.pieces(chunk):
                        yield piece

    def _request(
        self,
        stop: list[str] | None,
        run_manager: CallbackManagerForLLMRun | AsyncCallbackManagerForLLMRun | None,
        kwargs: dict[str, Any],
    ) -> tuple[Self, dict[str, Any]]:
        """Return the settings that choose the engine, and the keywords for its `chat`."""
        given = translated_options({"stop": stop, **kwargs})
        given = {k: v for k, v in given.items() if v is not None and k not in _IGNORED}
        choices = {name: given.pop(name) for name in _ENGINE_CHOICES if name in given}
        settings = self.model_copy(update=choices) if choices else self
        own = {name: getattr(self, name) for name in _OWN_OPTIONS}
        options = request_options(self) | own | given
        if not options.get("agent"):
            metadata = call_metadata() | (run_manager.metadata if run_manager else {})
            options["agent"] = self.agent or agent_id(metadata)
        resolve_logprobs(options)
        tools = schemas.to_tools(options.get("tools", ()))
        options["tools"] = tools or None
        options["tool_choice"] = schemas.to_tool_choice(options.get("tool_choice"), tools)
        if options["response_format"] is not None:
            options["response_format"] = schemas.to_response_format(options["response_format"])
        return settings, options

    def bind(self, **kwargs: Any) -> Any:
        # A binding's `bind_tools` goes to the model inside and forgets the binding's keywords.
        # Those that are fields are therefore set on that model too.
        options = translated_options(kwargs)
        fields = {k: v for k, v in options.items() if k in type(self).model_fields}
        if fields.get("response_format") is not None:  # a copy's fields are not validated
            fields["response_format"] = schemas.to_response_format(fields["response_format"])
        return BaseChatModel.bind(self.model_copy(update=fields) if fields else self, **kwargs)

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: dict[str, Any] | str | bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """`tool_choice` is "auto", "none", "any", "required" or a tool's name."""
        converted = schemas.to_tools(tools)
        if (choice := schemas.to_tool_choice(tool_choice, converted)) is not None:
            kwargs["tool_choice"] = choice
        return self.bind(tools=converted, **kwargs)

    def with_structured_output(
        self,
        schema: dict[str, Any] | type | None = None,
        *,
        method: Literal["json_schema", "function_calling", "json_mode"] = "json_schema",
        include_raw: bool = False,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """Hold the reply to a schema. The method "json_mode" ensures only a JSON object."""
        if method not in ("json_schema", "function_calling", "json_mode"):
            raise InvalidRequestError(
                f"method must be 'json_schema', 'function_calling' or 'json_mode', not {method!r}"
            )
        if schema is None and method != "json_mode":
            raise InvalidRequestError(f"the method {method!r} needs a schema")
        if schema is not None:
            kwargs["ls_structured_output_format"] = {"kwargs": {"method": method}, "schema": schema}
        if method == "function_calling":
            tools = schemas.to_tools([schema])
            name = tools[0]["function"]["name"]
            model = self.bind_tools(tools, tool_choice=name, parallel_tool_calls=False, **kwargs)
            parser = schemas.tool_parser(schema, name)
        else:
            wanted = {"type": "json_object"} if method == "json_mode" else schema
            model = self.bind(response_format=schemas.to_response_format(wanted), **kwargs)
            parser = schemas.text_parser(schema)
        return schemas.with_raw(model, parser) if include_raw else model | parser

    def get_num_tokens_from_messages(
        self, messages: list[BaseMessage], tools: Sequence[Any] | None = None
    ) -> int:
        """Return the `input_tokens` that a call would report."""
        if not messages:
            return 0
        prompt = to_engine(convert_to_messages(messages))
        offered = schemas.to_tools(tools or ()) or None
        with translated():
            return self.engine.count_tokens(prompt, tools=offered, **request_options(self))

    def get_num_tokens(self, text: str) -> int:
        if self.custom_get_token_ids:
            return super().get_num_tokens(text)
        count = self.get_num_tokens_from_messages
        return count([HumanMessage(text)]) - count([HumanMessage("")])
