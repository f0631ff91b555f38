"""The images of an agent's branches and responses: one file each, in the agent's folder.

In the JSON, a short URL with the image's digest stands for its data URL. An image is written
before the first file that names it, and goes with the last.
"""

import base64
import contextlib
import hashlib
import re
from collections.abc import Callable, Mapping
from sqlite3 import Connection
from typing import Any

from kvmem_core.images import STORED, fingerprint
from kvmem_core.store.text_files import IMAGE, TextFiles, agent_path

_HEADER = r"(data:image/[\w.+-]{1,40})"
_DATA_URL = re.compile(_HEADER + ";base64,")
_STORED_URL = re.compile(_HEADER + STORED + "[0-9a-f]{8}-([0-9a-f]{64})")

Payloads = dict[str, str]  # base64, by digest


def path_of(agent: str, digest: str) -> str:
    return agent_path(agent, digest + IMAGE)


def take_out(value: Any) -> tuple[Any, Payloads]:
    """Return messages or items with short URLs, and the images that these stand for."""
    payloads = {}

    def shortened(url: str) -> str:
        header = _DATA_URL.match(url)
        if not header or header.end() == len(url):
            return url
        payload = url[header.end() :]
        digest = _digest(payload.encode(errors="replace"))
        payloads[digest] = payload
        return f"{header[1]}{STORED}{fingerprint(url)}-{digest}"

    return _with_urls(value, shortened), payloads


def put_back(value: Any, read: Callable[[str], bytes]) -> Any:
    """Undo `take_out`. An image that is missing or damaged keeps its short URL."""

    def whole(url: str) -> str:
        stored = _STORED_URL.fullmatch(url)
        payload = stored and _payload(read(stored[2]), stored[2])
        return f"{stored[1]};base64,{payload}" if stored and payload else url

    return _with_urls(value, whole)


def content(payload: str) -> bytes:
    """Return the image's own file, or the payload itself if that would not give it back."""
    with contextlib.suppress(ValueError):
        data = base64.b64decode(payload)
        if base64.b64encode(data).decode() == payload:
            return data
    return payload.encode(errors="replace")


def is_whole(data: bytes, digest: str) -> bool:
    return bool(_payload(data, digest))


def restored(files: TextFiles, agent: str, value: Any) -> Any:
    return put_back(value, lambda digest: files.read(path_of(agent, digest)))


def write(sql: Connection, files: TextFiles, agent: str, payloads: Mapping[str, str]) -> None:
    for digest, payload in payloads.items():
        if not files.read(path_of(agent, digest), first_line=True):
            data = content(payload)
            files.write(path_of(agent, digest), data)
            index(sql, agent, digest, len(data))


def index(sql: Connection, agent: str, digest: str, size: int) -> None:
    sql.execute("REPLACE INTO images VALUES (?, ?, ?)", (agent, digest, size))


def set_refs(sql: Connection, agent: str, owner: str, value: Any) -> None:
    """Record which images a branch or a response names. Deleting its row deletes the record."""
    sql.execute("DELETE FROM image_refs WHERE owner = ?", (owner,))

    def note(url: str) -> str:
        if stored := _STORED_URL.fullmatch(url):
            sql.execute("REPLACE INTO image_refs VALUES (?, ?, ?)", (owner, agent, stored[2]))
        return url

    _with_urls(value, note)


def drop_unused(sql: Connection, files: TextFiles, agent: str) -> None:
    unused = """DELETE FROM images WHERE agent = :id
        AND digest NOT IN (SELECT digest FROM image_refs WHERE agent = :id) RETURNING digest"""
    for (digest,) in sql.execute(unused, {"id": agent}).fetchall():
        files.remove(path_of(agent, digest))


def _digest(payload: bytes) -> str:
    return hashlib.sha256(payload).hexdigest()


def _payload(data: bytes, digest: str) -> str:
    candidates = (base64.b64encode(data), data)
    return next((each.decode() for each in candidates if _digest(each) == digest), "")


def _with_urls(value: Any, change: Callable[[str], str], key: str = "") -> Any:
    if isinstance(value, list):
        return [_with_urls(item, change) for item in value]
    if isinstance(value, dict):
        return {name: _with_urls(item, change, name) for name, item in value.items()}
    return change(value) if key in ("url", "image_url") and isinstance(value, str) else value
