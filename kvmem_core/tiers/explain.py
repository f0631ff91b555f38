"""Saying where and why a prompt's reuse ended, without quoting the conversation."""

import os
from typing import Any

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import common_length
from kvmem_core.cache.prefix import Hit
from kvmem_core.cache.spec import PAGE, CacheSpec
from kvmem_core.tiers.turn import Turn
from kvmem_core.types import CacheInfo, Match, Source

DAMAGED = "a cache file was damaged"
UNREADABLE = "the cache folder could not be read just now"
DROPPED = "its stored conversation was dropped (evicted to keep within disk_budget)"
_STRANGER = (
    "this is a conversation's first turn, or its text has changed "
    "(only an agent with an id is told where)"
)


def cache_info(
    spec: CacheSpec, turn: Turn, branches: list[Branch], hit: Hit, from_disk: bool
) -> CacheInfo:
    """Describe what an admitted turn reuses. `branches` are its agent's nearest, oldest first."""
    tokens, reused = turn.prompt.tokens, turn.cached_tokens
    own = [branch for branch in reversed(branches) if branch.salt == turn.lookup.salt]
    if turn.agent.name.is_default:
        own = [branch for branch in own if is_own(turn, branch)]
    best = max(own, key=lambda branch: common_length(branch.tokens, tokens), default=None)
    match, cause, had = _cause(spec, turn, best, bool(branches), reused)
    reason = f"Reused {reused} of {len(tokens)} tokens" if reused else "Nothing was reused"
    reason += f": {cause}."
    if turn.fetch_problem:
        reason += f" {turn.fetch_problem}"
    source: Source = "disk" if from_disk else "memory" if reused else "none"
    if not turn.fetched.isdisjoint(hit.entries):
        source = "remote"
    lost = max(0, min(had, len(tokens) - 1) - reused)
    return CacheInfo(turn.agent.name.agent, source, match if reused else "miss", reason, lost)


def is_own(turn: Turn, branch: Branch) -> bool:
    """Whether the caller has shown that it knows a branch's text, by sending it unchanged."""
    has_prompt = common_length(branch.tokens, turn.prompt.tokens) >= branch.stem
    return has_prompt and _extends(turn.messages, branch)


def reported_tokens(turn: Turn, branches: list[Branch], hit: Hit) -> int:
    """Return the count of reused tokens. Of a stranger's text, only whole pages are counted."""
    if not turn.agent.name.is_default or any(is_own(turn, branch) for branch in branches):
        return hit.position
    system_end = min(turn.checkpoints, default=0)
    return max(hit.position - hit.position % PAGE, system_end if system_end <= hit.position else 0)


def _cause(
    spec: CacheSpec, turn: Turn, best: Branch | None, has_branches: bool, reused: int
) -> tuple[Match, str, int]:
    """Return the kind of match, its cause, and how many tokens the agent's cache had reached."""
    agent = turn.agent
    lookup = turn.lookup
    tokens = turn.prompt.tokens
    messages = turn.messages
    common = common_length(best.tokens, tokens) if best else 0
    continues = bool(best and common >= best.stem)
    had = len(best.tokens) if best else len(tokens) * agent.seen
    if lookup.load_failure:
        return "diverge", lookup.load_failure, had
    if lookup.other_model and not (best and continues and best.messages == messages[:-1]):
        what = "its weights, adapter, tokenizer or kv_bits"
        return "diverge", f"the model changed ({what}) since the last turn", had
    if lookup.loss and not (continues and lookup.loss != DROPPED and reused > common - PAGE):
        return "diverge", lookup.loss, len(tokens)
    if not best and agent.name.is_default:
        return "diverge", _STRANGER, 0
    if not best and has_branches:
        return "diverge", "share_prefixes changed since the last turn", had
    if not best:
        cause = "its cache was evicted" if agent.seen else "this is the agent's first turn"
        cause += ", and the reused prefix was stored by another agent" * bool(reused)
        return "exact" if reused == len(tokens) - 1 else "diverge", cause, had
    return _comparison(spec, turn, best, common, reused)


def _comparison(
    spec: CacheSpec, turn: Turn, best: Branch, common: int, reused: int
) -> tuple[Match, str, int]:
    tokens, messages, had = turn.prompt.tokens, turn.messages, len(best.tokens)
    shared = expected = min(common, len(tokens) - 1)  # where the branch should let it resume
    if not spec.rewinds:
        expected = max((p for p in (*best.checkpoints, len(best.tokens)) if p <= shared), default=0)
    match: Match = "diverge"
    if reused < expected - expected % PAGE:
        cause = "the rest was evicted from the cache" if reused else "its cache was evicted"
    elif common == len(tokens):
        match, cause = "exact", "the whole prompt was seen before"
    elif common == len(best.tokens) or (common >= best.stem and _extends(messages, best)):
        match, cause = "extend", "the prompt extends the stored conversation"
    else:
        cause = _difference(best, messages, turn.rendering, common)
        opens = [message["role"] for message in messages] == ["system", "user"]
        if opens and (best.messages[0], best.rendering) == (messages[0], turn.rendering):
            cause, had = f"it starts another conversation ({cause})", reused
    if expected <= reused <= shared - PAGE:
        cause += "; this model can resume only at a checkpoint"
    return match, cause, had


def _common_characters(a: str, b: str) -> int:
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071  by characters, on purpose


def _extends(messages: list[dict[str, Any]], branch: Branch) -> bool:
    return _first_change(branch.messages, messages) is None


def _first_change(old: list[dict[str, Any]], new: list[dict[str, Any]]) -> str | None:
    for index, (before, after) in enumerate(zip(old, new, strict=False)):
        where = f"messages[{index}] ({after['role']})"
        if before["role"] != after["role"]:
            return f"{where} had another role before"
        texts = [str(message.get("content") or "") for message in (before, after)]
        if texts[0] != texts[1]:
            return f"{where} differs at character {_common_characters(*texts)}"
        if before.get("name") != after.get("name"):
            return f"{where} has another speaker's name"
        if _calls(before) != _calls(after):
            return f"{where} has other tool calls"
    return None


def _calls(message: dict[str, Any]) -> list[Any]:
    return [call.get("function") for call in message.get("tool_calls") or ()]


def _difference(
    branch: Branch, messages: list[dict[str, Any]], rendering: dict[str, Any], common: int
) -> str:
    names = sorted({*branch.rendering, *rendering})
    causes = [f"{n} changed" for n in names if branch.rendering.get(n) != rendering.get(n)]
    if change := _first_change(branch.messages, messages):
        causes.append(change)
    elif len(messages) < len(branch.messages):
        causes.append(f"the stored conversation goes on after messages[{len(messages) - 1}]")
    return ", and ".join(causes) or (
        f"the chat template now renders the same messages differently, from token {common}"
    )
