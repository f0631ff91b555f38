"""`kvmem bench`, on a model small enough to take seconds."""

import os
import re
import subprocess
import sys

import pytest

from kvmem_core.bench.report import compared
from kvmem_core.bench.speed import lengths


@pytest.mark.slow
def test_it_prints_a_table_to_paste_and_leaves_nothing(tiny, tmp_path):
    model = tiny(max_position_embeddings=512)
    cache, shared = tmp_path / "cache", tmp_path / "shared"
    environment = os.environ | {
        "KVMEM_CACHE_DIR": str(cache),
        "KVMEM_REMOTE_CACHE": shared.as_uri(),
    }
    command = [sys.executable, "-m", "kvmem", "bench", model, "--kernels", "portable"]
    run = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert run.returncode == 0, run.stderr
    assert "Kernels: portable" in run.stdout
    rows = [r"\d+ cold", "from memory", "from page cache", r"New process.* resumed"]
    for row in [*rows, r"Decode, 1x\d+", r"Decode, 8x\d+"]:
        assert re.search(rf"^\| .*{row}, [^|]+\| \d[^|]* \| \d[^|]*× \|$", run.stdout, re.M), row
    assert not list(cache.iterdir())
    assert not shared.exists()


def test_a_gain_is_above_one_for_a_shorter_time_and_for_a_higher_rate():
    ours = {"First token, ms": [10, 20, 90], "Decode, tokens/s": [300]}
    theirs = {"First token, ms": [40], "Decode, tokens/s": [100]}
    assert compared({"kvmem": ours, "peer": theirs}) == [
        {"": "First token, ms", "kvmem": "20 (10 to 90)", "peer": "40: 2.00×"},
        {"": "Decode, tokens/s", "kvmem": "300", "peer": "100: 3.00×"},
    ]


def test_batches():
    assert lengths("3x64:sampled") == [64] * 3
    assert lengths("100..300") == [100, 200, 300]
