"""The request options that a server gives to requests that do not set them."""

from typing import Any

from kvmem_core.chat.prompt.volatile import find_moves
from kvmem_core.options import Options

_WORDS = {"true": True, "false": False}


def request_defaults(volatile: str | bool | None) -> dict[str, Any]:
    """Check them before a model loads. A command line spells `False` as a word."""
    if volatile is None:
        return {}
    defaults = {"volatile": _WORDS.get(str(volatile).lower(), volatile)}
    find_moves([], Options.parse(defaults).volatile)  # which compiles the pattern
    return defaults
