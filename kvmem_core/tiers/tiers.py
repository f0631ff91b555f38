"""`Tiers`: admit a turn, commit it, release it, and prefetch an agent, within the memory budget."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, Literal

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import Entries, common_length
from kvmem_core.cache.messages import find_reply
from kvmem_core.cache.naming import Name
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.pool import Demand, Page
from kvmem_core.cache.prefix import Hit, longest_prefix
from kvmem_core.cache.sequence import CachedSequence, peak_bytes
from kvmem_core.cache.spec import PAGE
from kvmem_core.config import Config, format_size
from kvmem_core.errors import CapacityError
from kvmem_core.remote.tier import SharedTier
from kvmem_core.store.models import ModelRecord
from kvmem_core.store.store import Store
from kvmem_core.threads import Post
from kvmem_core.tiers import explain
from kvmem_core.tiers.agent import bytes_of
from kvmem_core.tiers.branching import branch_of
from kvmem_core.tiers.eviction import Evictor, Room
from kvmem_core.tiers.fetcher import Fetcher
from kvmem_core.tiers.keeper import Keeper
from kvmem_core.tiers.loader import Loader
from kvmem_core.tiers.lookups import Lookups
from kvmem_core.tiers.order import TurnOrder
from kvmem_core.tiers.residents import Residents
from kvmem_core.tiers.saver import Saver
from kvmem_core.tiers.turn import Lease, Turn

log = logging.getLogger("kvmem")

# "loading": it has its memory, and its pages are on their way.
# "later": it waits for a lookup or for its prefix, and other turns may pass it.
Admission = Literal["ready", "loading", "later", "no room"]


class Tiers:
    """Use it on the worker thread, which it never blocks. `post` must run a function there."""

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
        self.tag = store.find_tag(model)
        self._chunk = chunk
        self._has_disk = bool(store.path)
        self._residents = residents = Residents(pages, self.tag, config.share_prefixes)
        self.guesses = residents.guesses
        self._lookups = Lookups(pages, store, residents, post)
        self._loader = Loader(pages, store, residents, post)
        self._saver = Saver(pages, store, residents, model, post)
        self._evictor = Evictor(pages, residents, self._saver, self._has_disk)
        self._fetcher = None
        if shared:
            self._fetcher = Fetcher(shared, pages.spec, self.tag, model, post, self._close_lookup)
        self._order = TurnOrder()
        self._prefetches = config.prefetch
        self.keeper = Keeper(pages, store, residents, self._saver, self._order, model.name)
        self._unadmitted: set[Turn] = set()  # those that have been looked up, and have no memory
        self._admitted: list[Turn] = []
        if store.trouble:
            self._saver.warn(store.trouble)

    def admit(self, turn: Turn) -> Admission:
        """Give a turn its longest cached prefix, and memory. Call again until it is "ready".

        Raises CapacityError if it cannot fit even alone.
        """
        if not turn.found:
            self._lookups.want(turn)
            return "later"
        if turn.lease and (progress := self._loading_progress(turn)):
            return progress
        self._unadmitted.add(turn)
        if self._is_following(turn):
            return "later"
        branches = turn.agent.near(turn.lookup.digests)
        hit = self._find(turn, [*branches, *self.guesses.of(turn.name)])
        if (self._fetcher and self._fetcher.delays(turn, branches, hit)) or self._follow(turn, hit):
            return "later"
        return self._start(turn, hit, branches)

    def make_room(self, demand: Demand) -> Room:
        """Find the slots by which admitted turns are to grow in a step."""
        if all(turn.provisional for turn in self._admitted):
            return self._evictor.make_room_for_guess(demand)
        return self._evictor.make_room(demand)

    def commit(self, turn: Turn, stem: int, finished: list[dict[str, Any]] | None = None) -> None:
        """Keep what a turn has computed as a branch of its agent, and save it.

        `stem` is the branch's. `finished` is its messages with the reply, unless it was cut short.
        """
        if not turn.lease or turn.agent.erased or turn.discarded:
            return
        if not finished and turn.sequence.length <= turn.lease.resumed_at:
            return
        owed = bool(finished) and not turn.background
        try:
            turn.sequence.finish()
            messages = finished or turn.messages
            guesses = self.guesses.of(turn.name)
            resident, replaced = branch_of(turn, stem, messages, guesses, self.pages.spec, self.tag)
        except Exception as error:  # noqa: BLE001  such as no memory, and the reply is not at fault
            log.warning("a turn of %r could not be kept: %r", turn.agent.name.agent, error)
            if owed:
                self.keeper.lose(turn.agent.name, error)
            return
        if turn.provisional:
            self.guesses.add(turn, resident.branch)
            return
        reason = turn.cache.reason if turn.cache and not turn.background else None
        self._residents.commit(resident, replaced, reason)
        if not turn.background:
            self.guesses.settle(turn)
            self._residents.supersede(turn.agent, turn.lookup.origin, resident.branch)
        self.keeper.keep(resident, replaced, turn.lookup.epoch, finished=owed)
        for other in (turn, *self._unadmitted):
            if self._has_disk and other.agent is turn.agent:  # it may be on disk by their turn
                other.lookup.stored.update(resident.branch.entries)

    def discard(self, turn: Turn) -> None:
        """Let a turn go on, but keep nothing of it."""
        turn.discarded = True

    def release(self, turn: Turn, *, for_good: bool = True) -> None:
        """Take back a turn's memory. Unless that is `for_good`, it may be admitted again."""
        if turn.lease:
            self._admitted.remove(turn)
            turn.sequence.release()
            turn.lease = None
        if for_good:  # a caller may keep it, which must not keep the pools alive
            self._lookups.cancel(turn)
            self._close_lookup(turn)

    def prefetch(self, name: Name) -> list[Page] | Room:
        """Start loading an agent's latest branch, unless that would cost an admitted turn.

        Returns its pages, or why there is no room for them.
        """
        agent = self._residents.agents.get(name)
        if not agent or not (resident := agent.latest):
            return []
        entries = resident.needs
        if not self._has_disk:
            entries = {key: end for key, end in entries.items() if key in self.pages.index}
        size = sum(self.pages.pool_of(key, end).page_bytes for key, end in entries.items())
        if not self._evictor.fits(size, entries, self._leases()):
            return "full"
        pages = self._acquire(entries, lambda demand: self._evictor.make_room(demand, resident))
        if isinstance(pages, str):
            return pages
        self._residents.load(resident, pages)
        self._residents.touch(resident)
        return list(pages.values())

    def tick(self) -> float | None:
        """Do the background work that is due. Returns the seconds until there is more, if any."""
        self._lookups.tick()
        if self._prefetches and (name := self._order.predict()):
            if self.prefetch(name) == "wait":
                return self._saver.tick()
            self._order.loaded()
        self._evictor.keep_within_budget()
        return self._saver.tick()

    @property
    def saving(self) -> bool:
        return bool(self._saver.writing)

    def close(self) -> None:
        for part in (self._lookups, self._loader, self._saver, self._fetcher):
            if part:
                part.close()

    def references(self) -> Iterator[Page]:
        """Yield each reference to a page, for `Pages.check`."""
        yield from (*self.pages.loading, *self._saver.writing.values())
        yield from self.guesses.references()
        for turn in self._admitted:
            yield from turn.sequence.held()
        for agent in self._residents.agents.values():
            assert agent.memory_bytes == bytes_of(agent.pages)
            for resident in agent.branches.values():
                yield from resident.pages.values()

    def no_room(self, turn: Turn) -> CapacityError:
        size = self._peak_bytes(turn)
        cause = f"memory_budget is {format_size(self.pages.budget)}"
        if size <= self.pages.budget:
            cause = "the device has no more to give"
        need = f"{len(turn.chain)} tokens need {format_size(size)} of cache memory"
        return CapacityError(f"{need}, but {cause}")

    def _leases(self) -> list[Lease]:
        return [turn.lease for turn in self._admitted if turn.lease]

    def _close_lookup(self, turn: Turn) -> None:
        """If the turn is admitted after this, it is looked up again."""
        if turn.found:
            self._residents.close(turn.agent)
        self._unadmitted.discard(turn)
        turn.found = turn.follows = None

    def _loading_progress(self, turn: Turn) -> Admission | None:
        """None if a page has failed to load. The turn must then start again without it."""
        pages = list(turn.sequence.held())
        failed = [page for page in pages if page.failure is not None]
        if not failed:
            return "ready" if all(page.ready for page in pages) else "loading"
        lookup = turn.lookup
        lookup.stored.difference_update(page.key for page in failed)
        lookup.load_failure = max(lookup.load_failure, *(page.failure or "" for page in failed))
        if len(turn.chain) == len(turn.prompt.tokens):  # it has not begun to reply
            turn.cache = None
        self.release(turn, for_good=False)
        return None

    def _find(self, turn: Turn, branches: list[Branch]) -> Hit:
        """Return the turn's longest prefix that is in memory or on disk."""
        stored = turn.lookup.stored
        index = self.pages.index

        def available(keys: list[bytes]) -> list[bytes]:
            return [key for key in keys if key in index or key in stored]

        # A page that is cut where two texts part would show that place.
        branches = [branch for branch in branches if explain.may_compare(turn, branch)]
        spec = self.pages.spec
        return longest_prefix(spec, turn.chain, turn.limit, branches, turn.checkpoints, available)

    def _is_following(self, turn: Turn) -> bool:
        if turn.follows:
            leader, end = turn.follows
            if leader.lease and leader.sequence.length < end:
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
                    end = max((at for at in other.checkpoints if at < end + PAGE), default=0)
                if end > other.sequence.length and end >= hit.position + 2 * PAGE:
                    turn.follows = (other, end)
                    return True
        return False

    def _peak_bytes(self, turn: Turn, checkpoints: int = 0) -> int:
        chunk = turn.prompt.longest_chunk(self._chunk)
        images = turn.prompt.image_pages
        return peak_bytes(self.pages.spec, len(turn.chain), chunk, checkpoints, images)

    def _start(self, turn: Turn, hit: Hit, branches: list[Branch]) -> Admission:
        """Take the hit's pages, if the whole turn fits."""
        checkpoints = turn.checkpoints
        peak = self._peak_bytes(turn, len(checkpoints))
        if checkpoints and not self._evictor.fits(peak, hit.entries, []):
            checkpoints = ()
            peak = self._peak_bytes(turn)
        # Alone, it may as well try: the estimate is an upper bound.
        if self._admitted and not self._evictor.fits(peak, hit.entries, self._leases()):
            return "no room"
        room_for = (
            self._evictor.make_room_for_guess if turn.provisional else self._evictor.make_room
        )
        pages = self._acquire(hit.entries, room_for)
        if pages == "full" and not self._admitted:
            raise self.no_room(turn)
        if isinstance(pages, str):
            return "no room"
        turn.lease = Lease(CachedSequence(self.pages, turn.chain), hit.position, peak)
        turn.sequence.resume(hit, pages)
        turn.sequence.aim_for(checkpoints)
        self._unadmitted.discard(turn)
        self._admitted.append(turn)
        loading = not all(page.ready for page in pages.values())
        if turn.cache is None:  # else it was preempted, and is back
            self._report(turn, hit, branches, loading)
        return "loading" if loading else "ready"

    def _report(self, turn: Turn, hit: Hit, branches: list[Branch], loading: bool) -> None:
        """Note what a turn reuses, and why no more."""
        lookup = turn.lookup
        followed = (b for b in reversed(branches) if find_reply(b.messages, turn.messages))
        lookup.origin = next(followed, None)
        guesses = [
            guess
            for guess in self.guesses.of(turn.name)
            if common_length(guess.tokens, turn.prompt.tokens) == len(guess.tokens) <= hit.position
        ]
        lookup.foreseen = bool(guesses)
        own = [branch for branch in branches if explain.may_compare(turn, branch)]
        turn.cached_tokens = explain.reported_tokens(turn, own + guesses, hit)
        turn.cache = explain.cache_info(self.pages.spec, turn, own, hit, loading)
        if not turn.background:
            self._order.note(turn)

    def _acquire(
        self, entries: Entries, make_room: Callable[[Demand], Room]
    ) -> dict[bytes, Page] | Room:
        """Return a reference to each entry's page, some perhaps still loading, or why not."""
        index = self.pages.index
        hot = {key: self.pages.hold(index[key]) for key in entries if key in index}
        cold = {key: end for key, end in entries.items() if key not in hot}
        room = make_room(self._loader.demand(cold))
        if room != "ready":
            self.pages.release(hot.values())
            return room
        return hot | self._loader.load(cold)
