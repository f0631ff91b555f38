"""Reading a text file as editors save it."""

import codecs
from pathlib import Path

from kvmem_core import limits
from kvmem_core.errors import InvalidRequestError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(path: Path, encoding: str | None = None) -> str:
    """Without its byte-order mark, and with every line ending as a newline."""
    limit = 4 * limits.MAX_PROMPT_CHARS
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > limit:
        raise InvalidRequestError(f"{path} is larger than any prompt can be")
    encoding = encoding or _detect(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise InvalidRequestError(f"unknown encoding {encoding!r}") from None
    except UnicodeDecodeError as error:
        # Legacy code pages cannot be told apart, and a wrong guess would garble the text.
        raise InvalidRequestError(
            f"{path} is not {encoding} text (byte {error.start}); name its encoding, as in "
            "--encoding cp1252"
        ) from None
    if "\0" in text:
        raise InvalidRequestError(f"{path} is not a text file")
    text = text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise InvalidRequestError(f"{path} is empty")
    return text


def _detect(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Text has no NUL, but UTF-16 without a mark has one beside each space and newline.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > 8 * min(even, odd) and max(even, odd) > len(data) // 100:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def built_in_text() -> str:
    """Return a long English text that every Python ships, with its plainest prose first."""
    from pydoc_data.topics import topics

    return "\n".join(
        topics[name] for name in dict.fromkeys(["objects", "execmodel", "types", *topics])
    )
