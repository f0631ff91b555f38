"""A request's tools, of every kind, as the functions that the engine takes."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import llguidance

from kvmem_core.server.http.failures import RefusedError, unsupported
from kvmem_core.server.protocols.fields import Fields, Json

Mode = Literal["auto", "none", "required"]


@dataclass(frozen=True)
class Tool:
    """A tool that runs in the client. `kind` is its `type` in the protocol."""

    name: str
    description: str | None
    parameters: Any
    enforced: Json | None = None  # a stricter schema than the model is shown
    kind: str = "function"
    namespace: str | None = None
    deferred: bool = False

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name)

    @property
    def function(self) -> Json:
        """The tool as the model sees it."""
        return {
            "name": self.full_name,
            "description": self.description,
            "parameters": self.parameters,
        }


def full_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model calls a tool."""
    return f"{namespace}.{name}" if namespace else name


def object_schema(required: Sequence[str], **properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


class Grammar(Fields):
    syntax: Literal["lark", "regex"]
    definition: str


def custom_tool(name: str, description: str | None, grammar: Grammar | None) -> Tool:
    """Make a tool that takes free text. To the model, that is its one argument, `input`."""
    text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
    if grammar is None:
        return Tool(name, description, object_schema(["input"], input=text), kind="custom")
    source = grammar.definition.encode(errors="replace").decode()  # JSON allows lone surrogates
    if grammar.syntax == "regex":
        text["description"] += f" It must match this regular expression: {source}"
        source = f"start: /{llguidance.regex_to_lark(source, '')}/"
    else:
        text["description"] += f" It must follow this Lark grammar:\n{source}"
    enforced = object_schema(["input"], input={"type": "string", "x-lark": source})
    return Tool(name, description, object_schema(["input"], input=text), enforced, "custom")


class Toolbox:
    """Collects the tools that a request offers, and those that its conversation loads.

    A deferred tool is not listed at the start of the prompt. Its definition stands in the message
    that loads it, so all that came before keeps its cache.
    """

    def __init__(self) -> None:
        self.hosted: dict[str, str] = {}  # the type of each tool that is left out, by its name
        self.can_search = True  # if not, nothing would load a deferred tool, so it is listed
        self._offered: dict[str, Tool] = {}
        self._loaded: dict[str, Tool] = {}
        self._removed: set[str] = set()

    @property
    def tools(self) -> Mapping[str, Tool]:
        """All the client's tools, by their full names."""
        return self._offered | self._loaded

    def offer(self, tool: Tool) -> None:
        if tool.full_name in self._offered:
            raise RefusedError(f"two tools are named {tool.full_name!r}", param="tools")
        self._offered[tool.full_name] = tool

    def offer_all(self, tools: list[Json], read: Callable[[Json, str], Tool | None]) -> None:
        """Offer a request's `tools`. `read` returns None for a hosted one."""
        for at, given in enumerate(tools):
            if tool := read(given, f"tools[{at}]"):
                self.offer(tool)
            else:
                self.leave_out(given, f"tools[{at}]")

    def leave_out(self, given: Json, where: str) -> None:
        """Note a hosted tool. One that brings a schema is a function with a mistyped type."""
        kind = given.get("type")
        has_schema = any(given.get(key) for key in ("function", "parameters", "input_schema"))
        if not isinstance(kind, str) or (has_schema and kind != "tool_search"):
            raise unsupported(where, f"is of type {kind!r}, which is no kind of tool")
        self.hosted[str(given.get("name") or kind)] = kind

    def load(self, tool: Tool) -> str:
        """Make a tool callable, and return the text that tells the model of it."""
        self._removed.discard(tool.full_name)
        offered = self._offered.get(tool.full_name)
        if offered and self._is_listed(offered):
            return f"You can call the tool {tool.full_name}."
        self._loaded[tool.full_name] = tool
        return f"You can now call this tool: {json.dumps(tool.function, ensure_ascii=False)}"

    def load_by_name(self, name: str) -> str:
        tool = self._offered.get(name)
        return self.load(tool) if tool else f"The tool {name} is no longer available."

    def remove(self, name: str) -> str:
        """Bar calls to a tool. It stays in the list, so that the prompt's start does not change."""
        self._removed.add(name)
        return f"The tool {name} is no longer available."

    def options(self, mode: Mode, allowed: Sequence[str] | None = None) -> Json:
        """Return the engine's `tools` and `tool_choice`. The model may call only the `allowed`."""
        tools = self._for_engine(wanted=allowed if mode == "required" and allowed else ())
        if allowed is None and not self._removed:
            names = list(tools)
            choice: Any = mode
        else:
            names = self._callable(tools, list(tools) if allowed is None else allowed)
            named = [_named(name) for name in names]
            choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}
        if mode == "required" and self.hosted and not names:
            raise self._demanded(", ".join(self.hosted))
        return {"tools": list(tools.values()), "tool_choice": mode if mode == "none" else choice}

    def forcing(self, name: str) -> Json:
        """Return the engine's `tools` and `tool_choice` for exactly one call to this tool."""
        if name in self.hosted and name not in self.tools:
            raise self._demanded(name)
        return {"tools": list(self._for_engine([name]).values()), "tool_choice": _named(name)}

    def _is_listed(self, tool: Tool) -> bool:
        return not (tool.deferred and self.can_search)

    def _for_engine(self, wanted: Sequence[str]) -> dict[str, Json]:
        """A tool that the model must call is listed, unless it has been loaded."""
        unseen = set(wanted) - self._loaded.keys()
        listed = [t for name, t in self._offered.items() if self._is_listed(t) or name in unseen]
        tools = {tool.full_name: _entry(tool, listed=True) for tool in listed}
        return tools | {name: _entry(tool, listed=False) for name, tool in self._loaded.items()}

    def _callable(self, tools: Mapping[str, Json], names: Sequence[str]) -> list[str]:
        """Drop the tools that cannot be called now. The engine refuses an unknown name."""
        unavailable = (self._offered.keys() | self.hosted.keys()) - tools.keys() | self._removed
        return [name for name in names if name not in unavailable]

    @staticmethod
    def _demanded(name: str) -> RefusedError:
        return unsupported("tool_choice", f"demands {name}, but kvmem hosts no tools")


def _entry(tool: Tool, *, listed: bool) -> Json:
    return {
        "type": "function",
        "function": tool.function,
        "enforced": tool.enforced,
        "listed": listed,
    }


def _named(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}
