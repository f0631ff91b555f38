"""A response's input items, as the API lists them."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from kvmem_core.server.http.failures import RefusedError
from kvmem_core.server.protocols.fields import Json
from kvmem_core.server.protocols.responses import stored


class Page(BaseModel):
    """The query that chooses some of the items."""

    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"

    def of(self, items: list[Json]) -> Json:
        rest = items if self.order == "asc" else items[::-1]
        if self.after is not None:
            ids = [item["id"] for item in rest]
            if self.after not in ids:
                raise RefusedError(f"the input has no item {self.after!r}", param="after")
            rest = rest[ids.index(self.after) + 1 :]
        data = rest[: self.limit]
        return {
            "object": "list",
            "data": data,
            "first_id": data[0]["id"] if data else "",
            "last_id": data[-1]["id"] if data else "",
            "has_more": len(rest) > len(data),
        }


def with_ids(items: list[Json], response_id: str) -> list[Json]:
    """Fill in what a request may leave out of an item, and an answer may not."""
    listed = []
    for at, given in enumerate(items):
        item = given | {
            "id": given.get("id") or stored.item_id("item", response_id, at),
            "type": given.get("type") or "message",
            "status": given.get("status") or "completed",
        }
        if item["type"] == "message" and isinstance(item.get("content"), str):
            block: Json = {"type": "input_text", "text": item["content"]}
            if item["role"] == "assistant":
                block |= {"type": "output_text", "annotations": []}
            item["content"] = [block]
        listed.append(item)
    return listed
