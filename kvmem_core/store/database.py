"""The catalog's SQLite connections and transactions."""

import contextlib
import ctypes
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

from kvmem_core.errors import KVMemError, NewerFormatError, StorageError
from kvmem_core.store import disk
from kvmem_core.store.schema import FORMAT_VERSION, STATEMENTS

_LAST_FORMAT = 255  # a higher number is noise

_SETTINGS = """
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = ON;
PRAGMA recursive_triggers = ON;
PRAGMA temp_store = MEMORY;
PRAGMA cache_size = -16384;
PRAGMA wal_autocheckpoint = 128;
PRAGMA journal_size_limit = 0;
"""

# These say that the disk or another process is in the way. Any other error may mean damage.
_PASSING = {
    getattr(sqlite3, f"SQLITE_{name}")
    for name in ("BUSY", "LOCKED", "FULL", "IOERR", "READONLY", "CANTOPEN", "PERM", "NOMEM")
}
# A changed byte can also surface as a value of the wrong type.
CATALOG_ERRORS = (sqlite3.Error, TypeError, ValueError, LookupError, OverflowError)


def is_passing(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _PASSING


class CatalogError(StorageError):
    """The catalog failed. It may work again once the folder has been mended."""


class _Connection(sqlite3.Connection):
    inode: int | None  # of its file, which another process may replace


_connections: weakref.WeakSet[_Connection] = weakref.WeakSet()


def _leak_connections() -> None:
    """A forked child must never close one: that would roll back in memory that both share."""
    for connection in _connections:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))


os.register_at_fork(after_in_child=_leak_connections)


class Database:
    """Each transaction has a connection to itself, so a long read holds up no other.

    With no path the catalog lives in memory, and transactions take turns on one connection.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._idle: list[_Connection] = []
        self._idle_lock = threading.Lock()
        self._turns = contextlib.nullcontext() if path else threading.RLock()
        self._damage: tuple[int | None, str] | None = None  # an inode, and what is wrong with it

    @property
    def damage(self) -> str | None:
        """Why the present file cannot be trusted, if it has given cause."""
        if self._damage and self._damage[0] == self._inode():
            return self._damage[1]
        return None

    def distrust(self, cause: str) -> CatalogError:
        self._damage = (self._inode(), cause)
        return CatalogError(f"cannot use the catalog {self.path}: {cause}")

    def version(self) -> int:
        """Return the catalog's format, or 0 if it has none. A newer one raises, untouched."""
        if self.path and not self._inode():
            return 0
        try:
            with self._connection() as sql:
                version = _version(sql)
        except CatalogError:
            if self.damage:
                return 0
            raise
        if FORMAT_VERSION < version <= _LAST_FORMAT:
            raise NewerFormatError(
                f"{self.path} has store format {version}, and this kvmem reads format "
                f"{FORMAT_VERSION}; upgrade kvmem, or choose another cache_dir"
            )
        return version

    @contextlib.contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """To write, the caller holds the folder's lock."""
        with self._connection() as sql, sql:
            sql.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            if _version(sql) != FORMAT_VERSION:
                raise CatalogError(f"the catalog {self.path} is not ready")
            yield sql

    @contextlib.contextmanager
    def replacement(self) -> Iterator[sqlite3.Connection]:
        """Replace the catalog with an empty one, which nobody sees until it has been filled."""
        if self.path:
            # The log goes last. Without it, the file would show an older state.
            for suffix in ("", "-wal", "-shm"):
                Path(f"{self.path}{suffix}").unlink(missing_ok=True)
            self.path.touch(0o600)  # SQLite's other files copy these permissions
        self.close()
        self._damage = None
        with self._connection() as sql, sql:
            sql.executescript("PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL")
            for statement in ["BEGIN", *STATEMENTS, f"PRAGMA user_version = {FORMAT_VERSION}"]:
                sql.execute(statement)
            yield sql

    def shrink(self, *, vacuum: bool = False) -> None:
        """Empty the write-ahead log. The caller holds the folder's lock."""
        with self._connection() as sql:
            if vacuum:
                sql.execute("VACUUM")
            sql.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def size(self) -> int:
        suffixes = ("", "-wal", "-shm") if self.path else ()
        return sum(disk.size(f"{self.path}{suffix}") for suffix in suffixes)

    def close(self) -> None:
        with self._turns, self._idle_lock:
            while self._idle:
                self._idle.pop().close()

    def _inode(self) -> int | None:
        try:
            return self.path.stat().st_ino if self.path else None
        except OSError:
            return None

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        with self._turns:
            inode = self._inode()
            sql = None
            try:
                sql = self._reuse(inode) or self._connect(inode)
                yield sql
            except (KVMemError, UnicodeEncodeError):
                raise
            except CATALOG_ERRORS as error:
                if not is_passing(error):
                    self._damage = (inode, str(error) or repr(error))
                raise CatalogError(f"cannot use the catalog {self.path}: {error}") from error
            finally:
                if sql:
                    self._idle.append(sql)

    def _reuse(self, inode: int | None) -> _Connection | None:
        with self._idle_lock:
            while self._idle:
                sql = self._idle.pop()
                if sql.inode == inode:
                    return sql
                sql.close()
        return None

    def _connect(self, inode: int | None) -> _Connection:
        target = f"{self.path.as_uri()}?mode=rw" if self.path else ":memory:"
        sql = _Connection(target, 10, isolation_level=None, check_same_thread=False, uri=True)
        sql.inode = inode
        _connections.add(sql)
        try:
            sql.executescript(_SETTINGS)
        except BaseException:
            sql.close()
            raise
        return sql


def _version(sql: sqlite3.Connection) -> int:
    return int(sql.execute("PRAGMA user_version").fetchone()[0])
