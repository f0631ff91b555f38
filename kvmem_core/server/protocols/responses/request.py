"""A Responses request, as the engine's arguments."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from kvmem_core.server.http.failures import RefusedError
from kvmem_core.server.protocols.body import Arguments, Body
from kvmem_core.server.protocols.fields import Fields, Json, TopLogprobs, schema_format
from kvmem_core.server.protocols.responses import stored
from kvmem_core.server.protocols.responses.items import Conversation, offer_tools
from kvmem_core.server.protocols.responses.tools import ToolChoice
from kvmem_core.server.protocols.tools import Toolbox


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Any = Field(default=None, alias="schema")

    def translated(self) -> Json | None:
        if self.type == "json_schema":
            return schema_format(self.schema_)
        return {"type": self.type} if self.type == "json_object" else None


class _Text(Fields):
    format: _Format = _Format()


class ResponseRequest(Body):
    IGNORED: ClassVar[tuple[str, ...]] = (
        *("service_tier", "stream_options", "max_tool_calls", "client_metadata"),
        *("prompt_cache_retention", "prompt_cache_options", "truncation", "context_management"),
    )
    INSTEAD: ClassVar[Mapping[str, str]] = {
        "format": "a JSON schema in text.format",
        "instructions": "instructions",
        "conversation": "previous_response_id or input",
        "tools": "tools",
    }

    input: Annotated[list[Json], BeforeValidator(_as_items)] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[Json] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    text: _Text = _Text()
    include: list[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    metadata: Json = Field(default_factory=dict)

    def record_keys(self) -> list[str]:
        """The stored records that the request refers to."""
        keys = {stored.response_of(item["id"]) for item in self.input if _is_reference(item)}
        if self.previous_response_id:
            keys.add(stored.history_key(self.previous_response_id))
        return sorted(keys)

    def new_items(self, records: Mapping[str, Json]) -> list[Json]:
        """The input, with each reference replaced by the stored item."""
        return [stored.item(i["id"], records) if _is_reference(i) else i for i in self.input]

    def earlier_items(self, records: Mapping[str, Json]) -> list[Json]:
        """The conversation up to the previous response, its output included."""
        return self._history(records).get("items", [])

    def arguments(self, session: str | None, records: Mapping[str, Json]) -> Arguments:
        """Translate the request. `records` has those of `record_keys` that were found."""
        toolbox = Toolbox()
        offer_tools(self.tools, toolbox, "tools")
        conversation = Conversation(toolbox)
        if self.instructions:
            conversation.messages.append({"role": "system", "content": self.instructions})
        conversation.extend(self.earlier_items(records), "the previous response's items")
        conversation.extend(self.new_items(records), "input")
        if not conversation.messages:
            raise RefusedError("input is required", param="input")
        logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        options = self.options(
            session,
            **self.tool_choice.options(toolbox),
            response_format=self.text.format.translated(),
            top_logprobs=self.top_logprobs if logprobs else None,
        )
        if self.previous_response_id:
            options.setdefault("agent", self._history(records)["agent"])
        return Arguments(conversation.messages, options, toolbox)

    def _history(self, records: Mapping[str, Json]) -> Json:
        id = self.previous_response_id
        if not id:
            return {}
        history = records.get(stored.history_key(id))
        if history is None:
            message = str(stored.not_found(id))
            code = "previous_response_not_found"
            raise RefusedError(message, code=code, param="previous_response_id")
        return history


def _is_reference(item: Json) -> bool:
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    return kind == "item_reference" and isinstance(item.get("id"), str)
