"""Images in messages: data URLs, and the places that an engine may read others from."""

import base64
import io
import os
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from kvmem_core import limits
from kvmem_core.errors import InvalidRequestError

_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}
_FETCH_SECONDS = 20
_SAMPLED_CHARS = 1024
# In the store, `data:TYPE;stored,FINGERPRINT-DIGEST` stands for a data URL.
STORED = ";stored,"


def image_block(image: Any, *, detail: str | None = None) -> dict[str, Any]:
    """Return a block for a message's content, from a file's path or bytes, or a Pillow image."""
    if isinstance(image, str | os.PathLike):
        data = Path(image).expanduser().read_bytes()
    elif isinstance(image, bytes | bytearray | memoryview):
        data = bytes(image)
    elif hasattr(image, "getexif"):
        file = io.BytesIO()
        savable = image.convert("RGB") if image.mode in ("CMYK", "YCbCr", "HSV", "F") else image
        savable.save(file, "PNG", exif=image.getexif())
        data = file.getvalue()
    else:
        kind = type(image).__name__
        raise InvalidRequestError(f"an image must be a path, bytes or a Pillow image, not {kind}")
    described = {"detail": detail} if detail else {}
    return {"type": "image_url", "image_url": {"url": data_url(data)} | described}


def data_url(data: bytes) -> str:
    kind = next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), "unknown")
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def fingerprint(url: str) -> str:
    """Tell most images apart at a fixed cost. That serves to explain a miss, but not to reuse."""
    if STORED in url[:_SAMPLED_CHARS]:
        return url.partition(STORED)[2].partition("-")[0]
    sample = url[:: len(url) // _SAMPLED_CHARS + 1] + url[-_SAMPLED_CHARS:]
    return xxhash.xxh32_hexdigest(sample.encode(errors="replace"), len(url) % 2**32)


# The messages of the errors below follow the image's name. They never show its URL.


def read_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if f"{header},".endswith(STORED):
        raise InvalidRequestError("is no longer stored")
    if not header.lower().endswith(";base64"):
        raise InvalidRequestError("is a data URL that is not in base64")
    _check_size(len(payload) * 3 // 4)
    try:
        return base64.urlsafe_b64decode(payload + "==")  # either alphabet, padded or not
    except ValueError:
        raise InvalidRequestError("is damaged: it is not valid base64") from None


def fetch(url: str, sources: Sequence[str]) -> bytes:
    """Read a web address or a path, if it lies under one of `sources`."""
    try:
        if url.lower().startswith(("http://", "https://")):
            return _download(url, sources)
        return _read_file(url, sources)
    except InvalidRequestError:
        raise
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "its address is not valid"
        raise InvalidRequestError(f"cannot be read: {cause}") from None


def _download(url: str, sources: Sequence[str]) -> bytes:
    import httpx

    try:
        address = httpx.URL(url)  # this resolves `..`, but not its encoded forms
        under = any(str(address).startswith(source.rstrip("/") + "/") for source in sources)
        if not under or ".." in address.path.replace("\\", "/").split("/"):
            raise _not_allowed("web address")
        # A redirect could lead anywhere, so it is an error.
        with httpx.stream("GET", address, timeout=_FETCH_SECONDS) as response:
            if not response.is_success:
                raise InvalidRequestError(f"cannot be fetched: status {response.status_code}")
            data = bytearray()
            for piece in response.iter_bytes():
                data += piece
                _check_size(len(data))
            return bytes(data)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise InvalidRequestError(f"cannot be fetched: {type(error).__name__}") from None


def _read_file(url: str, sources: Sequence[str]) -> bytes:
    folders = [os.path.realpath(source) for source in sources if os.path.isabs(source)]
    if url.startswith("file://"):
        url = urllib.parse.unquote(url.removeprefix("file://"))
    path = Path(os.path.realpath(url)) if folders else None
    if not path or not any(path.is_relative_to(folder) for folder in folders):
        raise _not_allowed("path")
    if not path.is_file():
        raise InvalidRequestError("cannot be read: there is no such file")
    _check_size(path.stat().st_size)
    return path.read_bytes()


def _not_allowed(kind: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"is a {kind} that the engine's image_sources does not allow. Send it as a data URL"
    )


def _check_size(size: int) -> None:
    if size > limits.MAX_IMAGE_BYTES:
        raise InvalidRequestError(f"is larger than {limits.MAX_IMAGE_BYTES >> 20} MiB")
