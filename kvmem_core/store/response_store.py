"""`store.responses`: the server's stored responses."""

import time
from sqlite3 import Connection

from kvmem_core.cache.naming import Name
from kvmem_core.errors import StorageError
from kvmem_core.store import catalog, responses
from kvmem_core.store.budget import Budget
from kvmem_core.store.folder import Folder
from kvmem_core.store.responses import Link, key_of
from kvmem_core.types import StoredResponse


class ResponseStore:
    def __init__(self, folder: Folder, budget: Budget) -> None:
        self._folder = folder
        self._budget = budget

    def get(self, namespace: str, id: str, *, history: bool) -> StoredResponse | None:
        """Return a response, or None if it is unknown, evicted or damaged."""
        key = key_of(namespace, id)
        return self._folder.query(responses.read, self._folder.files, key, history)

    def put(
        self,
        namespace: str,
        id: str,
        new: StoredResponse,
        previous: tuple[str, int] | None,
        epoch: int,
    ) -> bool:
        """Store a response. False if its agent was erased after `epoch`.

        `previous` is the id of the response that it continues, and the length of that history.
        Raises StorageError if it cannot be kept.
        """
        folder = self._folder
        name = Name(namespace, new.agent)
        whole = Link(name, time.time(), None, new.history, new.body)

        def link(sql: Connection) -> Link:
            if previous and new.history:
                parent = key_of(namespace, previous[0])
                if responses.owner(sql, parent) == name.digest:
                    return whole._replace(parent=parent, added=new.history[previous[1] :])
            return whole

        def write(sql: Connection) -> None:  # making room may have evicted the parent
            responses.write(sql, folder.files, key_of(namespace, id), link(sql))

        with folder.exclusive():
            if folder.query(catalog.epoch, name.digest) > epoch:
                return False
            size = len(responses.encode(folder.query(link)))
            if not self._budget.make_room_for_response(size, name.digest):
                raise StorageError(self._budget.shortage())
            folder.change(write)
        return True

    def delete(self, namespace: str, id: str) -> StoredResponse | None:
        """Erase a response. None if there was none.

        The result has the shortest history that is no longer stored, unless later ones need it.
        """
        folder = self._folder
        with folder.exclusive():
            if not (found := self.get(namespace, id, history=False)):
                return None
            history = folder.change(responses.remove, folder.files, key_of(namespace, id))
        return StoredResponse(found.agent, found.body, history)
