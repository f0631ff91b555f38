"""Reading what the store has for each new turn, while the worker goes on decoding."""

import functools
from concurrent.futures import Future
from typing import NamedTuple

from kvmem_core.cache.branch import Branch, continued, message_digests
from kvmem_core.cache.keys import Chain, root_id
from kvmem_core.cache.pages import Pages
from kvmem_core.cache.prefix import longest_prefix
from kvmem_core.errors import StorageError
from kvmem_core.store.store import Found, Store
from kvmem_core.threads import Background, Post
from kvmem_core.tiers import explain
from kvmem_core.tiers.residents import Residents
from kvmem_core.tiers.turn import Lookup, Turn


class _Question(NamedTuple):
    turn: Turn
    digests: list[int]
    known: list[Branch]  # the nearest that memory has
    own_salt: str
    chains: list[Chain]  # of the known branches


class _Answer(NamedTuple):
    found: Found | None
    chain: Chain
    salt: str
    stored: set[bytes]


class Lookups:
    """Turns that arrive together are answered together, so they keep their order and batch."""

    def __init__(self, pages: Pages, store: Store, residents: Residents, post: Post) -> None:
        self._pages = pages
        self._store = store
        self._residents = residents
        self._thread = Background("kvmem-lookup", 1, post)
        self._wanted: dict[Turn, None] = {}
        self._reading = False

    def close(self) -> None:
        self._thread.close()

    def want(self, turn: Turn) -> None:
        """Have `turn.found` set soon."""
        self._wanted[turn] = None

    def cancel(self, turn: Turn) -> None:
        self._wanted.pop(turn, None)

    def tick(self) -> None:
        if self._wanted and not self._reading:
            self._reading = True
            questions = [self._question(turn) for turn in self._wanted]
            self._thread.submit(
                lambda: [self._answer(question) for question in questions],
                functools.partial(self._deliver, questions),
            )

    def _question(self, turn: Turn) -> _Question:
        tag = self._residents.tag
        digests = message_digests(turn.name, tag, turn.messages, turn.rendering)
        agent = self._residents.agents.get(turn.name)
        if not agent:
            return _Question(turn, digests, [], "", [])
        known = agent.near(digests)
        chains = [agent.branches[branch.id].chain for branch in known]
        return _Question(turn, digests, known, agent.own_salt, chains)

    def _answer(self, question: _Question) -> _Answer:
        """This alone runs on the lookup thread."""
        turn, digests, known, own_salt, chains = question
        tag = self._residents.tag
        try:
            versions = {branch.id: branch.last_used for branch in known}
            found = self._store.look_up(turn.name, tag, digests, versions)
        except StorageError:  # what memory knows is still right
            found = None
        salt = (found and found.agent_salt) or own_salt or self._residents.default_salt(turn.name)
        chain = Chain(root_id(tag, turn.name.namespace, salt), turn.prompt.tokens, turn.fences)
        for other in chains:
            chain.borrow(other)
        stored: set[bytes] = set()

        def available(keys: list[bytes]) -> set[bytes]:
            # A page that is in memory now will have been saved if it leaves.
            stored.update(key for key in keys if key in self._pages.index)
            if cold := [key for key in keys if key not in stored]:
                stored.update(self._store.pages.sizes(cold))
            return stored

        if found and self._store.path:
            branches = known + found.branches
            try:
                spec = self._pages.spec
                longest_prefix(spec, chain, turn.limit, branches, turn.checkpoints, available)
            except StorageError:
                found = None
        return _Answer(found, chain, salt, stored)

    def _deliver(self, questions: list[_Question], answers: "Future[list[_Answer]]") -> None:
        self._reading = False
        for question, answer in zip(questions, answers.result(), strict=True):
            if question.turn in self._wanted:
                del self._wanted[question.turn]
                question.turn.found = self._open(question.turn, question.digests, answer)

    def _open(self, turn: Turn, digests: list[int], answer: _Answer) -> Lookup:
        found = answer.found
        agent = self._residents.open(turn.name, found, turn.created)
        epoch = found.epoch if found else agent.epoch
        lookup = Lookup(agent, answer.chain, answer.salt, digests, epoch, answer.stored)
        if not found:
            lookup.loss = explain.UNREADABLE
        elif not found.evicted.isdisjoint(digests[agent.shared_messages(digests) :]):
            lookup.loss = explain.DROPPED
            lookup.resumes = True
        elif found.damaged:
            lookup.loss = explain.DAMAGED
        if found and found.recent and found.recent[0].tag != self._residents.tag:
            own_time = agent.latest.branch.last_used if agent.latest else 0
            lookup.other_model = found.recent[0].last_used > own_time
        if not turn.background:
            for branch in continued(agent.near(digests), turn.prompt.tokens):
                lookup.resumes = True
                self._residents.touch(agent.branches[branch.id])
        return lookup
