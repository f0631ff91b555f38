"""`Tiers`: admit a turn, commit it, release it, and prefetch an agent, within the memory budget."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from typing import Any, Literal

from kvmem_core.cache.branch import Branch, Name, continued
from kvmem_core.cache.keys import Chain, Entries, common_length
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.pool import Demand, Page
from kvmem_core.cache.prefix import Hit, longest_prefix
from kvmem_core.cache.sequence import CachedSequence, peak_bytes
from kvmem_core.cache.spec import PAGE
from kvmem_core.config import Config, format_size
from kvmem_core.errors import CapacityError, StorageError
from kvmem_core.remote.tier import SharedTier
from kvmem_core.store.models import ModelRecord
from kvmem_core.store.placement import Location
from kvmem_core.store.store import Store
from kvmem_core.store.threads import Post
from kvmem_core.tiers import explain
from kvmem_core.tiers.agent import Held, bytes_of
from kvmem_core.tiers.eviction import Evictor, Room
from kvmem_core.tiers.fetcher import Fetcher
from kvmem_core.tiers.ledger import Ledger
from kvmem_core.tiers.loader import Loader
from kvmem_core.tiers.order import TurnOrder
from kvmem_core.tiers.residents import Residents
from kvmem_core.tiers.saver import Saver
from kvmem_core.tiers.turn import Turn

log = logging.getLogger("kvmem")

# A turn that is "loading" has its memory. One that is to come "later" holds up no other.
Admission = Literal["ready", "loading", "later", "no room"]


class Tiers:
    """Use it on the worker thread. `post` must run a function there."""

    def __init__(
        self,
        pages: Pages,
        store: Store,
        shared: SharedTier | None,
        model: ModelRecord,
        config: Config,
        chunk: int,
        post: Post,
    ) -> None:
        self.pages = pages
        self.model = model
        self._chunk = chunk
        self.residents = residents = Residents(pages, store, model, config.share_prefixes)
        self._loader = Loader(pages, store, residents, post)
        self._saver = Saver(pages, store, residents, model, post)
        self._ledger = Ledger(store, residents, self._saver)
        self._evictor = Evictor(pages, residents, self._saver)
        self._fetcher = Fetcher(shared, pages.spec, residents, model, post) if shared else None
        self._admitted: list[Turn] = []
        self._order = TurnOrder() if config.prefetch else None
        if store.trouble:
            self._saver.warn(store.trouble)

    def admit(self, turn: Turn) -> Admission:
        """Give a turn its longest cached prefix, and memory. Call again until it is "ready".

        Raises CapacityError if it cannot fit even alone.
        """
        if not turn.opened:
            self._open(turn)
        if turn.admitted:
            pages = list(turn.sequence.held())
            if not (failures := {page.failure for page in pages if page.failure}):
                return "ready" if all(page.ready for page in pages) else "loading"
            turn.unreadable.update(failures)
            turn.cache = None if len(turn.chain) == len(turn.prompt.tokens) else turn.cache
            self.release(turn, for_good=False)
        if turn.fetching or self._is_following(turn):
            return "later"
        branches = turn.agent.near(turn.lookup.digests)
        hit, places = self._find(turn, branches)
        if (self._fetcher and self._fetcher.delays(turn, branches, hit)) or self._follow(turn, hit):
            return "later"
        if not (pages_and_marks := self._reserve(turn, hit, places)):
            return "no room"
        return self._start(turn, hit, branches, *pages_and_marks)

    def make_room(self, demand: Demand) -> Room:
        """Find the slots by which admitted turns are to grow in a step."""
        return self._evictor.make_room(demand)

    def commit(self, turn: Turn, finished: list[dict[str, Any]] | None = None) -> None:
        """Keep what a turn has computed as a branch of its agent, and save it.

        `finished` is its messages with the reply, unless it was cut short.
        """
        if not turn.admitted or turn.agent.erased:
            return
        if not finished and turn.sequence.length <= turn.resumed_at:
            return
        owed = bool(finished) and not turn.background
        if owed and turn.cache:
            turn.agent.reason = turn.cache.reason
        try:
            turn.sequence.finish()
            held, replaced = self._branch(turn, finished or turn.prompt.messages)
        except Exception as error:  # noqa: BLE001  such as no memory, and the reply is not at fault
            log.warning("a turn of %r could not be kept: %r", turn.agent.name.agent, error)
            if owed:
                self._ledger.lose(turn.agent.name, error)
            return
        self.residents.commit(held, replaced, used=not turn.background)
        self._ledger.save(held, finished=owed)

    def release(self, turn: Turn, *, for_good: bool = True) -> None:
        """Take back a turn's memory. Unless that is `for_good`, it may be admitted again."""
        if turn.admitted:
            self._admitted.remove(turn)
            turn.sequence.release()
            del turn.sequence
        if for_good and turn.opened:  # a caller may keep it, which must not keep the pools alive
            turn.agent.users -= 1
            turn.follows = turn.fetch = None
            del turn.agent

    def prefetch(self, name: Name) -> list[Page] | Room:
        """Start loading an agent's latest branch, unless that would cost an admitted turn.

        Returns its pages, or why there is no room for them.
        """
        if not (held := self.residents.get(name).latest):
            return []
        places = self._loader.locate(list(held.needs))
        entries = {k: end for k, end in held.needs.items() if k in places or k in self.pages.index}
        size = sum(self.pages.pool_of(key, end).page_bytes for key, end in entries.items())
        if not self._evictor.fits(size, entries, self._admitted):
            return "full"
        pages = self._acquire(entries, places, held)
        if isinstance(pages, str):
            return pages
        self.residents.load(held, pages)
        self.residents.touch(held)
        return list(pages.values())

    def tick(self) -> float | None:
        """Do the background work that is due. Returns the seconds until there is more, if any."""
        if self._order and (name := self._order.predict()):
            with contextlib.suppress(StorageError):
                if self.prefetch(name) == "wait":
                    return self._saver.tick()
            self._order.speaking = None
        self._evictor.keep_within_budget()
        return self._saver.tick()

    def flush(self, done: "Future[None]") -> None:
        """Fail `done` unless every turn since the last flush would be restored."""
        self._ledger.flush(done)

    def save(self, done: "Future[None]", name: Name | None = None) -> None:
        """Save all, and fail `done` only if the disk refuses a turn of `name`, or of anyone."""
        self._ledger.settle(done, name)

    def erase(self, name: Name, *, done: bool) -> None:
        self.residents.erase(name, done=done)
        self._ledger.forget(name)

    @property
    def saving(self) -> bool:
        return bool(self._saver.writing)

    def close(self) -> None:
        for part in (self._loader, self._saver, self._fetcher):
            if part:
                part.close()

    def references(self) -> Iterator[Page]:
        """Yield each reference to a page, for `Pages.check`."""
        yield from (*self.pages.loading, *self._saver.writing.values())
        for turn in self._admitted:
            yield from turn.sequence.held()
        for agent in self.residents.agents.values():
            assert agent.memory_bytes == bytes_of(agent.pages)
            for held in agent.held.values():
                yield from held.pages.values()

    def no_room(self, turn: Turn) -> CapacityError:
        size = peak_bytes(self.pages.spec, len(turn.chain), self._chunk)
        pinned = bytes_of(set(self.residents.pinned_pages()))
        cause = f"memory_budget is {format_size(self.pages.budget)}"
        cause += f" and pinned agents hold {format_size(pinned)} of it"
        if size + pinned <= self.pages.budget:
            cause = "the device has no more to give"
        need = f"{len(turn.chain)} tokens need {format_size(size)} of cache memory"
        return CapacityError(f"{need}, but {cause}")

    def _open(self, turn: Turn) -> None:
        prompt = turn.prompt
        agent, lookup = self.residents.look_up(prompt.name, prompt.messages, turn.created)
        turn.agent, turn.lookup = agent, lookup
        turn.chain = Chain(self.residents.root(agent), prompt.tokens, prompt.fences)
        agent.users += 1
        if not turn.background:
            for branch in continued(agent.near(lookup.digests), prompt.tokens):
                lookup.resumes = True
                self.residents.touch(agent.held[branch.id])
            if self._order:
                self._order.note(turn)

    def _find(self, turn: Turn, branches: list[Branch]) -> tuple[Hit, dict[bytes, Location]]:
        """Return the turn's longest cached prefix, and where its parts on disk lie."""
        places: dict[bytes, Location] = {}

        def available(keys: list[bytes]) -> list[bytes]:
            try:
                found = self._loader.locate(keys)
                places.update({k: p for k, p in found.items() if p.file not in turn.unreadable})
            except StorageError:
                turn.lookup.loss = explain.UNREADABLE
            return [key for key in keys if key in self.pages.index or key in places]

        if turn.agent.name.is_default:  # a page cut where the texts part would show that place
            branches = [branch for branch in branches if explain.is_own(turn, branch)]
        spec, marks = self.pages.spec, turn.prompt.marks
        return longest_prefix(spec, turn.chain, turn.limit, branches, marks, available), places

    def _is_following(self, turn: Turn) -> bool:
        if turn.follows:
            leader, end = turn.follows
            if leader.admitted and leader.sequence.length < end:
                return True
            turn.follows = None
        return False

    def _follow(self, turn: Turn, hit: Hit) -> bool:
        """Have the turn wait for an admitted one that is about to compute the same prefix."""
        for other in self._admitted:
            if other.sequence.remaining > 1:
                end = min(other.chain.shared_length(turn.chain), len(turn.chain) - 1)
                end -= end % PAGE
                if not self.pages.spec.rewinds:
                    end = max((mark for mark in other.prompt.marks if mark < end + PAGE), default=0)
                if end > other.sequence.length and end >= hit.position + 2 * PAGE:
                    turn.follows = (other, end)
                    return True
        return False

    def _reserve(
        self, turn: Turn, hit: Hit, places: dict[bytes, Location]
    ) -> tuple[dict[bytes, Page], tuple[int, ...]] | None:
        """Take the hit's pages if the whole turn fits. Also returns the checkpoints that do."""
        spec, length, marks = self.pages.spec, len(turn.chain), turn.prompt.marks
        turn.peak_bytes = peak_bytes(spec, length, self._chunk, len(marks))
        if marks and not self._evictor.fits(turn.peak_bytes, hit.entries, []):
            marks, turn.peak_bytes = (), peak_bytes(spec, length, self._chunk)
        # Alone, it may as well try: the estimate is an upper bound.
        if self._admitted and not self._evictor.fits(turn.peak_bytes, hit.entries, self._admitted):
            return None
        pages = self._acquire(hit.entries, places, None)
        if pages == "full" and not self._admitted:
            raise self.no_room(turn)
        return None if isinstance(pages, str) else (pages, marks)

    def _acquire(
        self, entries: Entries, places: dict[bytes, Location], prefetched: Held | None
    ) -> dict[bytes, Page] | Room:
        """Return a reference to each entry's page, some perhaps still loading, or why not."""
        index = self.pages.index
        hot = {key: self.pages.hold(index[key]) for key in entries if key in index}
        cold = {key: end for key, end in entries.items() if key not in hot}
        if (room := self._evictor.make_room(self._loader.demand(cold), prefetched)) != "ready":
            self.pages.release(hot.values())
            return room
        return hot | self._loader.load(cold, places)

    def _start(
        self,
        turn: Turn,
        hit: Hit,
        branches: list[Branch],
        pages: dict[bytes, Page],
        marks: Collection[int],
    ) -> Admission:
        turn.sequence = CachedSequence(self.pages, turn.chain)
        turn.sequence.resume(hit, pages)
        turn.sequence.aim_for(list(marks))
        turn.resumed_at = hit.position
        self._admitted.append(turn)
        loading = not all(page.ready for page in pages.values())
        if turn.cache is None:  # else it was moved out for a while, and is back
            turn.cached_tokens = explain.reported_tokens(turn, branches, hit)
            turn.cache = explain.cache_info(self.pages.spec, turn, branches, hit, loading)
        return "loading" if loading else "ready"

    def _branch(self, turn: Turn, messages: list[dict[str, Any]]) -> tuple[Held, list[Branch]]:
        """Return the turn's branch, and those that it replaces."""
        agent, prompt, chain, spec = turn.agent, turn.prompt, turn.chain, self.pages.spec
        tokens = chain.tokens[: turn.sequence.length].copy()
        near = agent.near(turn.lookup.digests)
        replaced = continued(near, tokens)
        checkpoints = _checkpoints(turn, near)
        entries = needs = chain.entries(spec, len(tokens))
        for position in checkpoints:
            entries = entries | chain.entries(spec, position)
        # The time is also a version, so it rises even for an idle prefill, or if the clock is set.
        after = math.nextafter(agent.latest.branch.last_used if agent.latest else 0, math.inf)
        branch = Branch(
            name=agent.name,
            tag=self.residents.tag,
            salt=agent.salt,
            tokens=tokens,
            stem=min(prompt.stem(), len(tokens)),
            checkpoints=checkpoints,
            entries=entries,
            messages=messages,
            rendering=prompt.rendering,
            last_used=after if turn.background and agent.latest else max(after, time.time()),
            resumed=turn.lookup.resumes or any(branch.resumed for branch in replaced),
            fences=prompt.fences,
        )
        if replaced:
            branch = dataclasses.replace(branch, id=replaced[0].id)
        return Held(agent, branch, needs), replaced


def _checkpoints(turn: Turn, branches: list[Branch]) -> tuple[int, ...]:
    """Return for each mark the latest checkpoint at or before it, new or inherited."""
    known = set(turn.sequence.checkpoints)
    for branch in branches:
        common = common_length(branch.tokens, turn.chain.tokens)
        known.update(position for position in branch.checkpoints if position <= common)
    marks = (min(mark, turn.sequence.length) for mark in turn.prompt.marks)
    latest = {max((p for p in known if p <= mark), default=0) for mark in marks}
    return tuple(sorted(latest - {0}))
