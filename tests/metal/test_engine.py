"""The whole engine on the metal backend, and the trial that decides whether it is used."""

import functools
import json
import shutil
import subprocess
import sys

import mlx.core as mx
import pytest

from kvmem import Engine
from kvmem_core.backends.metal import attention
from kvmem_core.backends.portable import tuning
from kvmem_core.backends.portable.group import METHODS
from kvmem_core.backends.portable.pools import Queries
from kvmem_core.cache.spec import GroupSpec
from tests.helpers import ROOT, follow_up, inside, together
from tests.tiny import ask, conversation, text

MESSAGES = conversation(text(150), "hello")
SMALL = {"dtype": "bfloat16", "num_key_value_heads": 1, "num_attention_heads": 2}
SKIPS_EXACT_PAGES = "seen[j] = behind >= 0", "seen[j] = slot >= 0 && behind >= 0"


@pytest.fixture
def speed(metal, monkeypatch):
    """Seconds for the trial to find, since a clock would decide by the machine's load."""
    seconds = {"fused": [1.0, 1.0], "portable": [2.0, 2.0]}

    def timed(spec, form, method, lengths):
        kind = "portable" if method in METHODS.values() else "fused"
        return seconds[kind][len(lengths) > 1]

    monkeypatch.setattr(tuning, "time_decode", timed)
    return seconds


@pytest.fixture
def launches(monkeypatch):
    """Gains an item for each layer that the fused kernels serve."""
    calls, call = [], attention.FusedAttention.__call__
    counted = lambda *args: calls.append(None) or call(*args)  # noqa: E731
    monkeypatch.setattr(attention.FusedAttention, "__call__", counted)
    return calls


@pytest.fixture
def start(tiny, stock, speed, launches):
    """`start()` checks one reply, and gives the verdict and whether the fused kernels made it."""

    def run(**options):
        with Engine(tiny(**SMALL), disk_budget=0, **options) as engine:
            launches.clear()
            assert stock(tiny(**SMALL)).error(MESSAGES, ask(engine, MESSAGES)) < 0.1
            (found,) = inside(engine, lambda core: core.model.backend.verdicts())
        return found, bool(launches)

    return run


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    "architecture, bits",
    [("llama", 4), pytest.param("gpt_oss", 8, marks=pytest.mark.slow)],
)
def test_a_batch_and_a_restart_give_stock_logits(
    tiny, stock, speed, launches, tmp_path, architecture, bits
):
    # MLX's CPU build multiplies 16-bit experts only if they are quantized.
    folder = tiny(architecture, bits=8 if architecture == "gpt_oss" else None, **SMALL)
    prompts = {"a": MESSAGES, "b": conversation("", "hi"), "c": conversation(text(70, 1), "so")}
    for source in ("none", "disk"):
        with Engine(folder, cache_dir=tmp_path / "cache", kv_bits=bits) as engine:
            launches.clear()
            calls = [functools.partial(ask, engine, m, agent=a) for a, m in prompts.items()]
            replies = dict(zip(prompts, together(engine, calls), strict=True))
        assert launches and replies["a"].cache.source == source
        for agent, reply in replies.items():
            assert stock(folder).error(prompts[agent], reply) < 0.1
            prompts[agent] = follow_up(prompts[agent], reply, "and?")


@pytest.mark.parametrize(
    "change, cause",
    [(SKIPS_EXACT_PAGES, "off by"), (("const int mine", "const int mine mine"), "failed")],
    ids=["a wrong kernel", "one that does not compile"],
)
@pytest.mark.parametrize("kernels", [None, pytest.param("metal", marks=pytest.mark.slow)])
def test_a_broken_kernel_falls_back(start, plant, caplog, change, cause, kernels):
    plant(*change)
    found, fused = start(kernels=kernels)
    assert not fused and cause in found.problem
    (line,) = warnings(caplog)
    assert "uses the portable pass" in line and "\n" not in line


@pytest.mark.slow
def test_a_slower_kernel_is_left_unless_it_is_asked_for(start, speed):
    speed["fused"] = [4.0, 4.0]
    found, fused = start()
    assert (found.problem, fused) == ("they were slower", False)
    assert start(kernels="metal")[1]


@pytest.fixture
def decide(speed, monkeypatch):
    """`decide()` gives the verdict between dequantizing and a kernel that is taken to be right."""
    monkeypatch.setattr(tuning, "_check", lambda *_: None)
    candidates = tuning.Candidates({"dequantize": METHODS["dequantize"]}, {"metal": object()})
    shape = GroupSpec(1, 1, 16, 16, "bfloat16", 4), Queries(1, mx.bfloat16)
    return functools.partial(tuning.decide, *shape, candidates, insist=False)


