"""The catalog's SQLite connections and transactions."""

import collections
import contextlib
import ctypes
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

from kvmem_core.errors import KVMemError, StorageError
from kvmem_core.store import schema, sqlite_file
from kvmem_core.store.files import FORMAT_VERSION, DamageError

Transaction = contextlib.AbstractContextManager[sqlite3.Connection]

_LAST_FORMAT = 255  # a higher number is a changed bit

# Checkpoints are ours to make, since each is followed by a wipe.
_SETTINGS = """
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = ON;
PRAGMA temp_store = MEMORY;
PRAGMA wal_autocheckpoint = 0;
PRAGMA journal_size_limit = 0;
"""

# These say that the disk or another process is in the way. Any other error may mean damage.
_PASSING = {
    getattr(sqlite3, f"SQLITE_{name}")
    for name in ("BUSY", "LOCKED", "FULL", "IOERR", "READONLY", "CANTOPEN", "PERM", "NOMEM")
}
# A changed byte can also surface as a value of the wrong type.
CATALOG_ERRORS = (sqlite3.Error, DamageError, TypeError, ValueError, LookupError, OverflowError)


def is_passing(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _PASSING


class NewerFormatError(StorageError):
    pass


class _Connection:
    """A connection, and a descriptor of its file.

    Closing any descriptor of a file drops all the process's locks on it, SQLite's among them.
    So the connections to a file share one, and the last of them closes it.
    """

    _lock = threading.Lock()
    _descriptors: dict[tuple[int, int], int] = {}  # noqa: RUF012  by device and inode
    _users: collections.Counter[tuple[int, int]] = collections.Counter()  # noqa: RUF012

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.sql: sqlite3.Connection | None = None
        self.file: tuple[int, int] | None = None
        _connections.add(self)

    @property
    def descriptor(self) -> int:
        assert self.file
        return self._descriptors[self.file]

    def open(self, path: Path | None) -> sqlite3.Connection:
        """Connect, unless connected to that very file: another process may have replaced it."""
        status = path.stat() if path else None
        file = (status.st_dev, status.st_ino) if status else None
        if self.sql and self.file == file:
            return self.sql
        self.close()
        try:
            if path and file:
                with self._lock:
                    if not self._users[file]:
                        self._descriptors[file] = os.open(path, os.O_RDWR)
                    self._users[file] += 1
                    self.file = file
            target = f"{path.as_uri()}?mode=rw" if path else ":memory:"
            self.sql = sqlite3.connect(
                target, timeout=10, isolation_level=None, check_same_thread=False, uri=True
            )
            self.sql.executescript(_SETTINGS)
        except BaseException:
            self.close()
            raise
        return self.sql

    def close(self) -> None:
        with self.lock:
            if self.sql:
                self.sql.close()
            with self._lock:
                if self.file:
                    self._users[self.file] -= 1
                    if not self._users[self.file]:
                        del self._users[self.file]
                        os.close(self._descriptors.pop(self.file))
            self.sql = self.file = None


_connections: weakref.WeakSet[_Connection] = weakref.WeakSet()


def _leak_connections() -> None:
    """A forked child must never close one: that would roll back in memory that both share."""
    for connection in _connections:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection.sql))


os.register_at_fork(after_in_child=_leak_connections)


class Database:
    """Short reads, long reads and writes have a connection each, so none holds up another.

    With no path, the catalog lives in memory. No error changes the catalog: one that may mean
    damage sets `suspicion`, and the next writer checks it.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.suspicion: str | None = None
        self._writer = _Connection()
        self._reader = _Connection() if path else self._writer
        self._scanner = _Connection() if path else self._writer

    def reading(self) -> Transaction:
        return self._transaction(self._reader, "BEGIN")

    def scanning(self) -> Transaction:
        """A read that may take long, which no request must wait for."""
        return self._transaction(self._scanner, "BEGIN")

    def writing(self) -> Transaction:
        """The caller holds the folder's write lock."""
        return self._transaction(self._writer, "BEGIN IMMEDIATE")

    def version(self) -> int:
        """Return the catalog's format, or 0 if it has none. A newer one raises, untouched."""
        if self.path and not os.path.lexists(self.path):
            return 0
        with self.reading() as sql:
            version = int(sql.execute("PRAGMA user_version").fetchone()[0])
            ours = not self.path or sqlite_file.has_our_header(self._reader.descriptor)
        if FORMAT_VERSION < version <= _LAST_FORMAT:
            raise NewerFormatError(
                f"{self.path} has store format {version}, and this kvmem reads format "
                f"{FORMAT_VERSION}; upgrade kvmem, or choose another cache_dir"
            )
        return version if ours and version == FORMAT_VERSION else 0

    def create(self) -> None:
        """Make the tables of an empty catalog."""
        with self._transaction(self._writer, None) as sql:
            sql.executescript(schema.FORMAT_1 + f"BEGIN; {';'.join(schema.ADDITIONS)}; COMMIT;")

    def checkpoint(self, *, wait: bool = True, everything: bool = False) -> bool:
        """Move the write-ahead log into the file, and wipe the pages that it changed.

        The caller holds the write lock. Returns False if a reader kept the log from emptying.
        `everything` wipes every page, for when earlier checkpoints may have gone without.
        """
        if not self.path:
            return True
        with self._transaction(self._writer, None) as sql:
            changed = sqlite_file.logged_pages(self._sibling("-wal").read_bytes())
            mode = "TRUNCATE" if wait else "PASSIVE"
            busy = sql.execute(f"PRAGMA wal_checkpoint({mode})").fetchone()[0]
            pages = range(1, self.path.stat().st_size // sqlite_file.PAGE_BYTES + 1)
            sqlite_file.wipe(self._writer.descriptor, pages if everything else sorted(changed))
        return not busy

    def vacuum(self) -> None:
        with self._transaction(self._writer, None) as sql:
            sql.execute("VACUUM")

    def size(self) -> int:
        if self.path:
            return sum(map(self._size, ("", "-wal", "-shm")))
        with self.reading() as sql:
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            return sql.execute(query).fetchone()[0]

    def log_size(self) -> int:
        return self._size("-wal") if self.path else 0

    def close(self) -> None:
        for connection in (self._reader, self._scanner, self._writer):
            connection.close()

    def _sibling(self, suffix: str) -> Path:
        return Path(f"{self.path}{suffix}")

    def _size(self, suffix: str) -> int:
        try:
            return self._sibling(suffix).stat().st_size
        except OSError:
            return 0

    @contextlib.contextmanager
    def _transaction(
        self, connection: _Connection, begin: str | None
    ) -> Iterator[sqlite3.Connection]:
        with connection.lock:
            try:
                sql = connection.open(self.path)
                with sql:  # commits, or rolls back
                    if begin:
                        sql.execute(begin)
                    yield sql
            except (KVMemError, UnicodeEncodeError):
                raise
            except (OSError, *CATALOG_ERRORS) as error:
                if not isinstance(error, OSError) and not is_passing(error):
                    self.suspicion = str(error) or repr(error)
                raise StorageError(f"cannot use the catalog {self.path}: {error}") from error
