"""`SharedTier`: the uploads' thread, and what an engine or a command asks of the shared tier."""

import collections
import contextlib
import functools
import queue
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from kvmem_core.cache.naming import Name, text_hash
from kvmem_core.errors import NewerFormatError, StorageError
from kvmem_core.remote import garbage, layout
from kvmem_core.remote.bucket import Bucket
from kvmem_core.remote.connect import RefusedError, RemoteError
from kvmem_core.remote.download import Fetch, download
from kvmem_core.remote.entry import seal
from kvmem_core.remote.layout import Shelf
from kvmem_core.remote.trouble import Trouble
from kvmem_core.remote.upload import upload
from kvmem_core.store.models import ModelRecord
from kvmem_core.store.store import Store, Version
from kvmem_core.threads import Background

FLUSH_SECONDS = 120.0
_LONGEST_PAUSE_SECONDS = 10.0  # between tries in an outage
_UPLOADS = 4  # agents at once
_CHECK = "kvmem-check"


class SharedTier:
    """Raises StorageError if the settings are wrong. A store that is only down may come back."""

    def __init__(self, url: str, store: Store) -> None:
        self.bucket = Bucket(url)
        self.trouble = Trouble()
        self._store = store
        try:
            self._probe()  # before any write: some servers make a missing bucket for one
            self.bucket.put([(_CHECK, seal({}))])
        except RefusedError:
            self.bucket.close()
            raise
        except RemoteError as error:
            self.trouble.reachable = False
            self.trouble.outage(error)
        self._changed = threading.Event()
        store.upload_to = text_hash(url)[:16]
        store.on_saved = self._changed.set
        self._flushes: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self._uploads: dict[str, Future[None]] = {}  # by the digest of a name
        self._uploaders = Background("kvmem-upload", _UPLOADS)
        self._thread = threading.Thread(target=self._serve, name="kvmem-outbox", daemon=True)

    def start(self) -> None:
        """Upload from now on, beginning with what an earlier process left."""
        self._changed.set()
        self._thread.start()

    def pending(self) -> int:
        return len(self._store.pending_uploads())

    def flush(self, give_up: Callable[[], bool] = lambda: False) -> None:
        """Wait for one try at everything that has been saved, even in an outage."""
        done, deadline = threading.Event(), time.monotonic() + FLUSH_SECONDS
        self._flushes.put(done)
        self._changed.set()
        while not (self.bucket.closed or give_up() or time.monotonic() > deadline):
            if done.wait(0.1):
                return

    def close(self) -> None:
        self.bucket.close()
        self._changed.set()
        self._uploaders.close(wait=False)

    def fetch(self, name: Name, model: ModelRecord, fetch: Fetch) -> None:
        """Never raises: what it does not bring is recomputed."""
        started = time.monotonic()
        try:
            if self.trouble.may_fetch:
                download(self._store, Shelf(self.bucket, self.trouble, name, model), fetch)
                return
        except NewerFormatError:
            fetch.problem = "The shared tier has this agent in a newer format."
            return
        except RemoteError as error:
            if not self.bucket.closed:
                self.trouble.fetch_failed(error, time.monotonic() - started)
                self._changed.set()
        except StorageError:  # the saver reports the disk's trouble
            fetch.problem = "The disk did not take what the shared tier has."
            return
        except Exception as error:  # noqa: BLE001  the engine must outlive any one entry
            self.trouble.damage(f"an entry in {self.bucket.url}", repr(error))
        fetch.problem = "The shared tier could not be read."

    def holds(self, name: Name) -> bool:
        return bool(layout.contents(self.bucket, layout.home_of(name)))

    def erase(self, name: Name, known: bool) -> bool:
        """Follows the local deletion, which found the agent if `known`. False if there was none."""
        try:
            if not (known or self.holds(name)):
                return False
            sending = self._uploads.get(name.digest)
            if sending and sending.running():  # or its files would arrive after we return
                wait([sending], FLUSH_SECONDS)
            layout.erase(self.bucket, name)
        except RemoteError as error:
            raise StorageError(
                f"agent {name.agent!r} is gone from this machine, but was not erased from the "
                f"shared tier; delete it again later ({error})"
            ) from None
        return True

    def collect_garbage(self, unused_days: float | None) -> int:
        """Returns the bytes freed."""
        self.bucket.put([(_CHECK, seal({}))])
        return garbage.collect(self.bucket, self.bucket.written_at(_CHECK) or 0, unused_days)

    def _probe(self) -> None:
        try:
            next(self.bucket.list(f"{layout.AGENTS}/none"), None)
        except RemoteError:
            self.trouble.reachable = False
            raise
        self.trouble.reachable = True

    def _serve(self) -> None:
        pause, failing_since = None, None
        while not self.bucket.closed:
            self._changed.wait(pause)
            self._changed.clear()
            flushes = [self._flushes.get() for _ in range(self._flushes.qsize())]
            try:
                if not self.trouble.reachable:
                    self._probe()
                self._upload_all()
                pause = failing_since = None
            except Exception as error:  # noqa: BLE001  the uploads stay pending, for the next try
                failing_since = failing_since or time.monotonic()
                pause = min(_LONGEST_PAUSE_SECONDS, 0.25 + (time.monotonic() - failing_since) / 4)
                if not self.bucket.closed:
                    self.trouble.outage(error)
            for done in flushes:
                done.set()
            if pause and self.trouble.reachable:  # a store that refuses writes may still be read
                with contextlib.suppress(RemoteError):
                    self._probe()
        while not self._flushes.empty():
            self._flushes.get().set()

    def _upload_all(self) -> None:
        by_agent = collections.defaultdict(list)
        if not self.bucket.closed:
            for pending in self._store.pending_uploads():
                by_agent[pending.agent].append(pending)
        # In any order, so that an agent whose upload always fails cannot hold up the others.
        agents = random.sample(list(by_agent), len(by_agent))
        errors: list[Exception] = []
        self._uploads = {
            name: self._uploaders.run(functools.partial(self._upload, by_agent[name], errors))
            for name in agents
        }
        for running in self._uploads.values():
            while not (self.bucket.closed or wait([running], 1).done):
                pass
        self._uploads = {}
        if errors:
            raise errors[0]

    def _upload(self, uploads: list[Version], errors: list[Exception]) -> None:
        """One agent's branches, in turn, since they share an entry."""
        try:
            for pending in uploads:
                if errors or self.bucket.closed:
                    return
                with contextlib.suppress(NewerFormatError):
                    while not self._try_upload(pending):
                        pass
                self._store.finish_upload(pending)
        except Exception as error:  # noqa: BLE001  raised again by `_upload_all`
            errors.append(error)

    def _try_upload(self, pending: Version) -> bool:
        stored = self._store.branch(pending.id)
        if not stored or not (model := self._store.model(stored.branch.tag)):
            return True
        shelf = Shelf(self.bucket, self.trouble, stored.branch.name, model)
        return upload(self._store, shelf, stored.branch, stored.agent_salt)
