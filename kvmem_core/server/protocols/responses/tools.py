"""The tools of a Responses request, and the items of their calls."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, model_validator

from kvmem_core.server.protocols import builtin_tools
from kvmem_core.server.protocols.fields import Fields, Json
from kvmem_core.server.protocols.tools import Grammar, Tool, Toolbox, custom_tool, full_name
from kvmem_core.validation import validate

# By their type, with the field of a call's item that holds its arguments.
BUILT_IN = {
    "shell": (builtin_tools.SHELL, "action"),
    "local_shell": (builtin_tools.LOCAL_SHELL, "action"),
    "apply_patch": (builtin_tools.APPLY_PATCH, "operation"),
}


class _Skill(Fields):
    name: str
    description: str
    path: str


class _Environment(Fields):
    type: str = "local"
    skills: list[_Skill] = Field(default_factory=list)


class _Tool(Fields):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Any = None
    defer_loading: bool = False
    format: Json = Field(default_factory=dict)
    tools: list[Json] = Field(default_factory=list)
    execution: str = "server"
    environment: _Environment = _Environment()


class _Reference(Fields):
    type: str = "function"
    name: str = ""
    namespace: str | None = None

    def names(self, toolbox: Toolbox) -> list[str]:
        """The full names of the tools that are meant. A tool's namespace may go unsaid."""
        tools = toolbox.tools
        if self.type == "namespace":
            return [name for name, tool in tools.items() if tool.namespace == self.name]
        if self.type not in ("function", "custom"):
            return [self.type]
        wanted = full_name(self.namespace, self.name)
        if wanted in tools:
            return [wanted]
        return [name for name, tool in tools.items() if tool.name == wanted] or [wanted]


class ToolChoice(_Reference):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Reference] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _as_object(cls, choice: Any) -> Any:
        return {"type": choice} if isinstance(choice, str) else choice

    def options(self, toolbox: Toolbox) -> Json:
        match self.type:
            case "auto" | "none" | "required" as mode:
                return toolbox.options(mode)
            case "allowed_tools":
                names = [name for tool in self.tools for name in tool.names(toolbox)]
                return toolbox.options(self.mode, names)
        names = self.names(toolbox)
        return toolbox.forcing(names[0]) if len(names) == 1 else toolbox.options("required", names)


def read_tools(given: list[Json], toolbox: Toolbox, where: str) -> Iterator[Tool]:
    """Yield the tools that run in the client. `toolbox` is told of the hosted ones."""
    for at, entry in enumerate(given):
        place = f"{where}[{at}]"
        declared = validate(_Tool, entry, place)
        if declared.type == "namespace":
            members = read_tools(declared.tools, toolbox, f"{place}.tools")
            yield from _in_namespace(declared, members)
        elif tool := _client_tool(declared, place):
            yield dataclasses.replace(tool, kind=declared.type, deferred=declared.defer_loading)
        else:
            toolbox.leave_out(entry, place)


def _client_tool(declared: _Tool, where: str) -> Tool | None:
    if declared.type == "function":
        return Tool(declared.name, declared.description, declared.parameters)
    if declared.type == "custom":
        grammar = None
        if declared.format.get("type", "text") != "text":
            grammar = validate(Grammar, declared.format, f"{where}.format")
        return custom_tool(declared.name, declared.description, grammar)
    if declared.type == "tool_search" and declared.execution == "client":
        return Tool("tool_search", declared.description, declared.parameters)
    if declared.type not in BUILT_IN or declared.environment.type != "local":
        return None
    tool, _ = BUILT_IN[declared.type]
    lines = [str(tool.description)]
    for skill in declared.environment.skills:
        lines.append(f"The skill {skill.name}, in {skill.path}: {skill.description}")
    return dataclasses.replace(tool, description="\n".join(lines))


def _in_namespace(namespace: _Tool, members: Iterator[Tool]) -> Iterator[Tool]:
    """A chat template has no place for a group's description, so its first tool carries it."""
    about = namespace.description and f"About the {namespace.name} tools: {namespace.description}"
    for tool in members:
        yield dataclasses.replace(
            tool,
            namespace=namespace.name,
            description="\n\n".join(filter(None, [tool.description, about])),
            deferred=tool.deferred or namespace.defer_loading,
        )
        about = None


def call_fields(tool: Tool, kind: str, arguments: str) -> Json:
    """Write the fields that are particular to a call of this kind. `arguments` is JSON text."""
    name = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    if kind == "function":
        return {"type": "function_call", **name, "arguments": arguments}
    parsed = json.loads(arguments)
    if kind == "custom":
        return {"type": "custom_tool_call", **name, "input": parsed["input"]}
    if kind == "tool_search":
        return {"type": "tool_search_call", "execution": "client", "arguments": parsed}
    if kind == "local_shell":
        parsed |= {"type": "exec", "env": {}}
    _, field = BUILT_IN[kind]
    return {"type": f"{kind}_call", field: parsed}
