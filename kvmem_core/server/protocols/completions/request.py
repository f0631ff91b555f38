"""A Chat Completions request, as the engine's arguments."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from kvmem_core.chat.prompt.messages import call_entry
from kvmem_core.server.http.failures import RefusedError, unsupported
from kvmem_core.server.protocols.body import Arguments, Body
from kvmem_core.server.protocols.fields import Effort, Fields, Json, TopLogprobs
from kvmem_core.server.protocols.tools import Grammar, Mode, Tool, Toolbox, custom_tool
from kvmem_core.validation import validate


class _Function(Fields):
    name: str
    description: str | None = None
    parameters: Any = None


class _Format(Fields):
    type: Literal["text", "grammar"] = "text"
    grammar: Grammar | None = None


class _Custom(Fields):
    name: str
    description: str | None = None
    format: _Format = _Format()


class _CustomCall(Fields):
    name: str
    input: str = ""


class _Allowed(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Json]


class _StreamOptions(Fields):
    include_usage: bool = False


class Completion(Body):
    IGNORED: ClassVar[tuple[str, ...]] = (
        *("metadata", "store", "service_tier", "prediction", "verbosity", "keep_alive"),
        *("prompt_cache_retention", "prompt_cache_options"),
    )
    INSTEAD: ClassVar[Mapping[str, str]] = {
        "format": "a JSON schema in response_format",
        "instructions": "a system message",
        "conversation": "messages",
        "tools": "tools and tool_choice",
    }

    messages: Any = None
    tools: list[Json] = Field(default_factory=list)
    tool_choice: Any = "auto"
    response_format: Any = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    reasoning_effort: Effort | None = None
    stream_options: _StreamOptions = _StreamOptions()
    # vLLM's switches for what kvmem does by itself after an assistant message.
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def arguments(self, session: str | None) -> Arguments:
        """Translate the request. `session` is its `X-Session-ID`."""
        if self.top_logprobs and not self.logprobs:
            raise RefusedError("top_logprobs needs logprobs to be true", param="top_logprobs")
        self._check_continuation()
        toolbox = Toolbox()
        toolbox.offer_all(self.tools, _tool)
        options = self.options(
            session,
            **_tool_options(toolbox, self.tool_choice),
            response_format=self.response_format,
            top_logprobs=self.top_logprobs if self.logprobs else None,
        )
        messages = self.messages
        if isinstance(messages, list):  # the engine says what is wrong with anything else
            messages = [_message(each, f"messages[{at}]") for at, each in enumerate(messages)]
        return Arguments(messages, options, toolbox)

    def _check_continuation(self) -> None:
        if self.add_generation_prompt and not self.continue_final_message:
            return
        match self.messages:
            case [*_, {"role": "assistant"}]:
                return
        name = "continue_final_message" if self.continue_final_message else "add_generation_prompt"
        raise unsupported(name, "is supported only when the last message is the assistant's")


def _tool(given: Json, where: str) -> Tool | None:
    """Read a function or a custom tool. Any other kind is hosted."""
    kind = given.get("type") or "function"
    if kind == "function":
        function = validate(_Function, given.get("function"), f"{where}.function")
        return Tool(function.name, function.description, function.parameters)
    if kind == "custom":
        custom = validate(_Custom, given.get("custom"), f"{where}.custom")
        return custom_tool(custom.name, custom.description, custom.format.grammar)
    return None


def _tool_options(toolbox: Toolbox, choice: Any) -> Json:
    def name(given: Json) -> str:
        tool = _tool(given, "tool_choice")
        return tool.name if tool else str(given["type"])

    if not isinstance(choice, dict):
        return toolbox.options(validate(Mode, choice, "tool_choice"))
    if "allowed_tools" in choice:
        allowed = validate(_Allowed, choice["allowed_tools"], "tool_choice.allowed_tools")
        return toolbox.options(allowed.mode, [name(tool) for tool in allowed.tools])
    return toolbox.forcing(name(choice))


def _message(message: Any, where: str) -> Any:
    """Rewrite calls to custom tools. The rest of a message is already in the engine's shape."""
    if not isinstance(message, dict) or not isinstance(message.get("tool_calls"), list):
        return message
    calls = []
    for at, call in enumerate(message["tool_calls"]):
        if isinstance(call, dict) and call.get("type") == "custom":
            custom = validate(_CustomCall, call.get("custom"), f"{where}.tool_calls[{at}].custom")
            call = call_entry(call.get("id", ""), custom.name, {"input": custom.input})
        calls.append(call)
    return message | {"tool_calls": calls}
