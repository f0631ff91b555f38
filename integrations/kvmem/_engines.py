"""The engines that adapters share, and how long each stays loaded.

Adapters with equal engine options use one engine. It stays loaded while any of them is alive, and
a little longer, since many programs build a new adapter for every call.
"""

import gc
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Self, TypeAlias

import kvmem

Backend: TypeAlias = "kvmem.Engine | kvmem.Client"

# How long an engine outlives its last adapter. If it was let go and then needed again, the program
# builds adapters as it goes and pauses between them, so the engine gets the longer time.
GRACE_SECONDS = 5.0
GRACE_AFTER_RELOAD_SECONDS = 3600.0

_lock = threading.Lock()  # guards the four collections below
_engines: weakref.WeakValueDictionary[Hashable, Backend] = weakref.WeakValueDictionary()
_leases: weakref.WeakValueDictionary[int, "Lease"] = weakref.WeakValueDictionary()
_keepers: dict[Hashable, "_Keeper"] = {}
_expired: set[Hashable] = set()

_loading = threading.Lock()  # agents that start together must not each load the model


class Lease:
    """The engines that one adapter uses. A framework's copies of it share its lease."""

    def __init__(self) -> None:
        self.engines: dict[Hashable, Backend] = {}

    def hold(self, key: Hashable, engine: Backend) -> None:
        """Keep alive an engine that the user opened. `close` leaves such an engine open."""
        with _lock:
            self._add(key, engine)

    def find(self, key: Hashable) -> "Backend | None":
        """Return the shared engine for `key`, if one is open. This never waits for a load."""
        with _lock:
            engine = _engines.get(key)
            if engine is None or engine.closed:
                return None
            self._add(key, engine)
            if key not in _keepers or _keepers[key].engine is not engine:
                _keepers[key] = _Keeper(key, engine)
            _keepers[key].last_held = time.monotonic()
            return engine

    def open(self, key: Hashable, load: Callable[[], Backend], model: str) -> Backend:
        """Return the shared engine for `key`. If none is open, `load` opens one of `model`."""
        if engine := self.find(key):
            return engine
        with _loading:
            if engine := self.find(key):
                return engine
            # Unused engines of other models go first, to make room. Those of this model go
            # afterwards, so that the new engine takes over their weights.
            unused = _unused()
            for keeper in unused:
                if not keeper.runs(model):
                    keeper.expire()
            engine = load()
            with _lock:
                _engines[key] = engine
            self.find(key)
            for keeper in unused:
                keeper.expire()
            return engine

    def close(self) -> None:
        """Give up every engine, and close each shared one that no other adapter holds."""
        with _lock:
            held = self.engines
            self.engines = {}
            last = [key for key in held if key in _keepers and not _is_held(_keepers[key].engine)]
            keepers = [_keepers.pop(key) for key in last]
            for key in last:
                _engines.pop(key, None)
        for keeper in keepers:
            keeper.close()

    def _add(self, key: Hashable, engine: Backend) -> None:
        self.engines[key] = engine
        _leases[id(self)] = self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def __eq__(self, other: object) -> bool:
        """pydantic compares private attributes too, and a lease is no part of the settings."""
        return isinstance(other, Lease)


class _Keeper:
    """Keeps a shared engine alive until no adapter has held it for the grace period.

    It then only drops its reference. The engine frees itself once nothing else refers to it, so a
    stream in progress, or a user who took `adapter.engine`, is not cut off.
    """

    def __init__(self, key: Hashable, engine: Backend) -> None:
        self.engine: Backend | None = engine
        self.last_held = time.monotonic()
        self.reloaded = key in _expired
        self._key = key
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="kvmem-keeper", daemon=True)
        self._thread.start()

    def runs(self, model: str) -> bool:
        engine = self.engine
        return isinstance(engine, kvmem.Engine) and engine.model == model

    def expire(self) -> None:
        """Let the engine go, unless an adapter has taken it in the meantime."""
        with _lock:
            if _is_held(self.engine):
                return
            if _keepers.get(self._key) is self:
                del _keepers[self._key]
                _expired.add(self._key)
        self._done.set()
        self.engine = None

    def close(self) -> None:
        engine = self.engine
        self._done.set()
        self._thread.join()
        if engine:
            engine.close()

    def _watch(self) -> None:
        # Polling, since a weak reference's callback may run inside any lock, on any thread.
        grace = GRACE_AFTER_RELOAD_SECONDS if self.reloaded else GRACE_SECONDS
        while not self._done.wait(GRACE_SECONDS / 5):
            with _lock:
                if self.engine is None or self.engine.closed:
                    if _keepers.get(self._key) is self:
                        del _keepers[self._key]
                    return
                if _is_held(self.engine):
                    self.last_held = time.monotonic()
            if time.monotonic() - self.last_held > grace:
                self.expire()


def _is_held(engine: "Backend | None") -> bool:
    return any(engine in lease.engines.values() for lease in _leases.values())


def _unused() -> list[_Keeper]:
    """Return the keepers whose engine no adapter holds, and none is known to come back for."""
    if _keepers:
        gc.collect()  # a dropped graph or crew is a cycle, and still holds its adapter
    with _lock:
        idle = [keeper for keeper in _keepers.values() if not _is_held(keeper.engine)]
    return [keeper for keeper in idle if not keeper.reloaded]


def close_all() -> None:
    """Close every shared engine. An adapter that is used afterwards loads its model again."""
    with _lock:
        keepers = list(_keepers.values())
        _keepers.clear()
        _expired.clear()
    for keeper in keepers:
        keeper.close()
