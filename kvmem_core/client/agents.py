"""`client.agents`: the calls of `engine.agents`, with files on the client's side."""

import builtins
import contextlib
import functools
import os
import tempfile
from pathlib import Path
from typing import Any

from kvmem_core import wire
from kvmem_core.client.connection import Connection, json_body
from kvmem_core.errors import StorageError
from kvmem_core.options import check_name
from kvmem_core.types import AgentInfo

_PIECE_BYTES = 1 << 20
_info = wire.reader(AgentInfo)


class Agents:
    """Every method takes a `namespace`, which defaults to the key's, else the server's."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def list(self, *, namespace: str | None = None) -> builtins.list[AgentInfo]:
        """List the agents, most recently used first."""
        return self._connection.call("GET", "agents", _infos, params=_query(namespace or None))

    def get(self, id: str, *, namespace: str | None = None) -> AgentInfo:
        """Describe one agent. Raises `InvalidRequestError` if there is none."""
        return self._connection.call("POST", "agents/get", _info, **_body(id, namespace))

    def delete(self, id: str, *, namespace: str | None = None) -> None:
        """Erase its text, its own pages and its stored responses, in every tier."""
        self._do("delete", id, namespace)

    def fork(self, id: str, new_id: str, *, namespace: str | None = None) -> AgentInfo:
        """Make a new agent with the same conversations. No page is copied."""
        request = _body(id, namespace, new_id=new_id)
        return self._connection.call("POST", "agents/fork", _info, **request)

    def export(
        self, id: str, path: str | os.PathLike[str], *, namespace: str | None = None
    ) -> None:
        """Write it to a file here, which appears whole or not at all and is private."""
        request = _body(id, namespace) | {"params": self._connection.model}
        with self._connection.send("POST", "agents/export", **request) as response:
            partial = None
            try:
                descriptor, partial = tempfile.mkstemp(".part", ".kvmem-", Path(path).parent)
                with open(descriptor, "wb") as file:
                    file.writelines(response.iter_bytes())
                    file.flush()
                    os.fsync(descriptor)
                os.replace(partial, path)
            except OSError as error:
                raise StorageError(f"cannot write {path}: {error.strerror}") from error
            finally:
                if partial:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(partial)

    def import_(
        self, path: str | os.PathLike[str], *, id: str | None = None, namespace: str | None = None
    ) -> AgentInfo:
        """Add an exported agent, under its own id or `id`. That id must be free."""
        query = _query(namespace or None, id) | self._connection.model
        # An upload cannot be sent twice, so another call makes the server write its token first.
        self._connection.call("GET", "engine", dict, params=self._connection.model)
        try:
            with Path(path).open("rb") as file:
                pieces = iter(functools.partial(file.read, _PIECE_BYTES), b"")
                size = os.fstat(file.fileno()).st_size
                headers = {"Content-Length": str(size)} if size else {}
                return self._connection.call(
                    "POST", "agents/import", _info, params=query, content=pieces, headers=headers
                )
        except OSError as error:
            raise StorageError(f"cannot read {path}: {error.strerror}") from error

    def prefetch(self, id: str, *, namespace: str | None = None) -> None:
        """Load its latest conversation into the server's memory."""
        self._do("prefetch", id, namespace, params=self._connection.model)

    def evict(self, id: str, *, namespace: str | None = None) -> None:
        """Save it, and free its memory."""
        self._do("evict", id, namespace)

    def pin(self, id: str, *, namespace: str | None = None) -> None:
        """Exempt it from eviction."""
        self._do("pin", id, namespace)

    def unpin(self, id: str, *, namespace: str | None = None) -> None:
        """Let it be evicted again."""
        self._do("unpin", id, namespace)

    def rebuild(self, id: str, *, namespace: str | None = None) -> AgentInfo:
        """Compute its stored conversations under this model, and drop other models' caches."""
        request = _body(id, namespace) | {"params": self._connection.model}
        return self._connection.call("POST", "agents/rebuild", _info, **request)

    def _do(self, action: str, id: str, namespace: str | None, **more: Any) -> None:
        self._connection.call("POST", f"agents/{action}", dict, **_body(id, namespace), **more)


def _body(id: str, namespace: str | None, **more: str) -> dict[str, Any]:
    return json_body({"id": id, "namespace": namespace or None, **more})


def _query(namespace: str | None, id: str | None = None) -> dict[str, str]:
    given = {"namespace": namespace, "id": id}
    return {name: check_name(name, value) for name, value in given.items() if value is not None}


def _infos(data: Any) -> builtins.list[AgentInfo]:
    return [_info(item) for item in data["data"]]
