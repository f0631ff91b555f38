import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import parcels
from tests.langchain.helpers import PAGE

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"


def run(script, *arguments, **variables):
    command = [sys.executable, script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_second_process_resumes_each_agent_from_disk(smol, tmp_path):
    first, second = (
        json.loads(run(HERE / "briefed_graph.py", smol, tmp_path, question))
        for question in ("Which well is best?", "How much does well 3 yield?")
    )
    ids = ["langchain/researcher", "langchain/critic"]
    for result in (first, second):
        assert [turn["agent"] for turn in result["turns"]] == ids
        assert sorted(result["stored"]) == sorted(ids)
    for cold, resumed in zip(first["turns"], second["turns"], strict=True):
        assert cold["briefing"] >= 1000 and cold["reused"] < PAGE
        assert resumed["source"] == "disk"
        assert resumed["reused"] >= resumed["briefing"] - PAGE


@pytest.mark.parametrize(
    ("script", "agents"),
    [
        ("langgraph_support.py", {"clerk@ticket-1", "triage@ticket-1"}),
        ("prisoners_dilemma.py", {"prisoner_a", "prisoner_b"}),
    ],
)
def test_the_examples_run_and_reuse_their_agents_caches(tiny, tmp_path, script, agents):
    output = run(EXAMPLES / script, tiny(), KVMEM_CACHE_DIR=str(tmp_path))
    last_turns = dict(re.findall(r"\[langchain/(\S+) reused (\d+) of", output))
    assert last_turns.keys() == agents
    assert all(int(reused) > PAGE for reused in last_turns.values())


@pytest.mark.slow
def test_an_agent_chains_two_tools_and_resumes_in_a_new_process(granite, tmp_path):
    first, second = parcels.run_twice("tests.langchain.parcel_agent", granite, tmp_path)
    prompt, reused = second["turns"][0]
    assert reused >= first["turns"][-1][0] and reused > 0.9 * prompt
