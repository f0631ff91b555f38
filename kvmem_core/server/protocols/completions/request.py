"""A Chat Completions request, as the engine's arguments."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field, model_validator

from kvmem_core.server.http.failures import RefusedError, unsupported
from kvmem_core.server.protocols.fields import (
    Arguments,
    Body,
    Effort,
    Fields,
    MaxTokens,
    Stop,
    TopLogprobs,
    agent_id,
)


class _StreamOptions(Fields):
    include_usage: bool = False


class _Reasoning(Fields):
    """Other servers' switches: an object as at OpenRouter or DeepSeek, a flag, or an effort."""

    enabled: bool | None = None
    effort: Effort | None = None
    max_tokens: Any = Field(
        default=None, validation_alias=AliasChoices("max_tokens", "budget_tokens")
    )

    @model_validator(mode="before")
    @classmethod
    def _as_object(cls, value: Any) -> Any:
        if isinstance(value, bool | str):
            return {"enabled" if isinstance(value, bool) else "effort": value}
        if isinstance(value, dict) and "type" in value:
            return value | {"enabled": value["type"] != "disabled"}
        return value


class Completion(Body):
    IGNORED: ClassVar[tuple[str, ...]] = (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_retention", "prompt_cache_options", "verbosity", "keep_alive"),
    )
    REFUSED: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("functions", "function_call"), "tools and tool_choice"),
        **dict.fromkeys(("audio", "moderation", "web_search_options"), ""),
    }

    messages: Any = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: Any = None
    response_format: Any = None
    max_tokens: MaxTokens = None
    max_completion_tokens: MaxTokens = None
    stop: Stop = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    reasoning_effort: Effort | None = None
    reasoning: _Reasoning = Field(
        _Reasoning(),
        validation_alias=AliasChoices("reasoning", "thinking", "enable_thinking", "think"),
    )
    modalities: list[str] | None = None
    prompt_cache_key: Any = None
    stream_options: _StreamOptions = _StreamOptions()

    def arguments(self, session: str | None) -> Arguments:
        """Translate the request. `session` is its `X-Session-ID`."""
        if set(self.modalities or ()) - {"text"}:
            raise unsupported("modalities", "is not supported, except as ['text']")
        if self.top_logprobs and not self.logprobs:
            raise RefusedError("top_logprobs needs logprobs to be true", param="top_logprobs")
        reasoning = self.reasoning
        options = self.options(
            agent=agent_id(self.prompt_cache_key, session),
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.response_format,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=self.stop,
            top_logprobs=self.top_logprobs if self.logprobs else None,
            reasoning=reasoning.enabled,
            reasoning_effort=reasoning.effort,
            reasoning_budget=reasoning.max_tokens,
        )
        return Arguments(self.messages, options)
