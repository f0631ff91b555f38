"""Tool calling for templates that have none, in the plain form that most models know."""

from collections.abc import Callable

from kvmem_core.chat.syntax import Syntax
from kvmem_core.chat.values import Json, dumps

_OPEN, _MIDDLE, _CLOSE = '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"


def syntax(mark: Callable[[str], str]) -> Syntax:
    opening, close = mark(_OPEN), mark(_CLOSE)
    return Syntax(opening, _MIDDLE, f"{close}\n{opening}", close, mark("<tool_call>"))


def instructions(tools: list[Json]) -> str:
    listing = "\n".join(dumps(tool["function"]) for tool in tools)
    return (
        f"You can call these tools:\n{listing}\n\n"
        f'To call a tool, write:\n{_OPEN}tool name{_MIDDLE}{{"parameter": "value"}}{_CLOSE}\n'
        "Its result comes back in <tool_response> tags. If you need no tool, just answer."
    )


def call(name: str, arguments: Json) -> str:
    return f"{_OPEN}{name}{_MIDDLE}{dumps(arguments)}{_CLOSE}"


def result(content: str) -> str:
    return f"<tool_response>\n{content}\n</tool_response>"
