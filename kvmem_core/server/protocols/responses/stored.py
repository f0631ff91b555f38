"""Stored responses, as *records*: a response under its id, and its history under another key."""

import contextlib
import logging
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kvmem_core.engine.engine import Engine
from kvmem_core.engine.responses import StoredResponses
from kvmem_core.errors import StorageError
from kvmem_core.server.http.failures import RefusedError
from kvmem_core.server.protocols.fields import Json
from kvmem_core.server.protocols.responses.items import from_messages, messages_of
from kvmem_core.types import StoredResponse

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


def not_found(id: str) -> RefusedError:
    message = f"there is no response {id!r}: it was not stored, or was deleted or evicted"
    return RefusedError(message, 404, "not_found")


def fetch(engines: Sequence[Engine], keys: Iterable[str], namespace: str) -> dict[str, Json]:
    """Read those of the records that exist. With no disk, each engine has its own."""
    found: dict[str, Json] = {}
    for key in filter(_KEY.fullmatch, keys):
        id, _, history = key.partition("/")
        each = (StoredResponses(e, namespace).get(id, history=bool(history)) for e in engines)
        response = next(filter(None, each), None)
        if response and not history:
            found[key] = response.body
        elif response and response.history is not None:
            found[key] = {"items": _as_items(response.history), "agent": response.agent}
    return found


@dataclass
class Pending:
    """A response on its way. Its client may know its id, and delete it before it ends."""

    responses: StoredResponses
    namespace: str
    items: list[Json]  # the whole conversation, without `instructions`
    previous: tuple[str, int] | None  # the response that it continues, and that one's items
    epoch: int = 0
    agent: str = ""
    deleted: bool = False

    def begin(self) -> None:
        """Call it before the request runs. If its agent is deleted later, it is not stored."""
        with contextlib.suppress(StorageError):
            self.epoch = self.responses.epoch()

    def save(self, body: Json, agent: str) -> bool:
        """Store the response. False if it cannot be, which is no reason to withhold it."""
        id = body["id"]
        history = [{"type": "message"} | item for item in self.items + body["output"]]
        response = StoredResponse(agent, body, history)
        try:
            saved = not self.deleted and self.responses.put(id, response, self.previous, self.epoch)
            if saved and self.deleted:  # while it was being written
                self.responses.delete(id)
        except StorageError as error:
            log.warning("the response %s is not stored: %s", id, error)
            return False
        return saved and not self.deleted


def delete(engines: Sequence[Engine], id: str, namespace: str, pending: Pending | None) -> bool:
    """Erase a response, and the cache of the conversation behind it. False if there was none."""
    stores = [StoredResponses(engine, namespace) for engine in engines]
    erased = []
    if pending and pending.namespace == namespace:
        pending.deleted = True
        erased.append(StoredResponse(pending.agent, {}, pending.items))
    if _KEY.fullmatch(id):
        erased += filter(None, [responses.delete(id) for responses in stores])
    for response in erased:
        if response.history is not None:
            for responses in stores:
                responses.erase_cache(response.agent, messages_of(_as_items(response.history)))
    return bool(erased)


def _as_items(history: list[Json]) -> list[Json]:
    """A history from a folder of format 1 starts with the engine's messages, which have no type."""
    parts = ([entry] if "type" in entry else from_messages([entry]) for entry in history)
    return [item for part in parts for item in part]
