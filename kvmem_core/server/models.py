"""The models that a server offers: routed by name, and loaded on demand within one allowance."""

import asyncio
import collections
import contextlib
import itertools
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from kvmem_core.config import Config, format_size
from kvmem_core.engine.engine import Engine
from kvmem_core.errors import EngineClosedError, InvalidRequestError
from kvmem_core.server.http.failures import RefusedError

log = logging.getLogger("kvmem")

# The fields of `Stats` that only grow, and so must outlive an engine.
TOTALS = ("guessed_tokens", "used_guessed_tokens")

_MAX_PATH_CHARS = 4096
_HUB_SNAPSHOT = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+$")


@dataclass(eq=False)
class _Slot:
    """One load of one model, and the requests that use it or wait for it."""

    name: str
    engine: Engine = field(init=False)
    loading: "asyncio.Task[None] | None" = None
    users: int = 0
    released: asyncio.Event = field(default_factory=asyncio.Event)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            self.released.set()


class Models:
    """Engines by name. The first is the default, and is loaded at once.

    `weights` gives each model's bytes, and `room` how many may be loaded together. Only the event
    loop's thread may use it, but any may close it.
    """

    def __init__(
        self, open_engine: Callable[[str], Engine], weights: Mapping[str, int], room: int
    ) -> None:
        self.names = list(weights)
        self.unloaded_totals: collections.Counter[str] = collections.Counter()
        self._open_engine = open_engine
        self._weights = weights
        self._room = room
        self._serving: dict[str, _Slot] = {}  # those that take requests, least recently used first
        self._loaded: list[_Slot] = []  # also one that finishes its requests before it goes
        self._one_load = asyncio.Lock()
        self._unloading = asyncio.Lock()
        self._closing = threading.Lock()
        self._closed = False
        first = _Slot(self.names[0])
        self._serving[first.name] = first
        self._open(first)
        self.namespace = first.engine.namespace

    @classmethod
    def of(cls, engine: Engine) -> "Models":
        """Serve one engine that is already open."""
        return cls(lambda _: engine, {engine.model: 0}, 0)

    @classmethod
    def open(cls, names: Sequence[str], allowance: int | None, **options: Any) -> "Models":
        """Find every model's files, share out the memory, and load the first model.

        `options` are `Engine`'s, except that `memory_budget` is for all the caches together.
        """
        if len(set(names)) == 1 and allowance is None:
            return cls.of(Engine(names[0], **options))
        # These load MLX.
        from kvmem_core.backends.memory.usable import usable_memory
        from kvmem_core.model.files import locate, weight_files

        config = Config.parse(options)
        if len(set(names)) > 1 and (config.adapter_path or config.revision):
            raise InvalidRequestError("adapter_path and revision need a single --model")
        weights = {}
        for name in names:
            trust = config.trust_remote_code
            folder = locate(name, trust_remote_code=trust, revision=config.revision)
            weights[name] = sum(file.stat().st_size for file in weight_files(folder))
        total = usable_memory().planned if allowance is None else allowance
        room, share = share_memory(weights, total, config.memory_budget)
        # Without either setting, the open engines divide what their weights leave by themselves.
        if allowance is not None or config.memory_budget is not None:
            options["memory_budget"] = share
        return cls(lambda name: Engine(name, **options), weights, room)

    @property
    def loaded(self) -> dict[str, Engine]:
        """The open engines, in the order of `names`."""
        found = {slot.name: slot.engine for slot in self._loaded}
        return {name: found[name] for name in self.names if name in found}

    @property
    def waiting(self) -> int:
        """The requests that wait for their model to load."""
        return sum(slot.users for slot in [*self._serving.values()] if slot not in self._loaded)

    @property
    def closed(self) -> bool:
        """Also true once any engine has died."""
        return self._closed or any(engine.closed for engine in self.loaded.values())

    def close(self) -> None:
        """Save and free every engine, after any load in progress."""
        with self._closing:
            self._closed = True
            for engine in self.loaded.values():
                engine.close()

    def find(self, asked: object) -> str | None:
        """Find the one model that answers to a name. A lone model answers to any."""
        if not asked or len(self.names) == 1:
            return self.names[0]
        if not isinstance(asked, str) or len(asked) > _MAX_PATH_CHARS:
            return None
        found = matching(asked, self.names)
        return found[0] if len(found) == 1 else None

    def resolve(self, asked: str | None) -> str:
        """Like `find`, but refuses a name that fits no model, or several."""
        name = self.find(asked)
        if name is None:
            offered = ", ".join(self.names)
            message = f"this server's models are {offered}; {asked!r} names no single one of them"
            raise RefusedError(message, 404, "model_not_found", param="model")
        return name

    async def use(self, asked: str | None, exits: contextlib.ExitStack) -> Engine:
        """Load a model if need be, and keep it loaded until `exits` closes."""
        name = self.resolve(asked)
        slot = self._serving.pop(name, None)
        if not slot:
            slot = _Slot(name)
            slot.loading = asyncio.create_task(self._load(slot))
        self._serving[name] = slot
        exits.enter_context(slot.held())
        if slot.loading:
            await asyncio.shield(slot.loading)  # other requests may wait for it too
        return slot.engine

    async def use_loaded(self, exits: contextlib.ExitStack) -> list[Engine]:
        """Keep the loaded engines until `exits` closes. Between two models, wait for the next."""
        if not self._loaded:
            await self.use(next(iter(self._serving), None), exits)
        slots = sorted(self._loaded, key=lambda slot: self.names.index(slot.name))
        for slot in slots:
            exits.enter_context(slot.held())
        return [slot.engine for slot in slots]

    async def unloaded(self) -> None:
        """Wait until a model that is being unloaded has saved its turns."""
        async with self._unloading:
            pass

    async def _load(self, slot: _Slot) -> None:
        try:
            async with self._one_load:
                while sum(self._weights[s.name] for s in (*self._loaded, slot)) > self._room:
                    await self._unload_one()
                log.info("loading %r", slot.name)
                await asyncio.to_thread(self._open, slot)
        except BaseException:
            del self._serving[slot.name]  # so that the next request tries again
            raise

    async def _unload_one(self) -> None:
        """Unload the least recently used model, an idle one if there is any."""
        slots = [slot for slot in self._serving.values() if slot in self._loaded]
        slot = min(slots, key=lambda slot: slot.users > 0)
        # Its new requests queue behind this load, or a busy model would never make way.
        del self._serving[slot.name]
        while slot.users:
            slot.released.clear()
            await slot.released.wait()
        log.info("unloading %r", slot.name)
        self._loaded.remove(slot)
        async with self._unloading:
            await asyncio.to_thread(self._close, slot.engine)

    def _close(self, engine: Engine) -> None:
        with contextlib.closing(engine), contextlib.suppress(EngineClosedError):
            stats = engine.stats()
            self.unloaded_totals.update({name: getattr(stats, name) for name in TOTALS})

    def _open(self, slot: _Slot) -> None:
        with self._closing:
            if self._closed:
                raise EngineClosedError("the server is stopping")
            slot.engine = self._open_engine(slot.name)
            self._loaded.append(slot)


