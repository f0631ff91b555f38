"""A Messages request, as the engine's arguments."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from kvmem_core.server.http.failures import RefusedError, unsupported
from kvmem_core.server.protocols.fields import (
    Arguments,
    Body,
    Effort,
    Fields,
    Json,
    Stop,
    agent_id,
    function_tool,
    named_choice,
    readable_id,
    schema_format,
)
from kvmem_core.server.protocols.messages.blocks import Blocks, Message, as_messages


class _Tool(Fields):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Any = None

    def translated(self, where: str) -> Json:
        if self.type != "custom":
            problem = "kvmem hosts no tools, and takes only those with an input_schema"
            raise unsupported(where, f"is of type {self.type!r}; {problem}")
        return function_tool(self.name, self.description, self.input_schema)


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def translated(self) -> Any:
        return {"any": "required", "tool": named_choice(self.name)}.get(self.type, self.type)


class _Thinking(Fields):
    type: str
    budget_tokens: int | None = Field(None, ge=0)


class _Thread(Fields):
    type: str


class _Format(Fields):
    type: Literal["json_schema"]
    schema_: Any = Field(alias="schema")


class _Output(Fields):
    effort: Effort | None = None
    format: _Format | None = None


class MessageRequest(Body):
    IGNORED: ClassVar[tuple[str, ...]] = (
        *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
        *("context_management", "user_profile_id", "workspace_id", "betas", "billing_policy"),
        *("fallbacks", "fallback_credit_token", "resumption", "server_timeout_minutes"),
    )
    REFUSED: ClassVar[Mapping[str, str]] = {
        "mcp_servers": "tools",
        "container": "",
        "compaction": "",
    }

    messages: list[Message]
    system: Blocks = Field(default_factory=list)
    max_tokens: int | None = Field(None, ge=0)  # 0 only fills the cache
    stop_sequences: Stop = None
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _Output = _Output()
    output_format: _Format | None = None  # the name that it had in beta
    thread: _Thread | None = None
    prompt_cache_key: Any = None

    def arguments(self, session: str | None) -> Arguments:
        """Translate the request. `session` is its `X-Session-ID`."""
        if self.thread and self.thread.type != "create":
            # It holds only the new turn. At this code, Anthropic's SDK sends the whole history.
            message = "kvmem keeps no threads: send the whole conversation, whose cache it keeps"
            raise RefusedError(message, 404, "thread_not_found", param="thread")
        if not (messages := as_messages(self.system, self.messages)):
            raise RefusedError("messages is empty", param="messages")
        if self.stream and self.max_tokens == 0:
            raise RefusedError("max_tokens must be at least 1 in a stream", param="max_tokens")
        format, thinking = self.output_config.format or self.output_format, self.thinking
        options = self.options(
            agent=agent_id(self.prompt_cache_key, session) or readable_id(messages),
            tools=[tool.translated(f"tools[{at}]") for at, tool in enumerate(self.tools)],
            tool_choice=self.tool_choice.translated(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format=schema_format(format.schema_) if format else None,
            max_tokens=self.max_tokens or None,
            stop=self.stop_sequences,
            reasoning=thinking.type != "disabled" if thinking else None,
            reasoning_budget=thinking.budget_tokens if thinking else None,
            reasoning_effort=self.output_config.effort,
        )
        if not self.reasoning_effort:  # off unless asked for, since programs read `content[0]`
            options.setdefault("reasoning", False)
        return Arguments(messages, options)
