"""Stored responses. Each is two records of its agent: the response, and the history up to it.

A history is whole, and no link in a chain, so that a conversation outlives its older responses.
"""

import logging
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence

from kvmem_core.engine.engine import Engine
from kvmem_core.engine.records import Records
from kvmem_core.errors import StorageError
from kvmem_core.server.http.failures import RefusedError
from kvmem_core.server.protocols.fields import Json
from kvmem_core.server.protocols.responses.items import from_messages

log = logging.getLogger("kvmem")

_KEY = re.compile(r"resp_[0-9a-f]{32}(/history)?")


def new_id() -> str:
    return f"resp_{uuid.uuid4().hex}"


def history_key(id: str) -> str:
    return f"{id}/history"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Name an output item so that `response_of` finds it again."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


def item(id: str, records: Mapping[str, Json]) -> Json:
    """Look up an `item_reference` among the records."""
    for each in records.get(response_of(id), {}).get("output", ()):
        if each["id"] == id:
            return each
    raise RefusedError(f"no stored response has the item {id!r}", 404, "not_found", param="input")


def items_of(history: Json) -> list[Json]:
    return history.get("items") or list(from_messages(history.get("messages", ())))


def not_found(id: str) -> RefusedError:
    message = f"there is no response {id!r}: it was not stored, or was deleted or evicted"
    return RefusedError(message, 404, "not_found")


def fetch(engines: Sequence[Engine], keys: Iterable[str], namespace: str) -> dict[str, Json]:
    """Read those of the records that exist. With no disk, each engine has its own."""
    found: dict[str, Json] = {}
    for key in filter(_KEY.fullmatch, keys):
        values = (Records(engine).get(key, namespace=namespace) for engine in engines)
        if value := next(filter(None, values), None):
            found[key] = value
    return found


def save(engine: Engine, response: Json, history: list[Json], agent: str, namespace: str) -> bool:
    """Store a response. False if it cannot be, which is no reason to withhold it."""
    records, id = Records(engine), response["id"]
    try:
        value = {"items": history, "agent": agent}
        records.put(history_key(id), value, agent=agent, namespace=namespace)
        records.put(id, response, agent=agent, namespace=namespace)
    except StorageError as error:
        log.warning("the response %s is not stored: %s", id, error)
        return False
    return True


def delete(engines: Sequence[Engine], id: str, namespace: str) -> bool:
    """Erase a response and its history. False if there was none."""
    keys = [key for key in (history_key(id), id) if _KEY.fullmatch(key)]
    erased = [Records(e).delete(key, namespace=namespace) for e in engines for key in keys]
    return any(erased)
