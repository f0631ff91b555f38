"""Saying where and why a prompt's reuse ended, without quoting the conversation.

Strangers may share a default id. Under one, a prompt is compared only with a conversation that
its caller has sent whole, and anything else is counted in whole pages.
"""

import os
from typing import NamedTuple

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import common_length
from kvmem_core.cache.messages import (
    Message,
    Messages,
    calls_of,
    find_reply,
    images_of,
    options_of,
    stable_messages,
    text_of,
)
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
_NEW_DATE = "the date changed, which this model's template prints (template_date fixes it)"
_NEW_MODEL = "the model changed (its weights, adapter, tokenizer or kv_bits) since the last turn"
_FORESEEN = "the prompt was foreseen, and prefilled while the agent was idle"


class _Cause(NamedTuple):
    text: str
    had: int = 0  # how far into this prompt the agent's cache had once reached
    match: Match = "diverge"


def may_compare(turn: Turn, branch: Branch) -> bool:
    """Whether the caller may learn where its prompt parts from this branch."""
    if not turn.name.is_default:
        return True
    return len(turn.messages) >= _asked(branch) and not _first_change(branch, turn)


def reported_tokens(turn: Turn, branches: list[Branch], hit: Hit) -> int:
    """Return the count of reused tokens. `branches` are those that it may be compared with."""
    if branches or not turn.name.is_default:
        return hit.position
    system_end = min(turn.checkpoints, default=0)
    whole_pages = hit.position - hit.position % PAGE
    return max(whole_pages, system_end) if system_end <= hit.position else whole_pages


def cache_info(
    spec: CacheSpec, turn: Turn, branches: list[Branch], hit: Hit, from_disk: bool
) -> CacheInfo:
    """Describe what an admitted turn reuses. `branches` are its agent's nearest, oldest first."""
    length = len(turn.prompt.tokens)
    reused = turn.cached_tokens
    cause = _cause(spec, turn, branches)
    reason = f"Reused {reused} of {length} tokens" if reused else "Nothing was reused"
    reason += f": {cause.text}."
    if turn.rendering.get("moved"):
        reason += " The system prompt's volatile text was moved to the last message."
    if turn.fetch_problem:
        reason += f" {turn.fetch_problem}"
    source: Source = "memory" if reused else "none"
    if not turn.fetched.isdisjoint(hit.entries):
        source = "remote"
    elif from_disk and reused:
        source = "disk"
    lost = max(0, min(cause.had, length - 1) - reused)
    return CacheInfo(turn.name.agent, source, cause.match if reused else "miss", reason, lost)


def _cause(spec: CacheSpec, turn: Turn, branches: list[Branch]) -> _Cause:
    lookup = turn.lookup
    length = len(turn.prompt.tokens)
    reused = turn.cached_tokens
    best = _best(turn, [branch for branch in branches if branch.salt == lookup.salt])
    common = common_length(best.tokens, turn.prompt.tokens) if best else 0
    continues = best is not None and common >= best.stem
    had = len(best.tokens) if best else length if turn.agent.seen else 0
    if lookup.load_failure:
        return _Cause(lookup.load_failure, had)
    if lookup.foreseen:
        return _Cause(_FORESEEN, match="extend")
    later_replies = best and _has_reply(turn.messages[len(best.messages) :])
    if lookup.other_model and (not continues or later_replies):
        return _Cause(_NEW_MODEL, length if later_replies else had)
    unaffected = continues and lookup.loss != DROPPED and reused > common - PAGE
    if lookup.loss and not unaffected:
        return _Cause(lookup.loss, length)
    if best:
        return _comparison(spec, turn, best, common)
    if turn.name.is_default:
        return _Cause(_STRANGER)
    if branches:
        return _Cause("share_prefixes changed since the last turn", had)
    text = "its cache was evicted" if turn.agent.seen else "this is the agent's first turn"
    if reused:
        text += ", and the reused prefix was stored by another agent"
    return _Cause(text, had, "exact" if reused == length - 1 else "diverge")


def _best(turn: Turn, branches: list[Branch]) -> Branch | None:
    """Choose the branch of the same conversation, or else the one with the longest prefix."""
    common = {branch: common_length(branch.tokens, turn.prompt.tokens) for branch in branches}
    best = max(reversed(branches), key=common.__getitem__, default=None)
    origin = turn.lookup.origin
    if not best or origin is None or origin not in common:
        return best
    # A retry continues a branch that is further on than the turn which it follows.
    is_retry = common[best] >= best.stem and len(best.messages) >= len(origin.messages)
    return best if is_retry else origin


