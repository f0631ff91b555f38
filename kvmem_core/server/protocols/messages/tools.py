"""The tools of a Messages request."""

import dataclasses
import json
import re
from typing import Any, Literal

from pydantic import Field

from kvmem_core.server.protocols import builtin_tools
from kvmem_core.server.protocols.fields import Fields, Json
from kvmem_core.server.protocols.tools import Tool, Toolbox
from kvmem_core.validation import validate

_VERSION = re.compile(r"_\d{8}$")
_BUILT_IN = {
    "bash": builtin_tools.BASH,
    "memory": builtin_tools.MEMORY,
    "text_editor": builtin_tools.TEXT_EDITOR,
}


class _Tool(Fields):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Any = None
    input_examples: list[Json] = Field(default_factory=list)
    defer_loading: bool = False


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def options(self, toolbox: Toolbox) -> Json:
        if self.type == "tool":
            return toolbox.forcing(self.name)
        options = toolbox.options("required" if self.type == "any" else self.type)
        if self.disable_parallel_tool_use:
            options["parallel_tool_calls"] = False
        return options


def toolbox_of(tools: list[Json]) -> Toolbox:
    toolbox = Toolbox()
    toolbox.offer_all(tools, read_tool)
    # Any listed tool may be the client's own search, unless the request counts on a hosted one.
    hosted_search = any(kind.startswith("tool_search") for kind in toolbox.hosted.values())
    any_listed = any(not tool.deferred for tool in toolbox.tools.values())
    toolbox.can_search = any_listed and not hosted_search
    return toolbox


def read_tool(given: Json, where: str) -> Tool | None:
    """Return a tool that runs in the client, or None for a hosted one."""
    declared = validate(_Tool, given, where)
    if declared.type == "custom":
        tool = Tool(declared.name, declared.description, declared.input_schema)
    elif declared.name == builtin_tools.OLD_TEXT_EDITOR.name:
        tool = builtin_tools.OLD_TEXT_EDITOR
    elif (family := _VERSION.sub("", declared.type)) in _BUILT_IN:
        tool = _BUILT_IN[family]
    else:
        return None
    description = tool.description
    for example in declared.input_examples:
        description = f"{description or ''}\nExample: {json.dumps(example, ensure_ascii=False)}"
    return dataclasses.replace(
        tool,
        name=declared.name or tool.name,
        description=description,
        deferred=declared.defer_loading,
    )
