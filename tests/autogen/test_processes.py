"""A real model's caches, from one process to the next."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import parcels

PAGE = 64


def group_chat(*arguments):
    command = [sys.executable, Path(__file__).with_name("group_chat.py"), *map(str, arguments)]
    *turns, stored = map(json.loads, subprocess.check_output(command, text=True).splitlines())
    print([(turn["cache_id"], turn["cached_tokens"], turn["prompt_tokens"]) for turn in turns])
    return turns, stored


def test_a_second_run_reuses_each_briefing(smol, tmp_path):
    first, stored = group_chat(smol, tmp_path, 2, 75, 2)
    second, stored_after = group_chat(smol, tmp_path, 2, 75, 2)
    assert stored == stored_after == ["autogen/critic", "autogen/writer"]
    for cold, warm, name in zip(first, second, ("writer", "critic"), strict=True):
        assert cold["cache_id"] == warm["cache_id"] == f"autogen/{name}"
        assert cold["prompt_tokens"] > 1050
        assert cold["cached_tokens"] < PAGE
        assert warm["cache_source"] == "disk"
        assert warm["cached_tokens"] >= warm["prompt_tokens"] - PAGE


def test_five_agents_prefill_only_what_is_new_also_after_a_restart(smol, tmp_path):
    arguments = (smol, tmp_path / "cache", 5, 5, 20, tmp_path / "state.json")
    first, stored = group_chat(*arguments)
    second, stored_after = group_chat(*arguments)
    assert len(first) == len(second) == 20
    assert len(stored) == 5 and stored == stored_after
    assert {turn["cache_source"] for turn in second[:5]} == {"disk"}
    turns = first + second
    pairs = list(zip(turns, turns[5:], strict=False))
    assert all(before["cache_id"] == after["cache_id"] for before, after in pairs)
    again = [b["prompt_tokens"] + b["completion_tokens"] - a["cached_tokens"] for b, a in pairs]
    print("tokens seen before and computed again:", again)
    assert max(again) <= PAGE


@pytest.mark.slow
def test_an_agent_chains_two_tools_and_resumes_in_a_new_process(granite, tmp_path):
    first, second = parcels.run_twice("tests.autogen.parcel_agent", granite, tmp_path)
    prompt, reused = second["turns"][0]
    assert reused >= first["turns"][-1][0] and reused > 0.9 * prompt
