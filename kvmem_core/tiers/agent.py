"""An agent as memory knows it: some of its branches, and their pages."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kvmem_core.cache.branch import MATCHING, RECENT, Branch
from kvmem_core.cache.keys import Chain, Entries, Tokens
from kvmem_core.cache.naming import Name
from kvmem_core.cache.pool import Page

_DRAFT_SOURCES = 64


@dataclass(eq=False)
class ResidentBranch:
    """A branch, and one reference to each of its pages that is in memory."""

    agent: "ResidentAgent"
    branch: Branch
    chain: Chain  # it may go on past the branch's tokens
    needs: Entries  # the pages of its next turn, without those of its older checkpoints
    pages: dict[bytes, Page] = field(default_factory=dict)
    superseded: bool = False  # its conversation went on with an edited history

    @property
    def id(self) -> str:
        return self.branch.id


@dataclass(eq=False)
class ResidentAgent:
    """Only `Residents` changes it."""

    name: Name
    own_salt: str = ""  # from an import or a fork; it overrides `share_prefixes`
    pinned: bool = False
    reason: str = ""  # of its last turn
    seen: bool = False  # it has had a turn, even if nothing is left of it
    epoch: int | None = None  # when the store last erased it; None until the store has been read
    erased: bool = False  # then nothing more of it is kept
    open_turns: int = 0
    branches: dict[str, ResidentBranch] = field(default_factory=dict)  # in the order of adding
    latest: ResidentBranch | None = None
    memory_bytes: int = 0  # updated as pages come and go, so that listing agents costs little
    pages: collections.Counter[Page] = field(default_factory=collections.Counter)
    _by_digest: dict[int, dict[str, ResidentBranch]] = field(default_factory=dict)

    def add(self, resident: ResidentBranch) -> None:
        self.branches.pop(resident.id, None)
        self.branches[resident.id] = resident
        for digest in resident.branch.digests:
            self._by_digest.setdefault(digest, {})[resident.id] = resident
        if not self.latest or resident.branch.last_used >= self.latest.branch.last_used:
            self.latest = resident

    def has(self, resident: ResidentBranch) -> bool:
        """False once it has been removed, or a later turn has taken its id."""
        return self.branches.get(resident.id) is resident

    def remove(self, resident: ResidentBranch) -> None:
        if self.has(resident):
            del self.branches[resident.id]
        for digest in resident.branch.digests:
            sharing = self._by_digest.get(digest, {})
            if sharing.get(resident.id) is resident:
                del sharing[resident.id]
                if not sharing:
                    del self._by_digest[digest]
        if self.latest is resident:
            others = self.branches.values()
            self.latest = max(others, key=lambda other: other.branch.last_used, default=None)

    def gain(self, resident: ResidentBranch, pages: Mapping[bytes, Page]) -> None:
        resident.pages.update(pages)
        self.memory_bytes += bytes_of(page for page in pages.values() if page not in self.pages)
        self.pages.update(pages.values())

    def lose(self, resident: ResidentBranch, keys: Iterable[bytes]) -> list[Page]:
        """Take these pages from a branch, and return them for release."""
        lost = [resident.pages.pop(key) for key in keys]
        for page in lost:
            self.pages[page] -= 1
            if not self.pages[page]:
                self.pages.pop(page)
                self.memory_bytes -= page.pool.page_bytes
        return lost

    def texts(self) -> Iterator[Tokens]:
        """Yield the tokens of its latest branches, to draft from."""
        if self.name.is_default:  # the count of accepted drafts would spell out a stranger's text
            return iter(())
        latest = itertools.islice(reversed(self.branches.values()), _DRAFT_SOURCES)
        return (resident.branch.tokens for resident in latest)

    def shared_messages(self, digests: Sequence[int]) -> int:
        """Count the leading messages of a prompt that some branch has too."""
        return sum(1 for _ in itertools.takewhile(self._by_digest.__contains__, digests))

    def near(self, digests: Sequence[int]) -> list[Branch]:
        """Return the few branches that are worth comparing a prompt with, oldest first."""
        depth = self.shared_messages(digests)
        matching = self._by_digest[digests[depth - 1]] if depth else {}
        found = {
            *itertools.islice(reversed(matching.values()), MATCHING),
            *itertools.islice(reversed(self.branches.values()), RECENT),
        }
        return sorted((resident.branch for resident in found), key=lambda b: b.last_used)


def bytes_of(pages: Iterable[Page]) -> int:
    return sum(page.pool.page_bytes for page in pages)
