"""`StoredResponses`: the server's stored responses, in an engine's cache folder."""

from typing import TYPE_CHECKING

from kvmem_core.cache.messages import Messages
from kvmem_core.cache.naming import Name
from kvmem_core.chat.prompt.messages import as_text, clean_messages
from kvmem_core.engine import saving
from kvmem_core.engine.engine import Engine
from kvmem_core.types import StoredResponse

if TYPE_CHECKING:
    from kvmem_core.engine.core import Core


class StoredResponses:
    """They count against the disk budget, and go with their agent. Calls may raise StorageError."""

    def __init__(self, engine: Engine, namespace: str) -> None:
        self._worker = engine._worker
        self._store = engine._worker.store
        self._namespace = namespace

    def epoch(self) -> int:
        """Read this before a request runs, and pass it to `put`."""
        return self._worker.offload(self._store.epoch)

    def put(
        self, id: str, response: StoredResponse, previous: tuple[str, int] | None, epoch: int
    ) -> bool:
        """Store a response, unless its agent was erased after `epoch`.

        `previous` is the id of the response that it continues, and the length of that history.
        """
        put = self._store.responses.put
        return self._worker.offload(lambda: put(self._namespace, id, response, previous, epoch))

    def get(self, id: str, *, history: bool) -> StoredResponse | None:
        get = self._store.responses.get
        return self._worker.offload(lambda: get(self._namespace, id, history=history))

    def delete(self, id: str) -> StoredResponse | None:
        """Erase a response. The result has its history, unless later responses still need that."""
        return self._worker.offload(lambda: self._store.responses.delete(self._namespace, id))

    def erase_cache(self, agent: str, messages: Messages) -> None:
        """Erase, in every tier, the agent's branches that begin with these user messages."""
        name = Name(self._namespace, agent)
        worker = self._worker
        questions = _questions(clean_messages(messages)) if messages else []

        def holds_them(other: Messages) -> bool:
            return _questions(other)[: len(questions) or None] == questions

        def forget(core: "Core") -> None:
            core.forget(name)
            for request in core.scheduler.requests:
                if request.name == name and holds_them(request.turn.messages):
                    core.tiers.discard(request.turn)
            core.tiers.keeper.drop_branches(name, holds_them)

        def erase() -> None:
            ids = [b.id for b in self._store.branches(name) if holds_them(b.messages)]
            self._store.drop_branches(name, ids)
            if worker.shared:  # its other branches are uploaded again with their next turns
                worker.shared.erase(name, known=False)

        worker.call(forget)
        saving.save(worker, name)  # one may be on its way to the disk
        worker.offload(erase)
        worker.call(lambda core: core.tiers.keeper.drop_branches(name, holds_them))
        worker.open_core().preparer.chat.forget_text()


def _questions(messages: Messages) -> list[str]:
    return [message["content"] for message in as_text(messages) if message["role"] == "user"]
