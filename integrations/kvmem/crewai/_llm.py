"""The LLM."""

import asyncio
import contextlib
import difflib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from crewai import Agent
from crewai.events.types.llm_events import LLMCallType
from crewai.hooks.dispatch import HookAborted
from crewai.llms.base_llm import BaseLLM, LLMCallBlockedError, llm_call_context
from crewai.llms.context_window import CONTEXT_WINDOW_USAGE_RATIO
from crewai.utilities.agent_utils import convert_tools_to_openai_schema
from crewai.utilities.exceptions.context_window_exceeding_exception import (
    LLMContextLengthExceededError,
)
from pydantic import BaseModel, field_serializer, field_validator, model_validator

import kvmem
from kvmem import _shapes
from kvmem._adapter import cache_id
from kvmem._settings import (
    Closing,
    ModelArgument,
    Settings,
    backend,
    backend_async,
    request_options,
    sees,
    with_engine_id,
)
from kvmem.crewai import _convert, _identity, _thoughts

_SCHEME = "kvmem://"

# Options that suit one job, and would spoil another. `additional_params` only repeats the rest.
_FOR_ONE_JOB = {"agent", "response_format", "tool_choice", "stop", "additional_params"}
# The options of the LLM that was built last. They hold no engine. A server may build one for each
# user, so that of the current thread or task comes before that of the process.
_latest_here: ContextVar[dict[str, Any] | None] = ContextVar("latest_llm", default=None)
_latest_anywhere: dict[str, Any] | None = None


def latest_llm() -> "KVMemLLM | None":
    """Return an LLM like the one that was built last, for a caller that has none."""
    options = _latest_here.get() or _latest_anywhere
    return KVMemLLM(**options) if options else None


@dataclass
class _Call:
    """One call, as its events and hooks need it."""

    sender: dict[str, Any]  # `from_task` and `from_agent`, which every event carries
    functions: dict[str, Any] | None
    output: type[BaseModel] | dict[str, Any] | None
    messages: list[Any] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)


