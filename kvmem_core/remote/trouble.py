"""What has gone wrong with the shared tier lately, so that it is told and paid for once."""

import logging
import threading
import time

log = logging.getLogger("kvmem")

_QUIET_SECONDS = 600.0  # trouble of one kind is news again after this long without it
_REST = 6  # fetches pause for this many times the wait that a failed one cost
_REMEMBERED_FILES = 4096


class Trouble:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: dict[str, float] = {}
        self._resting_until = 0.0
        self.reachable = True
        self.bad_files: dict[str, None] = {}  # by path; the agent's next upload replaces them

    @property
    def may_fetch(self) -> bool:
        return self.reachable and time.monotonic() >= self._resting_until

    def fetch_failed(self, error: Exception, waited: float) -> None:
        """A store that answers probes may still be too slow for pages, hence the rest."""
        self.reachable = False
        self._resting_until = max(self._resting_until, time.monotonic() + _REST * waited)
        self.outage(error)

    def outage(self, error: Exception) -> None:
        self._warn("outage", f"{error}. Replies go on, and uploads will catch up.")

    def damage(self, where: str, cause: object) -> None:
        self._warn("damage", f"{where} is damaged ({cause}); it will be recomputed and replaced")

    def newer(self, where: str, error: Exception) -> None:
        self._warn("newer", f"{where} is left alone: {error}; upgrade kvmem to share that agent")

    def condemn(self, path: str) -> None:
        with self._lock:
            self.bad_files[path] = None
            if len(self.bad_files) > _REMEMBERED_FILES:
                del self.bad_files[next(iter(self.bad_files))]

    def replaced(self, path: str) -> None:
        with self._lock:
            self.bad_files.pop(path, None)

    def _warn(self, kind: str, text: str) -> None:
        with self._lock:
            now, last = time.monotonic(), self._last.get(kind)
            self._last[kind] = now
        if last is None or now - last > _QUIET_SECONDS:
            log.warning("%s", text)
