"""The tools that the vendors' own models know by heart. Other models need them described.

All of them run in the client. The names of their arguments are the vendors'.
"""

from collections.abc import Mapping

from kvmem_core.server.protocols.fields import Json
from kvmem_core.server.protocols.tools import Tool, object_schema


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def _number(description: str) -> Json:
    return {"type": "integer", "minimum": 0, "description": description}


def _texts(description: str) -> Json:
    return {"type": "array", "items": {"type": "string"}, "minItems": 1, "description": description}


def _with_commands(
    name: str, description: str, key: str, commands: Mapping[str, str], **properties: Json
) -> Tool:
    """Make a tool whose argument `key` chooses a command.

    `commands` lists the arguments of each, with a ? after an optional one. The model is shown one
    flat object, which every chat template can print.
    """
    usage = "; ".join(f"{command} ({arguments})" for command, arguments in commands.items())
    choice = {"type": "string", "enum": list(commands), "description": f"One of: {usage}."}
    variants = []
    for command, arguments in commands.items():
        names = arguments.split(", ")
        required = [name for name in names if not name.endswith("?")]
        own = {name.rstrip("?"): properties[name.rstrip("?")] for name in names}
        variants.append(object_schema([key, *required], **{key: {"const": command}}, **own))
    shown = object_schema([key], **{key: choice}, **properties)
    return Tool(name, description, shown, enforced={"type": "object", "anyOf": variants})


SHELL = Tool(
    "shell",
    "Run shell commands on the user's machine, one after another.",
    object_schema(
        ["commands"],
        commands=_texts("The command lines."),
        timeout_ms=_number("How long they may take."),
        max_output_length=_number("The most characters of output to return."),
    ),
)
LOCAL_SHELL = Tool(
    "local_shell",
    "Run one program on the user's machine.",
    object_schema(
        ["command"],
        command=_texts('The program and its arguments, such as ["bash", "-lc", "ls"].'),
        working_directory=_text("Where to run it."),
        timeout_ms=_number("How long it may take."),
    ),
)
APPLY_PATCH = _with_commands(
    "apply_patch",
    "Create, change or delete one file.",
    "type",
    {"create_file": "path, diff", "update_file": "path, diff", "delete_file": "path"},
    path=_text("The file."),
    diff=_text(
        "For a new file: each of its lines, after a +. For a change: hunks that each start with a "
        "line @@, and whose lines start with a space (kept), - (removed) or + (added)."
    ),
)

BASH = Tool(
    "bash",
    "Run a command in a bash shell, which keeps its state between calls.",
    object_schema(
        [],
        command=_text("The command line."),
        restart={"type": "boolean", "description": "Start a new shell, in place of a command."},
    )
    | {"minProperties": 1},
)

_EDITS = {
    "view": "path, view_range?",
    "create": "path, file_text",
    "str_replace": "path, old_str, new_str",
    "insert": "path, insert_line, insert_text",
}
_EDIT_ARGUMENTS = {
    "path": _text("The file, or a folder to view."),
    "view_range": {
        "type": "array",
        "items": {"type": "integer"},
        "minItems": 2,
        "maxItems": 2,
        "description": "The first and last line to show, counted from 1.",
    },
    "file_text": _text("The whole text of the new file."),
    "old_str": _text("The text to replace. It must occur exactly once."),
    "new_str": _text("The new text."),
    "insert_line": _number("The line after which to insert. 0 is the start of the file."),
}
_INSERT_TEXT = _text("The text to insert.")
_EDITOR = "View, create and edit text files."
TEXT_EDITOR = _with_commands(
    "str_replace_based_edit_tool",
    _EDITOR,
    "command",
    _EDITS,
    **_EDIT_ARGUMENTS,
    insert_text=_INSERT_TEXT,
)
OLD_TEXT_EDITOR = _with_commands(
    "str_replace_editor",
    _EDITOR,
    "command",
    _EDITS | {"insert": "path, insert_line, new_str", "undo_edit": "path"},
    **_EDIT_ARGUMENTS,
)
MEMORY = _with_commands(
    "memory",
    "Keep notes in files under /memories, which outlast this conversation. View that folder before "
    "you start a task, and record your progress there as you go.",
    "command",
    _EDITS | {"delete": "path", "rename": "old_path, new_path"},
    **_EDIT_ARGUMENTS,
    insert_text=_INSERT_TEXT,
    old_path=_text("The present path."),
    new_path=_text("The new path."),
)
