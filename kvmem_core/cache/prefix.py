"""Finding the longest prefix of a prompt whose cache can be put together."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import STATE, Chain, Entries, common_length, has_image, key_of
from kvmem_core.cache.spec import PAGE, CacheSpec


@dataclass(frozen=True)
class Hit:
    """`entries` may hold a last page that goes on past `position` with other tokens."""

    position: int = 0
    entries: Entries = field(default_factory=dict)


def longest_prefix(
    spec: CacheSpec,
    chain: Chain,
    limit: int,
    branches: Collection[Branch],
    checkpoints: Iterable[int],
    available: Callable[[list[bytes]], Collection[bytes]],
) -> Hit:
    """Return the furthest place to resume, at most `limit` tokens in.

    Any agent's pages are found by their ids. The agent's own `branches` and this prompt's
    `checkpoints` only suggest more places to look, so the work does not grow with the agents.
    """
    parts = range(len(spec.groups))
    reach = len(chain) // PAGE  # becomes the count of leading pages that full attention has
    tables = [chain.page_keys(part, 0, reach) for part in parts]
    found = set(available([key for keys in tables for key in keys]))
    for group, keys in zip(spec.groups, tables, strict=True):
        if not group.window:
            reach = next((page for page in range(reach) if keys[page] not in found), reach)

    # Each candidate is a position, and what it needs beyond the full pages before it.
    candidates: list[tuple[int, Entries]] = []
    for position, last_id, end in _places(spec, chain, limit, reach, branches, checkpoints):
        if 0 < position < (reach + 1) * PAGE:
            needs = [*parts] if position % PAGE else []
            needs += [STATE] if spec.state else []
            candidates.append((position, {key_of(last_id, part): end for part in needs}))
    found.update(available([key for _, needs in candidates for key in needs]))

    for position, rest in sorted(candidates, key=lambda candidate: -candidate[0]):
        if rest.keys() <= found:
            pages = chain.full_pages(spec, position)
            if pages.keys() <= found:
                return Hit(position, pages | rest)
    return Hit()


def _places(
    spec: CacheSpec,
    chain: Chain,
    limit: int,
    reach: int,
    branches: Collection[Branch],
    checkpoints: Iterable[int],
) -> Iterator[tuple[int, bytes, int]]:
    """Yields a position, and the id and the end of the stored prefix that would serve it."""
    # A model that rewinds can resume at any page, so only the last one is worth trying.
    first = min(reach, limit // PAGE) if spec.rewinds else 1
    ends = {
        *range(first * PAGE, reach * PAGE + 1, PAGE),
        *range(reach * PAGE, (reach + 1) * PAGE),
        *checkpoints,
    }
    for branch in branches:
        ends.update(branch.checkpoints)
        # An exact page can serve a prompt that diverges inside it. A packed page or a state cannot.
        position = min(common_length(branch.tokens, chain.tokens), limit, len(chain) - 1)
        page = position // PAGE
        end = min(len(branch.tokens), (page + 1) * PAGE)
        tokens = branch.tokens[page * PAGE : end]
        if not spec.state and (end % PAGE or not spec.groups[0].is_packed(page, has_image(tokens))):
            yield position, chain.id_after(page, tokens), end
    for end in sorted(ends):
        if end <= limit:
            yield end, chain.id_at(end), end
