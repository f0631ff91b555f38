"""What the framework adapters share: the error for a missing extra, and the form of their ids."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence

_MAX_ID_PART = 80
_MAX_ID = 400


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"kvmem.{extra.replace('-', '_')} needs {error.name}. In your clone of kvmem, run: "
            f'pip install ".[{extra}]" (the extra is kvmem[{extra}])',
            name=error.name,
        ) from error


def cache_id(framework: str, parts: Sequence[str | None]) -> str | None:
    """Join the framework's names for a caller into an id, such as `autogen/critic`.

    A caller with no name gets None, and then the engine makes the id.
    """
    names = [" ".join(str(part).split()) for part in parts if part is not None]
    names = [_shortened(name, _MAX_ID_PART) for name in names if name]
    if not names:
        return None
    return _shortened("/".join([framework, *names]), _MAX_ID)


def _shortened(name: str, limit: int) -> str:
    """Cut a long name. A hash of the whole keeps two names with the same start apart."""
    if len(name) <= limit:
        return name
    suffix = "-" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:12]
    return name[: limit - len(suffix)] + suffix
