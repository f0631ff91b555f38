"""`engine.agents` over HTTP. Ids never stand in the path, where `..` and `/` would be rewritten."""

import contextlib
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from kvmem_core.engine.all_agents import AllAgents
from kvmem_core.errors import InvalidRequestError, StorageError
from kvmem_core.options import check_name, reject_unknown
from kvmem_core.server.caller import Authenticated, Caller, WithEngines, check_owner
from kvmem_core.server.http import bodies
from kvmem_core.server.http.answers import as_json
from kvmem_core.server.http.failures import RefusedError

router = APIRouter(prefix="/v1/agents", dependencies=[Depends(check_owner)])

_ACTIONS = ("get", "delete", "fork", "prefetch", "evict", "pin", "unpin", "rebuild")
_PIECE_BYTES = 1 << 20


@router.get("")
def list_agents(caller: WithEngines, namespace: str | None = None) -> Response:
    agents = caller.agents.list(namespace=caller.namespace(namespace))
    return as_json({"object": "list", "data": agents})


@router.post("/export")
async def export(request: Request, caller: Authenticated, model: str = "") -> Response:
    (id,), namespace = await _read(request, caller, "id")
    await _use_all(caller, model or await _last_model(caller, id, namespace))
    path = _scratch_file(caller)
    await run_in_threadpool(caller.agents.export, id, path, namespace=namespace)
    file = caller.exits.enter_context(path.open("rb"))
    headers = {"Content-Length": str(path.stat().st_size)}

    async def pieces() -> AsyncIterator[bytes]:
        while piece := await run_in_threadpool(file.read, _PIECE_BYTES):
            yield piece

    return StreamingResponse(pieces(), headers=headers, media_type="application/octet-stream")


@router.post("/import")
async def import_(
    request: Request, caller: WithEngines, id: str | None = None, namespace: str | None = None
) -> Response:
    namespace = caller.namespace(namespace)
    id = None if id is None else check_name("id", id)
    budget = (await run_in_threadpool(caller.engine.stats)).disk_budget
    path = _scratch_file(caller)
    try:
        with path.open("wb") as file:
            async for piece in bodies.pieces(request, budget):
                await run_in_threadpool(file.write, piece)
    except OSError as error:
        raise StorageError(f"the server cannot hold the upload: {error.strerror}") from error
    except RefusedError as error:
        if error.status != 413:
            raise
        message = f"the disk budget cannot hold the import: {error}"
        raise RefusedError(message, 413, "storage_error") from error
    try:
        info = await run_in_threadpool(caller.agents.import_, path, id=id, namespace=namespace)
    except (StorageError, InvalidRequestError) as error:
        code = "storage_error" if isinstance(error, StorageError) else "invalid_request"
        raise RefusedError(str(error).replace(str(path), "the file"), code=code) from error
    return as_json(info)


@router.post("/{action}")
async def act(
    request: Request, caller: Authenticated, action: str, model: str | None = None
) -> Response:
    if action not in _ACTIONS:
        known = ", ".join([*_ACTIONS, "export", "import"])
        raise RefusedError(f"there is no action {action!r}; known: {known}", 404, "unknown_url")
    names = ("id", "new_id") if action == "fork" else ("id",)
    ids, namespace = await _read(request, caller, *names)
    await _use_all(caller, model)
    method = getattr(caller.agents, action)
    try:
        return as_json(await run_in_threadpool(method, *ids, namespace=namespace) or {})
    finally:
        if action == "delete":  # even if it is unknown: its requests may all have been refused
            caller.service.forget((namespace, ids[0]))


async def _read(request: Request, caller: Caller, *names: str) -> tuple[list[Any], str]:
    body = await bodies.read_object(request)
    reject_unknown(body, [*names, "namespace"])
    ids = [check_name(name, body.get(name)) for name in names]
    return ids, caller.namespace(body.get("namespace"))


async def _use_all(caller: Caller, model: str | None) -> None:
    await caller.use_all(model)
    await caller.service.models.unloaded()  # a model on its way out may hold the last turn


async def _last_model(caller: Caller, id: str, namespace: str) -> str | None:
    """The model that the agent used last, if this server offers it."""
    models = caller.service.models
    with contextlib.ExitStack() as held:  # let go of, since that model may need their room
        engines = await models.use_loaded(held)
        await models.unloaded()
        agents = AllAgents(engines, engines[0])
        info = await run_in_threadpool(agents.get, id, namespace=namespace)
    return models.find(info.model)


def _scratch_file(caller: Caller) -> Path:
    """In a folder that only this user can read, and that goes when the response has ended."""
    try:
        folder = caller.exits.enter_context(tempfile.TemporaryDirectory(prefix="kvmem-"))
    except OSError as error:
        raise StorageError(f"the server has no temporary folder: {error.strerror}") from error
    return Path(folder, "agent.safetensors")
