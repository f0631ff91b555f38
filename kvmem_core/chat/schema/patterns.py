"""A schema's regular expressions, which are ECMAScript's, for Python and for llguidance."""

import functools
import re
from typing import Any

import regex

_MAX_LENGTH = 4000
_MAX_NESTING = 32
_MAX_UNROLLED = 10_000

_TOKEN = re.compile(
    r"(?P<class>\[(?:\\.|[^]\\])*\])|\\(?:[pPu]\{[\w=]*\}|k<\w+>|c[A-Za-z]|.)"
    r"|\{(?P<least>\d+)(?:,\d*)?\}|.",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(?:u\{\w*\}|k<\w+>|c[A-Za-z]|.)", re.DOTALL)
_OUTSIDE_CLASSES = {"$": r"\Z", "[^]": r"[\s\S]", "[]": "(?!)", ".": r"[^\n\r\u2028\u2029]"}
_OUTSIDE_CLASSES |= {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]"}
_OUTSIDE_CLASSES |= {r"\W": "[^0-9A-Za-z_]", r"\b": r"(?a:\b)", r"\B": r"(?a:\B)"}
_INSIDE_CLASSES = {r"\d": "[:posix_digit:]", r"\w": "_A-Za-z[:posix_digit:]"}


def affordable(pattern: str) -> bool:
    """Whether a pattern is small enough to compile. Both engines unroll `{n}`, and recurse."""
    if len(pattern) > _MAX_LENGTH:
        return False
    sizes, last = [0], 0
    for token in _TOKEN.finditer(pattern):
        if token[0] == "(":
            sizes.append(0)
            continue
        if token["least"] or token[0] == "+":
            times = max(int(token["least"] or 2), 1)
            sizes[-1] -= last
            last *= times
        else:
            last = sizes.pop() + 1 if token[0] == ")" and len(sizes) > 1 else 1
        sizes[-1] += last
        if sizes[-1] > _MAX_UNROLLED or len(sizes) > _MAX_NESTING:
            return False
    return True


@functools.lru_cache(256)
def compiled(pattern: str) -> Any:
    """Return the pattern for `regex`, whose searches take a timeout. None if that fails."""
    if not affordable(pattern):
        return None
    try:
        return regex.compile(_TOKEN.sub(_translated, pattern), cache_pattern=False)
    except (regex.error, ValueError, OverflowError, RecursionError):
        return None


def _translated(token: re.Match[str]) -> str:
    text = token[0]
    if text in _OUTSIDE_CLASSES:
        return _OUTSIDE_CLASSES[text]
    return _ESCAPE.sub(lambda found: _INSIDE_CLASSES.get(found[0]) or _escape(found[0]), text)


def _escape(text: str) -> str:
    if text.startswith(r"\u{"):
        return rf"\U{text[3:-1]:0>8}"
    if text.startswith(r"\k<"):
        return r"\g" + text[2:]
    return rf"\x{ord(text[2]) % 32:02x}" if len(text) == 3 else text
