"""A Messages request, as the engine's arguments."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from kvmem_core.server.http.failures import RefusedError
from kvmem_core.server.protocols.body import Arguments, Body
from kvmem_core.server.protocols.fields import Blocks, Effort, Fields, Json, schema_format
from kvmem_core.server.protocols.identity import end_user, without_session
from kvmem_core.server.protocols.messages.blocks import Message, as_messages
from kvmem_core.server.protocols.messages.tools import ToolChoice, toolbox_of


class _Thread(Fields):
    type: str


class _Metadata(Fields):
    user_id: str = ""


class _Format(Fields):
    type: Literal["json_schema"]
    schema_: Any = Field(alias="schema")


class _Output(Fields):
    effort: Effort | None = None
    format: _Format | None = None


class MessageRequest(Body):
    IGNORED: ClassVar[tuple[str, ...]] = (
        *("cache_control", "service_tier", "speed", "inference_geo", "diagnostics"),
        *("context_management", "workspace_id", "betas", "billing_policy"),
        *("fallbacks", "fallback_credit_token", "resumption", "server_timeout_minutes"),
    )
    INSTEAD: ClassVar[Mapping[str, str]] = {
        "format": "a JSON schema in output_config.format",
        "instructions": "system",
        "conversation": "messages",
        "tools": "tools",
    }

    messages: list[Message]
    system: Blocks = Field(default_factory=list)
    max_tokens: int | None = Field(None, ge=0)  # 0 only fills the cache
    tools: list[Json] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    output_config: _Output = _Output()
    output_format: _Format | None = None  # the name that it had in beta
    thread: _Thread | None = None
    metadata: _Metadata = _Metadata()
    user_profile_id: Any = None

    def arguments(self, session: str | None) -> Arguments:
        """Translate the request. `session` is its `X-Session-ID`."""
        if self.thread and self.thread.type != "create":
            # It holds only the new turn. At this code, Anthropic's SDK sends the whole history.
            message = "kvmem keeps no threads: send the whole conversation, whose cache it keeps"
            raise RefusedError(message, 404, "thread_not_found", param="thread")
        if self.stream and self.max_tokens == 0:
            raise RefusedError("max_tokens must be at least 1 in a stream", param="max_tokens")
        toolbox = toolbox_of(self.tools)
        messages = as_messages(self.system, self.messages, toolbox)
        if not messages:
            raise RefusedError("messages is empty", param="messages")
        format = self.output_config.format or self.output_format
        options = self.options(
            session,
            **self.tool_choice.options(toolbox),
            user=self._end_user(),
            response_format=schema_format(format.schema_) if format else None,
            reasoning_effort=self.output_config.effort,
        )
        # Off unless asked for, since programs read `content[0]`.
        if not (self.reasoning_effort or self.reasoning.effort):
            options.setdefault("reasoning", False)
        return Arguments(messages, options, toolbox)

    def _end_user(self) -> str | None:
        user_id = without_session(self.metadata.user_id)
        return end_user(user_id, self.safety_identifier, self.user, self.user_profile_id)