@pytest.mark.parametrize(
    "seconds, alone, batch",
    [
        ([2.02, 0.77], "metal", "metal"),
        ([3.0, 1.0], "dequantize", "metal"),
        ([1.0, 4.0], "metal", "dequantize"),
    ],
)
def test_one_agent_and_a_batch_each_get_their_faster_method(decide, speed, seconds, alone, batch):
    speed["fused"] = seconds
    verdict = decide()
    assert (verdict.alone, verdict.choice, verdict.problem) == (alone, batch, None)


@pytest.mark.parametrize(
    "error, remembered",
    [
        (RuntimeError("[METAL] Command buffer execution failed: Insufficient Memory"), False),
        (RuntimeError("[metal::Device] Unable to build metal library from source"), True),
        (FloatingPointError("attention over packed pages is off by 40%"), True),
    ],
)
def test_only_a_failure_that_would_recur_is_remembered(decide, monkeypatch, error, remembered):
    def check(spec, form, method):
        if method not in METHODS.values():
            raise error

    with monkeypatch.context() as patch:
        patch.setattr(tuning, "_check", check)
        assert "failed their trial" in decide().problem
    assert decide().choice == ("dequantize" if remembered else "metal")


def test_heads_that_the_kernels_do_not_cover_are_named(tiny, speed):
    with Engine(tiny(head_dim=512, **SMALL), disk_budget=0, kv_bits=16) as engine:
        (line,) = inside(engine, lambda core: core.model.slow_paths())
    assert line.startswith("2 x attention (heads of 512): MLX's own")


@pytest.mark.slow
def test_a_verdict_lasts_until_the_machine_or_the_kernel_changes(start, speed, monkeypatch):
    first, fused = start()
    speed["fused"] = [4.0, 4.0]
    assert fused and start() == (first, True)
    monkeypatch.setattr(tuning, "_check", lambda *_: None)
    files = {first.file}
    changed = attention.sources()._replace(merge=attention.sources().merge + "\n")
    for owner, name, value in [
        (tuning.device, "chip", lambda: "Apple M9"),
        (tuning.platform, "platform", lambda: "macOS-99"),
        (mx, "__version__", "9"),
        (attention, "sources", lambda: changed),
    ]:
        monkeypatch.setattr(owner, name, value)
        found, fused = start()
        assert not fused and found.file not in files
        files.add(found.file)


@pytest.mark.slow
def test_a_damaged_or_unwritable_record_costs_only_the_trial(start, monkeypatch):
    monkeypatch.setattr(tuning, "_check", lambda *_: None)
    found, _ = start()
    with open(found.file, "wb") as file:
        file.write(b'{"choice": \xff')
    assert start() == (found, True)
    shutil.rmtree(tuning.folder())
    tuning.folder().write_text("a file in the folder's place")
    assert start()[1]


TRIAL = """
import os, pathlib, sys, threading
import mlx.core as mx
from kvmem_core.backends.portable import tuning
from kvmem_core.backends.portable.group import METHODS, GroupSpec, Queries

tuning.folder = lambda: pathlib.Path(sys.argv[1])
begun = threading.Event()
ends = {"dies": lambda *_: os._exit(9), "hangs": lambda *_: (begun.set(), threading.Event().wait())}
candidates = tuning.Candidates({}, {"metal": ends.get(sys.argv[2], METHODS["dequantize"])})
shape = GroupSpec(1, 1, 16, 16, "bfloat16", 4), Queries(1, mx.bfloat16)

def decide():
    print(tuning.decide(*shape, candidates, insist=False).problem, flush=True)
    begun.set()

threading.Thread(target=decide, daemon=True).start()
begun.wait()
"""


@pytest.mark.slow
@pytest.mark.parametrize("end, problem", [("dies", "a process died"), ("hangs", "None")])
def test_a_death_in_the_trial_is_remembered_and_an_interruption_is_not(tmp_path, end, problem):
    for kernel in (end, "works"):
        command = [sys.executable, "-c", TRIAL, tmp_path, kernel]
        output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert output.startswith(problem)


@pytest.mark.slow
def test_doctor_shows_the_verdict(tiny, speed):
    from click.testing import CliRunner

    from kvmem_core.cli import main

    speed["fused"] = [4.0, 4.0]
    command = ["doctor", tiny(**SMALL), "--tokens", "256"]
    assert "they were slower" in CliRunner().invoke(main, command).stdout
    found = json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)
    assert found["trials"][0]["problem"] == "they were slower"
