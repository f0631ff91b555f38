"""A Responses request, as the engine's arguments."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from kvmem_core.server.http.failures import RefusedError, unsupported
from kvmem_core.server.protocols.fields import (
    Arguments,
    Body,
    Effort,
    Fields,
    Json,
    MaxTokens,
    Stop,
    TopLogprobs,
    agent_id,
    function_tool,
    named_choice,
    readable_id,
    schema_format,
)
from kvmem_core.server.protocols.responses import stored
from kvmem_core.server.protocols.responses.items import as_messages


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _as_object(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


class _Tool(Fields):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Any = None
    strict: bool | None = None

    def function_name(self, where: str) -> str:
        if self.type != "function":
            problem = f"is of type {self.type!r}; kvmem hosts no tools, and takes only functions"
            raise unsupported(where, problem)
        return self.name


class _ToolChoice(_Tool):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Tool] = Field(default_factory=list)

    def translated(self) -> Any:
        if self.type in ("auto", "none", "required"):
            return self.type
        if self.type != "allowed_tools":
            return named_choice(self.function_name("tool_choice"))
        tools = [named_choice(tool.function_name("tool_choice")) for tool in self.tools]
        return {"type": self.type, "allowed_tools": {"mode": self.mode, "tools": tools}}


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Any = Field(default=None, alias="schema")

    def translated(self) -> Json | None:
        if self.type == "json_schema":
            return schema_format(self.schema_)
        return {"type": self.type} if self.type == "json_object" else None


class _Text(Fields):
    format: _Format = _Format()


class _Reasoning(Fields):
    effort: Effort | None = None
    summary: str | None = None


class ResponseRequest(Body):
    IGNORED: ClassVar[tuple[str, ...]] = (
        *("user", "service_tier", "safety_identifier", "stream_options", "max_tool_calls"),
        *("prompt_cache_retention", "prompt_cache_options", "truncation", "context_management"),
    )
    REFUSED: ClassVar[Mapping[str, str]] = {
        "conversation": "previous_response_id",
        "prompt": "instructions",
        "background": "stream",
        "moderation": "",
    }

    input: Annotated[list[Json], BeforeValidator(_as_items)] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Annotated[_ToolChoice, BeforeValidator(_as_object)] = _ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: MaxTokens = None
    stop: Stop = None
    include: list[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    prompt_cache_key: Any = None
    metadata: Json = Field(default_factory=dict)

    def record_keys(self) -> list[str]:
        """The stored records that the request refers to."""
        keys = {stored.response_of(item["id"]) for item in self.input if _is_reference(item)}
        if self.previous_response_id:
            keys.add(stored.history_key(self.previous_response_id))
        return sorted(keys)

    def arguments(self, session: str | None, records: Mapping[str, Json]) -> Arguments:
        """Translate the request. `records` has those of `record_keys` that were found."""
        earlier = self._earlier(records)
        items = [stored.item(i["id"], records) if _is_reference(i) else i for i in self.input]
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := [*system, *earlier.get("messages", ()), *as_messages(items)]):
            raise RefusedError("input is required", param="input")
        agent = agent_id(self.prompt_cache_key, session) or earlier.get("agent")
        tools = [
            function_tool(tool.function_name(f"tools[{at}]"), tool.description, tool.parameters)
            for at, tool in enumerate(self.tools)
        ]
        logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        options = self.options(
            agent=agent or readable_id(messages),
            tools=tools,
            tool_choice=self.tool_choice.translated(),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.text.format.translated(),
            max_tokens=self.max_output_tokens,
            stop=self.stop,
            top_logprobs=self.top_logprobs if logprobs else None,
            reasoning_effort=self.reasoning.effort,
        )
        return Arguments(messages, options)

    def _earlier(self, records: Mapping[str, Json]) -> Json:
        if not (id := self.previous_response_id):
            return {}
        if (history := records.get(stored.history_key(id))) is None:
            code, param = "previous_response_not_found", "previous_response_id"
            raise RefusedError(str(stored.not_found(id)), code=code, param=param)
        return history


def _is_reference(item: Json) -> bool:
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    return kind == "item_reference" and isinstance(item.get("id"), str)