def matching(asked: str, names: Sequence[str]) -> list[str]:
    """The names that `asked` may stand for: itself, the same path, or a path that ends in it."""
    if asked in names:
        return [asked]
    same = [name for name in names if _absolute(name) == _absolute(asked)]
    if same:
        return same
    ending = PurePath(asked.casefold()).parts
    return [
        name for name in names if any(parts[-len(ending) :] == ending for parts in _spellings(name))
    ]


def _absolute(name: str) -> str:
    """By spelling alone, so that a request's text never reaches the file system."""
    return os.path.abspath(os.path.expanduser("~") + name[1:] if name.startswith("~/") else name)


def _spellings(name: str) -> Iterator[tuple[str, ...]]:
    path = _absolute(name).casefold()
    yield PurePath(path).parts
    snapshot = _HUB_SNAPSHOT.search(path)
    if snapshot:
        yield snapshot.groups()


def share_memory(weights: Mapping[str, int], allowance: int, caches: int | None) -> tuple[int, int]:
    """Split an allowance into the room for loaded weights, and each engine's cache budget.

    Caches get `caches`, else what all the weights leave, else up to a quarter. They are shared
    equally among as many models as can be loaded together.
    """
    name, largest = max(weights.items(), key=lambda item: item[1])
    if largest + (caches or 1) > allowance:
        beside = f"a memory_budget of {format_size(caches)}" if caches else "a cache"
        raise InvalidRequestError(
            f"the memory allowance of {format_size(allowance)} cannot hold the weights of "
            f"{name!r} ({format_size(largest)}) beside {beside}; see --memory-allowance"
        )
    room = max(largest, allowance - (allowance // 4 if caches is None else caches))
    room = min(room, sum(weights.values()))
    together = sum(total <= room for total in itertools.accumulate(sorted(weights.values())))
    return room, (allowance - room if caches is None else caches) // together
