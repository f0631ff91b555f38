"""`Records`: JSON documents that an engine keeps for an agent, such as stored responses."""

from typing import Any

from kvmem_core.cache.branch import Name
from kvmem_core.engine.engine import Engine
from kvmem_core.store import records


class Records:
    """They count against the disk budget, and go with their agent. Calls may raise StorageError."""

    def __init__(self, engine: Engine) -> None:
        self._run, self._store = engine._worker.offload, engine._worker.store

    def put(self, key: str, value: dict[str, Any], *, agent: str, namespace: str) -> None:
        self._run(lambda: records.put(self._store, Name(namespace, agent), key, value))

    def get(self, key: str, *, namespace: str) -> dict[str, Any] | None:
        return self._run(lambda: records.get(self._store, namespace, key))

    def delete(self, key: str, *, namespace: str) -> bool:
        return self._run(lambda: records.delete(self._store, namespace, key))
