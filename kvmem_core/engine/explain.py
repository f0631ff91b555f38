"""Saying where and why a prompt's reuse ended, without quoting the conversation."""

import os
from typing import Any

from kvmem_core.cache.branch import Branch
from kvmem_core.cache.keys import Tokens, common_length
from kvmem_core.cache.spec import PAGE, CacheSpec
from kvmem_core.engine.residents import Agent
from kvmem_core.types import Match


def explain(
    spec: CacheSpec,
    agent: Agent,
    tokens: Tokens,
    messages: list[dict[str, Any]],
    rendering: dict[str, Any],
    reused: int,
    damaged: bool,
) -> tuple[Match, str]:
    branches = [branch for branch in reversed(agent.branches) if branch.salt == agent.salt]
    best = max(branches, key=lambda b: common_length(b.tokens, tokens), default=None)
    common = common_length(best.tokens, tokens) if best else 0
    # Where the branch should have let the prompt resume.
    expected = min(common, len(tokens) - 1)
    if best and not spec.rewinds:
        places = (*best.checkpoints, len(best.tokens))
        expected = max((place for place in places if place <= expected), default=0)

    match: Match = "diverge"
    if damaged:
        cause = "a cache file was damaged"
    elif agent.other_model and (not best or common < best.stem or best.messages != messages[:-1]):
        cause = "the model changed (its weights, adapter, tokenizer or kv_bits) since the last turn"
    elif not best and agent.branches:
        cause = "share_prefixes changed since the last turn"
    elif not best:
        cause = "its cache was evicted" if agent.seen else "this is the agent's first turn"
        if reused:
            match = "exact" if reused == len(tokens) - 1 else "diverge"
            cause += ", and the reused prefix was stored by another agent"
    elif reused < expected - expected % PAGE:
        cause = "the rest was evicted from the cache" if reused else "its cache was evicted"
    elif common == len(tokens):
        match, cause = "exact", "the whole prompt was seen before"
    elif common == len(best.tokens) or (common >= best.stem and _extends(messages, best)):
        match, cause = "extend", "the prompt extends the stored conversation"
    else:
        cause = _difference(best, messages, rendering, common)
    if best and reused <= min(common, len(tokens) - 1) - PAGE and reused >= expected:
        cause += "; this model can resume only at a checkpoint"
    if not reused:
        return "miss", f"Nothing was reused: {cause}."
    return match, f"Reused {reused} of {len(tokens)} tokens: {cause}."


def _extends(messages: list[dict[str, Any]], branch: Branch) -> bool:
    return _first_change(branch.messages, messages) is None


def _first_change(old: list[dict[str, Any]], new: list[dict[str, Any]]) -> str | None:
    for index, (before, after) in enumerate(zip(old, new, strict=False)):
        where = f"messages[{index}] ({after['role']})"
        if before["role"] != after["role"]:
            return f"{where} had another role before"
        texts = [str(message.get("content") or "") for message in (before, after)]
        if texts[0] != texts[1]:
            same = len(os.path.commonprefix(texts))  # noqa: RUF071  by characters, on purpose
            return f"{where} differs at character {same}"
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
