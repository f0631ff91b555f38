"""`/v1/models`, with the fields of both OpenAI's and Anthropic's lists."""

import datetime
from typing import Any

from fastapi import APIRouter, Response

from kvmem_core.server.caller import Authenticated
from kvmem_core.server.http.answers import as_json
from kvmem_core.server.models import Models

router = APIRouter(prefix="/v1/models")

_STARTED = datetime.datetime.now(datetime.UTC).replace(microsecond=0)


@router.get("")
async def list_models(caller: Authenticated) -> Response:
    models = caller.service.models
    page = {"has_more": False, "first_id": models.names[0], "last_id": models.names[-1]}
    return as_json({"object": "list", "data": [_entry(models, n) for n in models.names], **page})


@router.get("/{name:path}")
async def get_model(caller: Authenticated, name: str) -> Response:
    models = caller.service.models
    return as_json(_entry(models, models.resolve(name)))


def _entry(models: Models, name: str) -> dict[str, Any]:
    engine = models.loaded.get(name)
    length = engine.capacity if engine else None
    return {
        "id": name,
        "object": "model",
        "created": int(_STARTED.timestamp()),
        "owned_by": "kvmem",
        "type": "model",
        "display_name": name,
        "created_at": _STARTED.isoformat(),
        "lifecycle": "active",
        "max_input_tokens": length,
        "context_length": length,
        "sees": engine.sees if engine else None,
        "loaded": bool(engine),
    }
