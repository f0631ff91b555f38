"""The texts that the commands read."""

from pathlib import Path

from kvmem_core import limits
from kvmem_core.errors import InvalidRequestError


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return a file's text, without a byte-order mark, and with each line ending as a newline."""
    try:
        with path.open(encoding=encoding or "utf-8") as file:
            text = file.read(limits.MAX_PROMPT_CHARS + 1).removeprefix("\ufeff")
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from error
    except LookupError:
        raise InvalidRequestError(f"unknown encoding {encoding!r}") from None
    except UnicodeError:
        raise _not_text(path, encoding) from None
    if "\0" in text:
        raise _not_text(path, encoding)
    if len(text) >= limits.MAX_PROMPT_CHARS:
        raise InvalidRequestError(f"{path} is larger than any prompt can be")
    if not text.strip():
        raise InvalidRequestError(f"{path} is empty")
    return text


def _not_text(path: Path, encoding: str | None) -> InvalidRequestError:
    return InvalidRequestError(
        f"{path} is not a text file in {encoding or 'UTF-8'}. Name its encoding, as in "
        "--encoding utf-16 or --encoding cp1252"
    )


def built_in_text() -> str:
    """Return a long English text that every Python ships, with its plainest prose first."""
    from pydoc_data.topics import topics

    return "\n".join(
        topics[name] for name in dict.fromkeys(["objects", "execmodel", "types", *topics])
    )
