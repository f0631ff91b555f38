"""Tool calling for templates that have none, in a plain form close to what most models know."""

from collections.abc import Callable

from kvmem_core.chat.template.syntax import Syntax
from kvmem_core.chat.values import Json, dumps

_OPEN, _MIDDLE, _CLOSE = '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"
# One block holds all calls. Offered a second block, a small model repeats its call without end.
_BETWEEN = '}\n{"name": "'


def syntax(mark: Callable[[str], str]) -> Syntax:
    return Syntax(mark(_OPEN), _MIDDLE, _BETWEEN, mark(_CLOSE), mark("<tool_call>"))


def instructions(tools: list[Json]) -> str:
    listing = "\n".join(dumps(tool["function"]) for tool in tools)
    return (
        f"You can call these tools:\n{listing}\n\n"
        "If you need no tool, just answer. To call tools, write each call on its own line:\n"
        + calls([("tool name", {"parameter": "value"})])
    )


def calls(functions: list[tuple[str, Json]]) -> str:
    written = (f"{name}{_MIDDLE}{dumps(arguments)}" for name, arguments in functions)
    return _OPEN + _BETWEEN.join(written) + _CLOSE


def results(contents: list[str]) -> str:
    """In words: a small model copies tags, and calls again unless it is asked for the answer."""
    return "".join(f"I ran it and got: {text}\n" for text in contents) + "So what is the answer?"