def _comparison(spec: CacheSpec, turn: Turn, best: Branch, common: int) -> _Cause:
    length = len(turn.prompt.tokens)
    reused = turn.cached_tokens
    had = len(best.tokens)
    shared = min(common, length - 1)
    expected = shared  # where the branch should let it resume
    if not spec.rewinds:
        expected = max((p for p in (*best.checkpoints, had) if p <= shared), default=0)
    same_options = options_of(best.rendering) == options_of(turn.rendering)
    if reused < expected - expected % PAGE:
        text = "the rest was evicted from the cache" if reused else "its cache was evicted"
        cause = _Cause(text, had)
    elif common == length:
        cause = _Cause("the whole prompt was seen before", had, "exact")
    elif common == had or (common >= best.stem and not _first_change(best, turn)):
        cause = _Cause("the prompt extends the stored conversation", had, "extend")
    elif same_options and _opens_another(turn, best):
        cause = _Cause(f"it starts another conversation ({_difference(turn, best, common)})")
    else:
        cause = _Cause(_difference(turn, best, common), min(had, _history_tokens(turn, best)))
    if expected <= reused <= shared - PAGE:
        return cause._replace(text=f"{cause.text}; this model can resume only at a checkpoint")
    return cause


def _opens_another(turn: Turn, branch: Branch) -> bool:
    if [message["role"] for message in turn.messages] != ["system", "user"]:
        return False
    system, question = stable_messages(turn.messages, turn.rendering)
    stored = branch.stable_messages
    return system == stored[0] and question not in stored[1:2]


def _history_tokens(turn: Turn, branch: Branch) -> int:
    """Estimate the prompt's tokens up to the branch's reply, if older text has been cut."""
    length = len(turn.prompt.tokens)
    reply = find_reply(branch.messages, turn.messages)
    if reply is None:
        return length
    new = sum(len(text_of(message)) for message in turn.messages[reply + 1 :])
    everything = sum(len(text_of(message)) for message in turn.messages)
    return length - length * new // max(1, everything)


def _difference(turn: Turn, branch: Branch, common: int) -> str:
    old = options_of(branch.rendering)
    new = options_of(turn.rendering)
    causes = [f"{name} changed" for name in sorted(old | new) if old.get(name) != new.get(name)]
    if not causes and branch.rendering.get("today") != turn.rendering.get("today"):
        causes.append(_NEW_DATE)
    reply = find_reply(branch.messages, turn.messages)
    if change := _first_change(branch, turn):
        if reply is not None and (dropped := len(branch.messages) - 1 - reply) > 0:
            change += f", since the history has lost {dropped} of its earlier messages"
        causes.append(change)
    elif len(turn.messages) < _asked(branch):
        causes.append(f"the stored conversation goes on after messages[{len(turn.messages) - 1}]")
    template = f"the chat template now renders the same messages differently, from token {common}"
    return ", and ".join(causes) or template


def _first_change(branch: Branch, turn: Turn) -> str | None:
    """Describe the first message that both have, and that differs apart from volatile text."""
    pairs = zip(
        branch.stable_messages, stable_messages(turn.messages, turn.rendering), strict=False
    )
    for index, (before, after) in enumerate(pairs):
        if before != after and (change := _change(before, after)):
            return f"messages[{index}] ({after['role']}) {change}"
    return None


def _change(before: Message, after: Message) -> str | None:
    texts = [text_of(before), text_of(after)]
    if before["role"] != after["role"]:
        return "had another role before"
    if images_of(before) != images_of(after):
        return "has other images"
    if texts[0] != texts[1]:
        common = os.path.commonprefix(texts)  # noqa: RUF071  by characters, on purpose
        return f"differs at character {len(common)}"
    if before.get("name") != after.get("name"):
        return "has another speaker's name"
    if calls_of(before) != calls_of(after):
        return "has other tool calls"
    return None


def _asked(branch: Branch) -> int:
    """Count a branch's messages before its reply."""
    replied = branch.messages[-1]["role"] == "assistant"
    return len(branch.messages) - 1 if replied else len(branch.messages)


def _has_reply(messages: Messages) -> bool:
    return any(message["role"] == "assistant" for message in messages)
