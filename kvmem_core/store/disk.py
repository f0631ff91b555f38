"""Private files, durable writes, and the lock that processes take turns on."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from kvmem_core.errors import StorageError

LOCK_WAIT_SECONDS = 30.0
TEMPORARY = ".tmp"

_locks: set[int] = set()  # the descriptors that hold a write lock, or wait for one


def open_private(path: Path, flags: int = 0) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | flags, 0o600)


def sync(descriptor: int) -> None:
    # On macOS, fsync leaves the data in the drive's own cache.
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with contextlib.suppress(OSError):  # some file systems lack it
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, pieces: Iterable[Any]) -> None:
    """The file appears complete or not at all. The caller syncs the folder."""
    temporary = path.with_name(f"{path.name}.{os.urandom(4).hex()}{TEMPORARY}")
    descriptor = open_private(temporary, os.O_EXCL)
    try:
        for piece in pieces:
            _write(descriptor, piece)
        sync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    finally:
        os.close(descriptor)


def write_tail(path: Path, data: bytes, offset: int) -> None:
    """Replace the end of a file. A crash may leave a part of the new end."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    try:
        os.ftruncate(descriptor, offset)
        _write(descriptor, data)
        sync(descriptor)
    finally:
        os.close(descriptor)


def _write(descriptor: int, data: Any) -> None:
    view = memoryview(data).cast("B")
    while view:
        view = view[os.write(descriptor, view) :]


def size(path: Path | str) -> int:
    """A missing file has size 0."""
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0


def read_into(descriptor: int, buffer: Any, offset: int) -> bool:
    """False if the file ends first."""
    view = memoryview(buffer).cast("B")
    while view:
        count = os.preadv(descriptor, [view], offset)
        if not count:
            return False
        view = view[count:]
        offset += count
    return True


def was_interrupted(lock: Path) -> bool:
    try:
        return lock.read_bytes() != b"0"
    except OSError:
        return True


@contextlib.contextmanager
def write_lock(path: Path, unfinished: Callable[[], bool]) -> Iterator[bool]:
    """Exclude every other writer, in any process. Yields whether the last one was cut short.

    The file's one byte is 1 while a writer works, and stays so if the writer dies or is
    `unfinished`. The system frees a dead writer's lock.
    """
    descriptor = open_private(path)
    _locks.add(descriptor)
    try:
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise StorageError(f"another process holds {path} and is stuck") from None
                time.sleep(0.002)
        interrupted = os.pread(descriptor, 1, 0) != b"0"
        with contextlib.suppress(OSError):  # a full disk must still allow deleting
            os.pwrite(descriptor, b"1", 0)
            os.fsync(descriptor)
        try:
            yield interrupted
        finally:
            if not unfinished():
                with contextlib.suppress(OSError):
                    os.pwrite(descriptor, b"0", 0)
    finally:
        if descriptor in _locks:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would leave it to any forked child
            _locks.discard(descriptor)
            os.close(descriptor)


def _close_inherited_locks() -> None:
    """Should the parent die while it holds one, a forked child must not keep it locked."""
    while _locks:
        os.close(_locks.pop())


os.register_at_fork(after_in_child=_close_inherited_locks)
