"""The grammar of one string, number or constant, as far as llguidance can enforce its schema."""

import functools
import json

import llguidance

from kvmem_core.chat.schema import patterns
from kvmem_core.chat.values import Json, dumps

# llguidance's own strings lack the escape \/, and most of \uXXXX if they have a pattern.
_CODE_POINT = r"u([0-9a-cefA-CEF]H{3}|[dD][0-7]H{2}|[dD][89abAB]H{2}\\u[dD][c-fC-F]H{2})"
JSON_STRING = (
    r'/"([^"\\\x00-\x1f]|\\(["\\\/bfnrt]|' + _CODE_POINT.replace("H", "[0-9a-fA-F]") + '))*"/'
)

_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_OPTIONS |= {"json_allow_general_unicode_escapes": True}
_RANGE = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# Those that llguidance enforces. It refuses any other, though a format is only an annotation.
_FORMATS = (
    *("date-time", "time", "date", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
# What it misses in them: the longest local part of an address, and which years have 29 February.
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DATE = f"^([0-9]{{4}}-(0[13-9]|1|02-([01]|2[0-8]))|{_LEAP_YEAR}-02-29)"
_FORMAT_PATTERNS = {"email": "^[^@]{1,64}@", "date": _DATE, "date-time": _DATE}
# Text that has no alternative is tokenized again for each of its tokens.
_MAX_CONSTANT_CHARS = 2000


def choices(shape: Json) -> list | None:
    """Return the values that an alternative lists, unless they are too long to enforce."""
    values = shape.get("enum")
    return None if values and max(len(dumps(v)) for v in values) > _MAX_CONSTANT_CHARS else values


def constants(values: list) -> str | None:
    return _first_compiled({"enum": values}, {})


def string(shape: Json) -> str | None:
    """Return a rule's body for a JSON string, or None if no string fits."""
    if shape.get("minLength", 0) > shape.get("maxLength", float("inf")):
        return None
    lengths = {key: shape[key] for key in ("minLength", "maxLength") if key in shape}
    form = {"format": shape["format"]} if shape.get("format") in _FORMATS else {}
    pattern = shape.get("pattern") or _FORMAT_PATTERNS.get(shape.get("format", ""))
    matched = {"pattern": pattern} if pattern and patterns.affordable(pattern) else {}
    attempts = (lengths | form | matched, lengths | form, lengths)
    return _first_compiled(*({"type": "string"} | a for a in attempts if a)) or JSON_STRING


def number(shape: Json) -> str | None:
    """Return a rule's body for a number, or None if no number fits."""
    low = max((shape[key] for key in _RANGE[::2] if key in shape), default=-float("inf"))
    if low > min((shape[key] for key in _RANGE[1::2] if key in shape), default=float("inf")):
        return None
    kind = {"type": "number" if "number" in shape["type"] else "integer"}
    ranged = kind | {key: shape[key] for key in _RANGE if key in shape}
    step = {"multipleOf": shape["multipleOf"]} if "multipleOf" in shape else {}
    return _first_compiled(ranged | step, ranged, kind)


def _first_compiled(*schemas: Json) -> str | None:
    """What llguidance refuses is left to the validation of the finished value."""
    bodies = ("%json " + json.dumps(schema | {"x-guidance": _OPTIONS}) for schema in schemas)
    return next((b for b in bodies if (_compiles if len(b) > 1000 else _remembered)(b)), None)


def _compiles(body: str) -> bool:
    return not llguidance.LLMatcher.validate_grammar_with_warnings(f"start: {body}")[0]


_remembered = functools.lru_cache(4096)(_compiles)
forget_scalars = _remembered.cache_clear
