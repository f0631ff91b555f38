"""The catalog's SQLite connections: its schema, its version, and surviving its damage."""

import contextlib
import logging
import os
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path

from kvmem_core.errors import KVMemError, StorageError
from kvmem_core.store import disk
from kvmem_core.store.files import FORMAT_VERSION, DamageError

log = logging.getLogger("kvmem")

_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE models (tag TEXT PRIMARY KEY, base TEXT, name TEXT, probe TEXT) WITHOUT ROWID;
CREATE TABLE memos (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID;
CREATE TABLE agents (
    namespace TEXT, agent TEXT, salt TEXT, pinned INTEGER, reason TEXT, last_used REAL,
    PRIMARY KEY (namespace, agent)) WITHOUT ROWID;
CREATE TABLE branches (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, namespace TEXT, agent TEXT, tag TEXT,
    length INTEGER, last_used REAL, checksum TEXT);
CREATE INDEX branches_by_agent ON branches (namespace, agent);
CREATE INDEX branches_by_age ON branches (last_used);
CREATE TABLE pieces (
    branch INTEGER, kind TEXT, number INTEGER, data BLOB, PRIMARY KEY (branch, kind, number));
CREATE TABLE refs (
    branch INTEGER, key BLOB, position INTEGER, PRIMARY KEY (branch, key)) WITHOUT ROWID;
CREATE INDEX refs_by_key ON refs (key);
CREATE TABLE files (
    number INTEGER PRIMARY KEY, name TEXT UNIQUE, size INTEGER, row_bytes INTEGER,
    rows INTEGER, live INTEGER, family INTEGER);
CREATE INDEX files_with_dead_rows ON files (live) WHERE live < rows;
CREATE TABLE pages (key BLOB PRIMARY KEY, file INTEGER, row INTEGER) WITHOUT ROWID;
CREATE INDEX pages_by_file ON pages (file);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

_SETTINGS = """
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = ON;
PRAGMA temp_store = MEMORY;
PRAGMA wal_autocheckpoint = 128;
PRAGMA journal_size_limit = 0;
"""

# These say that the disk or another process is in the way. Any other error means damage.
_PASSING = {
    getattr(sqlite3, f"SQLITE_{name}")
    for name in ("BUSY", "LOCKED", "FULL", "IOERR", "READONLY", "CANTOPEN", "PERM", "NOMEM")
}


class NewerFormatError(StorageError):
    pass


class _Connection:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.sql: sqlite3.Connection | None = None
        self.inode = 0

    def close(self) -> None:
        with self.lock:
            if self.sql:
                self.sql.close()
                self.sql = None


class Database:
    """One connection reads and one writes, so that a slow commit never holds up a request.

    With no path, the catalog lives in memory.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.damaged = False
        self._writer = _Connection()
        self._reader = _Connection() if path else self._writer

    def reading(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        return self._transaction(self._reader, "BEGIN")

    def writing(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        """The caller holds the folder's write lock."""
        return self._transaction(self._writer, "BEGIN IMMEDIATE")

    def usable(self) -> bool:
        """Whether a whole catalog of our version is there. A newer one raises, untouched."""
        try:
            with self.reading() as sql:
                version = sql.execute("PRAGMA user_version").fetchone()[0]
                if version == FORMAT_VERSION:
                    sql.execute("SELECT * FROM pages LIMIT 1").fetchall()
        except StorageError:
            if self.damaged or (self.path and not self.path.exists()):
                return False
            raise
        if version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{self.path} has store format {version}, and this kvmem reads format "
                f"{FORMAT_VERSION}; upgrade kvmem, or choose another cache_dir"
            )
        return version == FORMAT_VERSION and not self.damaged

    def create(self) -> None:
        """Start an empty catalog in place of whatever is there, under the write lock."""
        self.close()
        if self.path:
            for path in self._files():
                path.unlink(missing_ok=True)
            os.close(disk.open_private(self.path))  # SQLite's own files copy its permissions
        with self._transaction(self._writer, None) as sql:
            sql.executescript(_SCHEMA)
        if self.path:
            disk.sync_folder(self.path.parent)
        self.damaged = False

    def shrink(self, *, scrub: bool = False) -> None:
        """Empty the write-ahead log. With `scrub`, leave no trace of deleted rows."""
        with self._transaction(self._writer, None) as sql:
            if scrub:
                sql.execute("VACUUM")
            busy = sql.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        if busy and scrub:
            raise StorageError(f"another program is reading {self.path}; run gc when it is done")

    def size(self) -> int:
        if not self.path:
            with self.reading() as sql:
                query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
                return sql.execute(query).fetchone()[0]
        total = 0
        for path in self._files():
            with contextlib.suppress(OSError):
                total += path.stat().st_size
        return total

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _files(self) -> list[Path]:
        return [Path(f"{self.path}{suffix}") for suffix in ("-wal", "-shm", "")]

    def _connect(self, connection: _Connection) -> sqlite3.Connection:
        # Another process may have replaced a damaged catalog.
        inode = self.path.stat().st_ino if self.path else 0
        if connection.sql is None or connection.inode != inode:
            connection.close()
            target = f"{self.path.as_uri()}?mode=rw" if self.path else ":memory:"
            connection.sql = sqlite3.connect(
                target, timeout=10, isolation_level=None, check_same_thread=False, uri=True
            )
            connection.inode = inode
            connection.sql.executescript(_SETTINGS)
        return connection.sql

    @contextlib.contextmanager
    def _transaction(
        self, connection: _Connection, begin: str | None
    ) -> Iterator[sqlite3.Connection]:
        with connection.lock:
            try:
                sql = self._connect(connection)
                with sql:  # commits, or rolls back
                    if begin:
                        sql.execute(begin)
                    yield sql
            except OSError as error:
                if self.path and connection.inode and not self.path.exists():
                    self._report("it has been removed")
                raise StorageError(f"cannot use the catalog {self.path}: {error}") from error
            except (KVMemError, UnicodeEncodeError):
                raise
            # A changed byte can also surface as a value of the wrong type.
            except (sqlite3.Error, DamageError, TypeError, ValueError, LookupError) as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _PASSING:
                    self._report(str(error))
                raise StorageError(f"cannot use the catalog {self.path}: {error}") from error

    def _report(self, cause: str) -> None:
        if not self.damaged:
            log.warning("the catalog %s is damaged (%s); starting a new one", self.path, cause)
        self.damaged = True