class KVMemLLM(Settings, BaseLLM, Closing):  # type: ignore[misc]
    """A local model that keeps a persistent KV cache for each agent.

    `model` is a Hugging Face id or a folder, which the first call loads, or an `Engine` or a
    `Client`. One instance can serve every agent. docs/crewai.md lists the options.
    """

    # With CrewAI's defaults for these, JSON conversion and restored checkpoints go to OpenAI.
    llm_type: Literal["kvmem"] = "kvmem"
    provider: Literal["kvmem"] = "kvmem"
    is_litellm: Literal[False] = False

    n: Literal[1] | None = None
    native_tools: bool = True  # False makes agents use ReAct text
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: type[BaseModel] | dict[str, Any] | None = None

    def __init__(self, model: ModelArgument = None, **options: Any) -> None:
        super().__init__(model=model, **options)  # type: ignore[arg-type]
        global _latest_anywhere
        names = self.model_fields_set - _FOR_ONE_JOB
        _latest_anywhere = {name: getattr(self, name) for name in names}
        _latest_here.set(_latest_anywhere)

    @model_validator(mode="before")
    @classmethod
    def _validate_init_fields(cls, data: Any) -> Any:
        """Replace CrewAI's validator, which accepts any keyword and guesses a provider."""
        if not isinstance(data, dict):
            return data
        data = with_engine_id(data)
        data = (data.pop("additional_params", None) or {}) | data
        stop = data.pop("stop_sequences", None) or data.get("stop") or []
        data["stop"] = [stop] if isinstance(stop, str) else stop
        for name in data.keys() - cls.model_fields.keys():
            close = difflib.get_close_matches(name, cls.model_fields, 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"unknown option {name!r}{hint}")
        return data

    @field_validator("model", mode="before")
    @classmethod
    def _without_scheme(cls, value: Any) -> Any:
        return value.removeprefix(_SCHEME) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _mirror_options(self) -> Self:
        """Repeat our options in `additional_params`, so that they survive `Crew.copy`.

        That copies a planning LLM by BaseLLM's fields alone.
        """
        own = type(self).model_fields.keys() - BaseLLM.model_fields.keys()
        self.additional_params = self.model_dump(include=own, exclude_defaults=True)
        return self

    @field_serializer("response_format")
    def _serialize_response_format(self, value: Any) -> Any:
        return _shapes.to_response_format(value)

    @property
    def engine(self) -> "kvmem.Engine | kvmem.Client":
        """Shared by all adapters with the same engine options. The first use loads the model."""
        return backend(self)

    def close(self) -> None:
        """Save and free the engine, unless another adapter uses it. A later call opens it again."""
        self._lease.close()

    async def aclose(self) -> None:
        """Do what `close` does, off the event loop."""
        await asyncio.to_thread(self.close)

    def prime(self, agent: Agent) -> kvmem.Reply:
        """Compute and store the agent's system prompt and tools, ahead of its first task."""
        tools = list(agent.tools or ())
        prompt, _, _ = agent._build_execution_prompt(tools)
        if not prompt.get("system"):
            raise kvmem.InvalidRequestError("this agent has no system prompt to prime")
        messages = [{"role": "system", "content": prompt["system"].rstrip()}]
        schemas = convert_tools_to_openai_schema(tools)[0] if self.native_tools else None
        options = self._options(schemas, None)
        options["agent"] = self.agent or cache_id("crewai", [_identity.role_of(agent)])
        return self.engine.prime(messages, **options)

    def call(
        self,
        messages: str | list[Any],
        tools: list[Any] | None = None,
        callbacks: list[Any] | None = None,
        available_functions: dict[str, Any] | None = None,
        from_task: Any = None,
        from_agent: Any = None,
        response_model: type[BaseModel] | None = None,
    ) -> Any:
        sender = {"from_task": from_task, "from_agent": from_agent}
        call = _Call(sender, available_functions, response_model or self.response_format)
        try:
            return self._ask(call, messages, tools, callbacks)
        except LLMContextLengthExceededError:
            if tools or not getattr(from_agent, "respect_context_window", False):
                raise
        # Without native tools, CrewAI would summarise and then end the task with no answer.
        shorter: list[Any] = _convert.copy_messages(messages)
        self.summarize_messages(shorter, callbacks or [], verbose=False)
        return self._ask(call, shorter, tools, callbacks)

    async def acall(
        self,
        messages: str | list[Any],
        tools: list[Any] | None = None,
        callbacks: list[Any] | None = None,
        available_functions: dict[str, Any] | None = None,
        from_task: Any = None,
        from_agent: Any = None,
        response_model: type[BaseModel] | None = None,
    ) -> Any:
        sender = {"from_task": from_task, "from_agent": from_agent}
        call = _Call(sender, available_functions, response_model or self.response_format)
        with self._announced(call, messages, tools, callbacks) as chat:
            engine = await backend_async(self)
            if not self._effective_stream():
                return self._finish(call, await engine.achat(chat, **call.options))
            async with contextlib.aclosing(engine.astream(chat, **call.options)) as chunks:
                async for chunk in chunks:
                    self._emit_chunk(call, chunk)
            assert chunk.reply
            return self._finish(call, chunk.reply)

    def supports_function_calling(self) -> bool:
        return self.native_tools

    def supports_multimodal(self) -> bool:
        return sees(self)

    def get_context_window_size(self) -> int:
        size = self.context_window_size or self.engine.context_length
        return int(size * CONTEXT_WINDOW_USAGE_RATIO)

    def get_input_tokens_count(
        self,
        messages: str | list[Any],
        tools: list[Any] | None = None,
        response_model: type[BaseModel] | None = None,
    ) -> int:
        chat = _convert.to_prompt(_convert.copy_messages(messages))
        options = self._options(tools, response_model or self.response_format)
        return self.engine.count_tokens(chat, **options) if chat else 0

    def to_config_dict(self) -> dict[str, Any]:
        """Return the options. The model gets a scheme that no provider of CrewAI claims.

        Otherwise `LLM(**config)` would take a name such as `openai/gpt-oss-20b` to OpenAI.
        """
        config = self.model_dump(exclude={"api_key", "additional_params"}, exclude_none=True)
        return config | {"model": _SCHEME + self.model}

    def _options(self, tools: list[Any] | None, output: Any) -> dict[str, Any]:
        options = request_options(self)
        if output:
            options["response_format"] = _shapes.to_response_format(output)
        else:  # a stop string could cut an object short
            options["stop"] = list(self.stop_sequences) or None
        if tools:
            options["tools"] = _convert.to_tools(tools)
            options["tool_choice"] = _shapes.to_tool_choice(self.tool_choice)
            options["parallel_tool_calls"] = self.parallel_tool_calls
        return options

    def _ask(
        self, call: _Call, messages: Any, tools: list[Any] | None, callbacks: list[Any] | None
    ) -> Any:
        with self._announced(call, messages, tools, callbacks) as chat:
            if not self._effective_stream():
                return self._finish(call, self.engine.chat(chat, **call.options))
            with contextlib.closing(self.engine.stream(chat, **call.options)) as chunks:
                for chunk in chunks:
                    self._emit_chunk(call, chunk)
            assert chunk.reply
            return self._finish(call, chunk.reply)

    @contextlib.contextmanager
    def _announced(
        self, call: _Call, messages: Any, tools: list[Any] | None, callbacks: list[Any] | None
    ) -> Iterator[list[dict[str, Any]]]:
        """Fill in `call` and yield its prompt. Emit CrewAI's events for its start and failure."""
        agent = call.sender["from_agent"]
        task = call.sender["from_task"]
        with llm_call_context():
            self._emit_call_started_event(messages, tools, callbacks, call.functions, **call.sender)
            try:
                call.messages = _convert.copy_messages(messages)
                role = _identity.caller(call.messages, agent, task)
                self._invoke_before_llm_call_hooks(call.messages, agent)  # type: ignore[arg-type]
                name = self.agent or cache_id("crewai", [role])
                call.options = self._options(tools, call.output) | {"agent": name}
                yield _convert.to_prompt(call.messages)
            except (HookAborted, LLMCallBlockedError) as denial:
                self._emit_call_denied_event(denial, **call.sender)
                raise
            except (Exception, asyncio.CancelledError) as error:
                self._emit_call_failed_event(str(error) or type(error).__name__, **call.sender)
                if isinstance(error, kvmem.ContextLengthError):
                    raise LLMContextLengthExceededError(str(error)) from error
                raise

    def _emit_chunk(self, call: _Call, chunk: kvmem.Chunk) -> None:
        if chunk.reasoning:
            self._emit_thinking_chunk_event(chunk.reasoning, **call.sender)
        if chunk.text:
            self._emit_stream_chunk_event(chunk.text, call_type=LLMCallType.LLM_CALL, **call.sender)
        tool_calls = _convert.to_calls(chunk.reply) if chunk.reply else []
        for index, tool_call in enumerate(tool_calls):
            self._emit_stream_chunk_event(
                tool_call["function"]["arguments"],
                tool_call=tool_call | {"index": index},
                call_type=LLMCallType.TOOL_CALL,
                **call.sender,
            )

    def _finish(self, call: _Call, reply: kvmem.Reply) -> Any:
        """Return what CrewAI expects: tool calls to run, a tool's result, an object, or text."""
        usage = _convert.to_usage(reply)
        self._track_token_usage_internal(usage)

        # CrewAI's event takes the model's name from the LLM that emits it.
        source = self
        if reply.model and reply.model != self.model:
            source = self.model_copy(update={"model": reply.model})

        def completed(response: Any, kind: LLMCallType = LLMCallType.LLM_CALL) -> None:
            source._emit_call_completed_event(
                response,
                kind,
                messages=call.messages,
                usage=usage,
                finish_reason=reply.finish_reason,
                **call.sender,
            )

        tool_calls = _convert.to_calls(reply)
        if tool_calls and not call.functions:
            tool_calls[0]["id"] = _thoughts.carrying(tool_calls[0]["id"], reply)
            completed(tool_calls, LLMCallType.TOOL_CALL)
            return tool_calls
        if reply.tool_calls and call.functions:
            first = reply.tool_calls[0]  # CrewAI's own providers run only the first, too
            result = self._handle_tool_execution(
                first.name, first.arguments, call.functions, **call.sender
            )
            if result is not None:
                return result
        if isinstance(call.output, type) and not tool_calls:
            value = _convert.to_object(reply, call.output)
            completed(reply.text)
            return value
        completed(reply.text)
        return self._invoke_after_llm_call_hooks(
            call.messages, reply.text, call.sender["from_agent"]
        )
