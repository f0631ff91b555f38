"""Regular expressions, in llguidance's syntax, for text as it is and as JSON spells it."""

import functools

import regex

from kvmem_core.chat.values import describe, dumps

_NEEDS_ESCAPE = '"\\' + "".join(map(chr, range(0x20)))
_TOKEN = regex.compile(
    r"""(?P<group>\((?:\?(?P<flags>[a-zA-Z-]*)[:)]|\?P?<\w+>)?)
    |(?P<syntax>[)|*+?^$]|\{[\d, ]+\}|\\[AzbB])
    |(?P<class>\[\^?\]?(?:\\.|(?&class)|[^][\\])*+\])
    |\\(?:[pPxuU]\{[^}]*\}|[pP].|x..|u.{4}|U.{8}|.)
    |.""",
    regex.VERBOSE | regex.DOTALL,
)
_CODE_POINT = regex.compile(r"\\(?:[xuU]\{(\w+)\}|.)")


def escaped(text: str) -> str:
    """Return a regex for exactly this text."""
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def in_json(pattern: str) -> str:
    """Return a regex for the text that `pattern` matches, as it stands in a JSON string."""
    dot_all = [False]  # for each open group, whether a dot also matches a line break
    one_character = functools.cache(_one_character)
    pieces = []
    for token in _TOKEN.finditer(pattern):
        text = token[0]
        if token["group"]:
            on, _, off = (token["flags"] or "").partition("-")
            flag = "s" in on or (dot_all[-1] and "s" not in off)
            if text.endswith(")"):
                dot_all.pop()  # `(?s)` changes the group that it is in
            dot_all.append(flag)
        elif text == ")" and len(dot_all) > 1:
            dot_all.pop()
        elif text == ".":
            text = one_character(r"[\s\S]" if dot_all[-1] else r"[^\n]")
        elif not token["syntax"]:
            text = one_character(text if len(text) > 1 else escaped(text))
        pieces.append(text)
    return "".join(pieces)


def _one_character(atom: str) -> str:
    """Replace the characters that JSON must escape by their escapes."""
    for_python = _CODE_POINT.sub(lambda m: rf"\U{m[1]:0>8}" if m[1] else m[0], atom)
    try:
        special = regex.compile(for_python, regex.V1, cache_pattern=False).findall(_NEEDS_ESCAPE)
    except regex.error:
        raise ValueError(f"its grammar has {describe(atom)}, which is not supported") from None
    if not special:
        return atom
    spellings = "|".join(escaped(dumps(character)[1:-1]) for character in special)
    return rf'(?:[{atom}&&[^"\\\x00-\x1f]]|(?-i:{spellings}))'
