"""While the model loads, the latest conversations' pages are read into the system's page cache."""

import contextlib
import threading
from collections.abc import Iterator

from kvmem_core.errors import StorageError
from kvmem_core.store.store import Store

_BRANCHES = 8
_PIECE_BYTES = 4 << 20
_MOST_BYTES = 1 << 30


@contextlib.contextmanager
def reading_ahead(store: Store) -> Iterator[None]:
    """Read until the block ends. No request has come yet, so the next agent is a guess."""
    ended = threading.Event()
    thread = threading.Thread(target=_read, args=(store, ended), name="kvmem-read-ahead")
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _read(store: Store, ended: threading.Event) -> None:
    buffer = bytearray(_PIECE_BYTES)
    allowance = _MOST_BYTES
    with contextlib.suppress(StorageError, OSError):  # a turn reports what is wrong with its pages
        for path in store.pages.latest_files(_BRANCHES):
            with open(path, "rb", buffering=0) as file:
                while count := file.readinto(buffer):
                    allowance -= count
                    if ended.is_set() or allowance <= 0:
                        return
