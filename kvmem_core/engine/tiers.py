"""Moving sequences and agents between the pools and the disk, within the memory budget."""

import dataclasses
import logging
import math
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Literal

from kvmem_core.cache.branch import Branch, Name, continued
from kvmem_core.cache.keys import Entries, common_length
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.pool import Demand, Page
from kvmem_core.cache.prefix import Hit, longest_prefix
from kvmem_core.cache.sequence import CachedSequence
from kvmem_core.engine.explain import explain
from kvmem_core.engine.fetcher import Fetcher
from kvmem_core.engine.loader import Loader
from kvmem_core.engine.request import Request
from kvmem_core.engine.residents import Agent, Residents
from kvmem_core.engine.saver import Saver
from kvmem_core.store.placement import Location
from kvmem_core.types import CacheInfo, Source

log = logging.getLogger("kvmem")

# Once one write has taken this long, requests that need memory may drop unsaved turns.
SAVE_PATIENCE_SECONDS = 5.0
_MAX_FAILED_LOADS = 16

Room = Literal["ready", "wait", "full"]
Places = dict[bytes, Location]


def bytes_of(pages: Iterable[Page]) -> int:
    return sum(page.pool.page_bytes for page in pages)


def _last_used(request: Request) -> float:
    """An idle prefill is no use of the agent. But the time is also a version, so it must rise."""
    if request.emit or not (branches := request.agent.branches):
        return time.time()
    return math.nextafter(branches[-1].last_used, math.inf)


