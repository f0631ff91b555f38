"""A cache folder: taking turns to write to it, and mending its catalog.

A change goes to the files first, and then to the catalog. If it is interrupted in between, the
lock file says so, and the next writer brings the catalog up to date.
"""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from sqlite3 import Connection
from typing import Concatenate, ParamSpec, TypeVar

from kvmem_core.errors import StorageError
from kvmem_core.store import disk, migration, placement
from kvmem_core.store.database import CatalogError, Database
from kvmem_core.store.reindex import Reindex
from kvmem_core.store.schema import FORMAT_VERSION, STATEMENTS
from kvmem_core.store.text_files import AGENTS, DiskFiles, MemoryFiles, TextFiles

log = logging.getLogger("kvmem")

CATALOG = "catalog.sqlite"

P = ParamSpec("P")
T = TypeVar("T")


class Folder:
    """With no path, it keeps the catalog and the text in memory, and no pages at all."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.pages = Path(path or os.devnull, "pages")
        self.files: TextFiles = DiskFiles(path) if path else MemoryFiles()
        self.database = Database(path and path / CATALOG)
        self._lock = threading.RLock()
        self._locked = False
        self._behind = False  # the catalog may lack a change to the files

    def open(self) -> None:
        """Create, migrate or mend the folder now, if it needs that. Any later use tries again."""
        interrupted = self.path and disk.was_interrupted(self.path / "lock")
        if self.database.version() != FORMAT_VERSION or interrupted:
            with self.exclusive():
                pass

    def query(
        self, function: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a function in a read transaction. It takes no lock, unless the catalog fails."""

        def attempt() -> T:
            with self.database.transaction() as sql:
                return function(sql, *args, **kwargs)

        with self.storage_errors():
            return self._retrying(attempt)

    def change(
        self, function: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a function in a write transaction. It must be safe to run twice."""

        def attempt() -> T:
            with self._writing() as sql:
                return function(sql, *args, **kwargs)

        with self.exclusive():
            return self._retrying(attempt)

    def recheck(self) -> None:
        """Compare the catalog with the names and sizes of the files. The caller holds the lock."""
        self._behind = True
        self._mend()

    def check_catalog(self) -> bool:
        """Have SQLite check the whole catalog, and rebuild it if it fails. Returns the verdict."""
        with contextlib.suppress(CatalogError), self.database.transaction() as sql:
            whole = sql.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",)
            schema = [text for (text,) in sql.execute("SELECT sql FROM sqlite_master") if text]
            if not whole or sorted(schema) != sorted(STATEMENTS):
                self.database.distrust("it fails its check")
        healthy = not self.database.damage
        self._mend()
        return healthy

    def reindex(self, sql: Connection) -> Reindex:
        result = Reindex(sql, self.files).everything(self.pages)
        self._behind = not result.complete
        return result

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Be the folder's only writer, after mending whatever needs it."""
        with self._lock, self.storage_errors("write to"), contextlib.ExitStack() as stack:
            if not self._locked:
                if self.path:
                    self.path.mkdir(0o700, parents=True, exist_ok=True)
                    lock = disk.write_lock(self.path / "lock", lambda: self._behind)
                    self._behind |= stack.enter_context(lock)
                self._locked = True
                stack.callback(setattr, self, "_locked", False)
                self._mend()
            yield

    def _retrying(self, attempt: Callable[[], T]) -> T:
        try:
            return attempt()
        except CatalogError:
            with self.exclusive():
                self._mend()
                return attempt()

    def _mend(self) -> None:
        version = self.database.version()
        if version == FORMAT_VERSION and self._behind and not self.database.damage:
            # A full disk may refuse this, and must still allow deleting.
            with contextlib.suppress(CatalogError), self._writing() as sql:
                self.reindex(sql)
        if version != FORMAT_VERSION or self.database.damage:
            self._rebuild(version)

    def _rebuild(self, version: int) -> None:
        cause = self.database.damage or "it was missing"
        is_ours = not self.path or (version != 1 and (self.path / AGENTS).exists())
        if self.path:
            self.pages.mkdir(0o700, exist_ok=True)
            if not is_ours:
                self.database.close()
                migration.from_format_1(self.path, self.path / CATALOG)
        with self._writing(replace=True) as sql:
            self.reindex(sql)
        if self.path and is_ours and self.files.sizes(AGENTS):
            log.warning("the catalog %s was rebuilt from the files (%s)", self.database.path, cause)

    @contextlib.contextmanager
    def _writing(self, *, replace: bool = False) -> Iterator[Connection]:
        """Run a write transaction, and delete the page files that it has emptied."""
        database = self.database
        transaction = database.replacement() if replace else database.transaction(write=True)
        dead: list[str] = []
        try:
            with transaction as sql:
                yield sql
                dead = placement.take_dead_files(sql)
        except BaseException:
            self._behind = True
            raise
        finally:
            # No branch file names them, even if the commit fails. On a full disk this frees room.
            for name in dead:
                (self.pages / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def storage_errors(self, action: str = "read") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"cannot {action} {self.path}: {error.strerror or error}") from error
