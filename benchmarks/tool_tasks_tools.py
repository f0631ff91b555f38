"""The tool benchmark's tools, and how a call is judged. Sets are few, so that prefixes repeat."""

from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

TEXT, WHOLE, NUMBER, FLAG = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))
TEXTS = {"type": "array", "items": TEXT}


def _tool(name: str, description: str, required: Json, **optional: Json) -> Json:
    parameters = {"type": "object", "properties": required | optional, "required": list(required)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _choice(*values: str, **more: str) -> Json:
    return TEXT | {"enum": list(values), **more}


_LINE = {"type": "object", "properties": {"sku": TEXT, "quantity": WHOLE}}

TOOLS = {
    "office": [
        _tool("find_contact", "Look up a person's email address.", {"name": TEXT}),
        _tool(
            "send_email",
            "Send an email.",
            {"to": TEXT, "body": TEXT},
            subject=TEXT,
            cc=TEXTS,
            urgent=FLAG | {"default": False},
        ),
        _tool(
            "add_event",
            "Add a calendar event. The date is YYYY-MM-DD.",
            {"title": TEXT, "date": TEXT},
            minutes=WHOLE | {"default": 60},
            room=TEXT,
        ),
    ],
    "shop": [
        _tool(
            "search_products",
            "Search the catalogue.",
            {"query": TEXT},
            offset=WHOLE | {"default": 0},
            limit=WHOLE | {"default": 10},
            max_price=NUMBER,
        ),
        _tool("get_order", "Get an order's details.", {"order_id": TEXT}),
        _tool("track_parcel", "Find where a parcel is.", {"tracking_code": TEXT}),
        _tool("place_order", "Order products.", {"items": {"type": "array", "items": _LINE}}),
    ],
    "travel": [
        _tool(
            "get_weather",
            "Get the current weather in a city.",
            {"city": TEXT},
            unit=_choice("celsius", "fahrenheit", default="celsius"),
        ),
        _tool("get_location", "Get the city that the user is in.", {}),
        _tool("convert", "Convert money.", {"amount": NUMBER, "source": TEXT, "target": TEXT}),
    ],
    "files": [
        _tool("read_file", "Read a file.", {"path": TEXT}),
        _tool("write_file", "Create a file.", {"path": TEXT, "content": TEXT}),
        _tool(
            "edit_file",
            "Replace the text `old` in a file by `new`.",
            {"path": TEXT, "old": TEXT, "new": TEXT},
        ),
    ],
}
_PARAMETERS = {
    tool["function"]["name"]: tool["function"]["parameters"]["properties"]
    for tools in TOOLS.values()
    for tool in tools
}


@dataclass(frozen=True, eq=False)
class Has:
    """Equals any text that holds these words, in any case."""

    words: str

    def __eq__(self, text: object) -> bool:
        return isinstance(text, str) and self.words.lower() in text.lower()


@dataclass(frozen=True, eq=False)
class Verbatim:
    """Equals this text, whatever white space is at its ends."""

    text: str

    def __eq__(self, text: object) -> bool:
        return isinstance(text, str) and text.strip() == self.text.strip()


class Call:
    """A call that a task needs, and the tool's result. `free` arguments may have any value."""

    def __init__(self, tool: str, result: str = "Done.", free: str = "", **arguments: Any) -> None:
        self.tool, self.result, self.free, self.arguments = tool, result, free, arguments

    def matches(self, tool: str, arguments: Json) -> bool:
        """An argument that the task does not ask for must be empty, or the schema's default."""
        if tool != self.tool:
            return False
        known = _PARAMETERS[tool]
        extra = arguments.keys() - self.arguments.keys() - {self.free}
        return all(value == arguments.get(name) for name, value in self.arguments.items()) and all(
            name in known and arguments[name] in (None, "", [], known[name].get("default"))
            for name in extra
        )


class Edit(Call):
    """Any call of `edit_file` that turns the text `before` into `after`."""

    def __init__(self, path: str, before: str, after: str) -> None:
        super().__init__("edit_file", path=path, old=Has(""), new=Has(""))
        self.before, self.after = before, after

    def matches(self, tool: str, arguments: Json) -> bool:
        if not super().matches(tool, arguments):
            return False
        edited = (self.before + "\n").replace(arguments["old"], arguments["new"], 1)
        return Verbatim(self.after) == edited