class Tiers:
    def __init__(
        self,
        pages: Pages,
        residents: Residents,
        loader: Loader,
        saver: Saver,
        fetcher: Fetcher | None,
    ) -> None:
        self.pages = pages
        self.residents = residents
        self.loader = loader
        self.saver = saver
        self.fetcher = fetcher

    def find(self, request: Request) -> tuple[Hit, Places]:
        """The request's longest cached prefix, and where the parts on disk lie."""
        places: Places = {}

        def available(keys: list[bytes]) -> list[bytes]:
            if request.failed_loads < _MAX_FAILED_LOADS:
                places.update(self.loader.locate(keys))
            return [key for key in keys if key in self.pages.index or key in places]

        branches = request.agent.branches
        hit = longest_prefix(
            self.pages.spec, request.chain, request.limit, branches, request.marks, available
        )
        return hit, places

    def pinned_pages(self) -> Iterator[Page]:
        for agent in self.residents.agents.values():
            if agent.pinned:
                yield from agent.pages()

    def fits(self, size: int, entries: Entries, running: Collection[Request]) -> bool:
        """Whether `size` bytes, `entries` among them, fit beside all that cannot be evicted."""
        if self.pages.used + size + sum(r.peak_bytes for r in running) <= self.pages.budget:
            return True
        own = [self.pages.index[key] for key in entries if key in self.pages.index]
        fixed = {*own, *self.pinned_pages()}
        growth = size - bytes_of(own)
        for request in running:
            held = list(request.sequence.held())
            fixed.update(held)
            growth += max(0, request.peak_bytes - bytes_of(held))
        return bytes_of(fixed) + growth <= self.pages.budget

    def make_room(self, demand: Demand, *, spare: Agent | None = None, urgent: bool = True) -> Room:
        """Evict until the pools can meet `demand`. "wait" means that disk work will free more."""
        stalled = self.saver.stalled_for > SAVE_PATIENCE_SECONDS
        drop_unsaved = urgent and stalled
        # A prefetch waits for a save rather than take another pool's last spare slots. The next
        # prefill would take them back, and each exchange copies the whole cache twice.
        patient = not (urgent or stalled) and self.saver.busy
        victims = self.residents.evictable(spare)
        while not self.pages.provide(demand, tolerated_waste=self.pages.budget // 8):
            if victim := next((v for v in victims if drop_unsaved or not v.unsaved), None):
                if victim.unsaved:
                    log.warning("the disk is too slow: dropping an unsaved turn to free memory")
                self.residents.evict(victim)
            elif not patient and self.pages.provide(demand):
                break
            elif self.loader.loading or (self.saver.busy and not drop_unsaved):
                self.saver.hurry()
                return "wait"
            else:
                return "full"
        return "ready"

    def acquire(
        self, entries: Entries, places: Places, spare: Agent | None = None
    ) -> dict[bytes, Page] | Room:
        """A reference to each entry's page, some perhaps still loading, or why there is none."""
        index = self.pages.index
        hot = {key: self.pages.hold(index[key]) for key in entries if key in index}
        cold = {key: end for key, end in entries.items() if key not in hot}
        room = self.make_room(self.loader.demand(cold), spare=spare, urgent=spare is None)
        if room != "ready":
            self.pages.release(hot.values())
            return room
        return hot | self.loader.load(cold, places)

    def start(self, request: Request, hit: Hit, pages: dict[bytes, Page]) -> None:
        request.sequence = CachedSequence(self.pages, request.chain)
        request.sequence.resume(hit, pages)
        request.sequence.aim_for(request.marks)
        request.resumed_at = hit.position
        request.loading = any(page.status != "ready" for page in pages.values())
        if request.cache is None:  # else it was moved out for a while, and is back
            agent = request.agent
            match, reason = explain(
                self.pages.spec,
                agent,
                request.tokens,
                request.messages,
                request.rendering,
                hit.position,
                request.failed_loads > 0,
            )
            source: Source = "disk" if request.loading else "memory" if hit.position else "none"
            if not request.fetched.isdisjoint(hit.entries):
                source = "remote"
            if request.fetch and request.fetch.problem:
                reason += f" {request.fetch.problem}"
            request.cache = CacheInfo(agent.name.agent, source, match, reason)
            request.cached_tokens = hit.position

    def commit(self, request: Request) -> None:
        """Keep what the request has computed as one of its agent's branches, and save it."""
        agent, sequence, spec = request.agent, request.sequence, self.pages.spec
        if not self.residents.knows(agent):
            return
        sequence.finish()
        tokens = sequence.chain.tokens[: sequence.length].copy()
        checkpoints = self._checkpoints(request)
        entries = sequence.chain.entries(spec, sequence.length)
        for position in checkpoints:
            entries |= sequence.chain.entries(spec, position)
        branch = Branch(
            name=agent.name,
            tag=self.residents.tag,
            salt=agent.salt,
            tokens=tokens,
            stem=min(request.stem(), len(tokens)),
            checkpoints=checkpoints,
            entries=entries,
            messages=request.messages,
            rendering=request.rendering,
            last_used=_last_used(request),
        )
        if older := continued(agent.branches, tokens):
            branch = dataclasses.replace(branch, id=older[0].id)
        self.saver.add(agent, self.residents.commit(agent, branch, used=bool(request.emit)))

    def _checkpoints(self, request: Request) -> tuple[int, ...]:
        """For each mark, the latest checkpoint at or before it, new or inherited."""
        known = set(request.sequence.checkpoints)
        for branch in request.agent.branches:
            common = common_length(branch.tokens, request.chain.tokens)
            known.update(position for position in branch.checkpoints if position <= common)
        marks = (min(mark, request.sequence.length) for mark in request.marks)
        latest = {max((p for p in known if p <= mark), default=0) for mark in marks}
        return tuple(sorted(latest - {0}))

    def prefetch(self, name: Name, running: Collection[Request]) -> Room:
        """Start loading an agent's latest branch, unless that would cost a running request."""
        agent = self.residents.get(name)
        if not agent.held:
            return "ready"
        held = agent.held[agent.branches[-1].id]
        wanted = self.residents.resume_entries(held.branch)
        places = self.loader.locate(list(wanted))
        entries = {k: end for k, end in wanted.items() if k in places or k in self.pages.index}
        size = sum(self.pages.pool_of(key, end).page_bytes for key, end in entries.items())
        if not self.fits(size, entries, running):
            return "full"
        pages = self.acquire(entries, places, spare=agent)
        if isinstance(pages, str):
            return pages
        self.pages.release(held.pages[key] for key in pages.keys() & held.pages.keys())
        held.pages.update(pages)
        return "ready"
