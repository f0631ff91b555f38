"""A real model's caches, from one process to the next."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import parcels

PAGE = 64


def test_a_second_run_reuses_each_briefing(smol, tmp_path):
    command = [sys.executable, Path(__file__).with_name("briefed_crew.py"), smol, tmp_path]
    runs = [subprocess.check_output(command, text=True).splitlines()[-1] for _ in range(2)]
    print(*runs, sep="\n")
    (cold, stored), (warm, stored_after) = map(json.loads, runs)
    assert stored == stored_after == ["crewai/Researcher", "crewai/Writer"]
    for role in ("Researcher", "Writer"):
        assert cold[role]["prompt_tokens"] > 1100
        assert cold[role]["cached_prompt_tokens"] < PAGE
        assert warm[role]["cached_prompt_tokens"] >= warm[role]["prompt_tokens"] - PAGE


@pytest.mark.slow
def test_an_agent_chains_two_tools_and_resumes_in_a_new_process(granite, tmp_path):
    _, second = parcels.run_twice("tests.crewai.parcel_agent", granite, tmp_path)
    prompt, reused = second["turns"][0]
    assert reused > 0.9 * prompt
