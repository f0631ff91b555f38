"""An agent as memory knows it: some of its branches, and their pages."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kvmem_core.cache.branch import MATCHING, RECENT, Branch, Name
from kvmem_core.cache.keys import Entries, Tokens
from kvmem_core.cache.pool import Page


@dataclass(eq=False)
class Held:
    """A branch, and one reference to each of its pages that is in memory."""

    agent: "Agent"
    branch: Branch
    needs: Entries  # for its next turn, as opposed to its older checkpoints
    pages: dict[bytes, Page] = field(default_factory=dict)
    unsaved: bool = False
    replaces: set[str] = field(default_factory=set)  # stored branches to delete with its save


@dataclass
class Lookup:
    """What the catalog knew of a prompt's conversation."""

    digests: Sequence[int] = ()
    resumes: bool = False  # it has had a turn before
    loss: str = ""  # why its stored branch cannot be used, if that is known


@dataclass(eq=False)
class Agent:
    name: Name
    salt: str = ""
    pinned: bool = False
    reason: str = ""
    seen: bool = False  # it has had a turn, even if nothing is left of it
    other_model: bool = False  # its latest stored turn ran on another model
    erasure: str | None = None  # see `catalog.erasure`; None until the catalog has been read
    erased: bool = False  # then nothing more of it is kept
    users: int = 0  # turns in flight
    held: dict[str, Held] = field(default_factory=dict)  # by branch id, latest added last
    latest: Held | None = None
    memory_bytes: int = 0  # kept up as pages come and go, so that listing agents costs little
    pages: collections.Counter[Page] = field(default_factory=collections.Counter)
    _by_digest: dict[int, dict[str, Held]] = field(default_factory=dict)

    def add(self, held: Held) -> None:
        self.held[held.branch.id] = held
        for digest in held.branch.digests:
            self._by_digest.setdefault(digest, {})[held.branch.id] = held
        if not self.latest or held.branch.last_used >= self.latest.branch.last_used:
            self.latest = held

    def remove(self, held: Held) -> None:
        """Forget a branch, or a version of it that `add` has since replaced."""
        id = held.branch.id
        if self.held.get(id) is held:
            del self.held[id]
        for digest in held.branch.digests:
            if self._by_digest.get(digest, {}).get(id) is held:
                del self._by_digest[digest][id]
                if not self._by_digest[digest]:
                    del self._by_digest[digest]
        if self.latest is held:
            self.latest = max(self.held.values(), key=lambda h: h.branch.last_used, default=None)

    def gain(self, held: Held, pages: Mapping[bytes, Page]) -> None:
        held.pages.update(pages)
        self.memory_bytes += bytes_of(page for page in pages.values() if page not in self.pages)
        self.pages.update(pages.values())

    def lose(self, held: Held, keys: Iterable[bytes]) -> list[Page]:
        """Take these pages from a branch, and return them for release."""
        lost = [held.pages.pop(key) for key in keys]
        for page in lost:
            self.pages[page] -= 1
            if not self.pages[page]:
                self.pages.pop(page)
                self.memory_bytes -= page.pool.page_bytes
        return lost

    def texts(self) -> Iterator[Tokens]:
        """Yield the tokens of some of its branches, latest first, to draft from."""
        if self.name.is_default:  # the count of accepted drafts would spell out a stranger's text
            return iter(())
        return (held.branch.tokens for held in itertools.islice(reversed(self.held.values()), 64))

    def shared_messages(self, digests: Sequence[int]) -> int:
        """Count the leading messages of a prompt that some branch has too."""
        return sum(1 for _ in itertools.takewhile(self._by_digest.__contains__, digests))

    def near(self, digests: Sequence[int]) -> list[Branch]:
        """Return the few branches that are worth comparing a prompt with, oldest first."""
        depth = self.shared_messages(digests)
        matching = self._by_digest[digests[depth - 1]] if depth else {}
        found = {
            *itertools.islice(reversed(matching.values()), MATCHING),
            *itertools.islice(reversed(self.held.values()), RECENT),
        }
        return sorted((held.branch for held in found), key=lambda branch: branch.last_used)


def bytes_of(pages: Iterable[Page]) -> int:
    return sum(page.pool.page_bytes for page in pages)
