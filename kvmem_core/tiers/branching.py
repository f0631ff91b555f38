"""Making a branch of what a turn has computed."""

import dataclasses
import math
import time

from kvmem_core.cache.branch import Branch, continued
from kvmem_core.cache.keys import common_length
from kvmem_core.cache.messages import Messages
from kvmem_core.cache.spec import CacheSpec
from kvmem_core.tiers.agent import ResidentBranch
from kvmem_core.tiers.turn import Turn


def branch_of(
    turn: Turn, stem: int, messages: Messages, guesses: list[Branch], spec: CacheSpec, tag: str
) -> tuple[ResidentBranch, list[Branch]]:
    """Return the turn's branch, and those that it replaces."""
    agent = turn.agent
    tokens = turn.chain.tokens[: turn.sequence.length].copy()
    near = agent.near(turn.lookup.digests)
    replaced = continued(near, tokens)
    checkpoints = _checkpoints(turn, near + guesses)
    entries = needs = turn.chain.entries(spec, len(tokens))
    for position in checkpoints:
        entries = entries | turn.chain.entries(spec, position)
    branch = Branch(
        name=agent.name,
        tag=tag,
        salt=turn.lookup.salt,
        tokens=tokens,
        stem=min(stem, len(tokens)),
        checkpoints=checkpoints,
        entries=entries,
        messages=messages,
        rendering=turn.rendering,
        last_used=_time_of(turn),
        resumed=turn.lookup.resumes or any(branch.resumed for branch in replaced),
        fences=turn.fences,
    )
    if replaced:
        branch = dataclasses.replace(branch, id=replaced[0].id)
    return ResidentBranch(agent, branch, turn.chain, needs), replaced


def _time_of(turn: Turn) -> float:
    """The time is also a version, so it rises even for an idle prefill, or if the clock is set."""
    if not (latest := turn.agent.latest):
        return time.time()
    just_after = math.nextafter(latest.branch.last_used, math.inf)
    return just_after if turn.background else max(just_after, time.time())


def _checkpoints(turn: Turn, branches: list[Branch]) -> tuple[int, ...]:
    """Return the latest checkpoint, new or inherited, at or before each one that was wanted."""
    known = set(turn.sequence.checkpoints)
    for branch in branches:
        common = common_length(branch.tokens, turn.chain.tokens)
        known.update(position for position in branch.checkpoints if position <= common)
    wanted = (min(position, turn.sequence.length) for position in turn.checkpoints)
    latest = {max((p for p in known if p <= limit), default=0) for limit in wanted}
    return tuple(sorted(latest - {0}))
