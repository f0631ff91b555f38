"""A later start skips the probe, unless something that it depends on has changed."""

import os
import shutil
import threading

import pytest

from kvmem import Engine
from kvmem_core.backends import device
from kvmem_core.backends.portable.group import _Pass
from kvmem_core.engine import progress, read_ahead
from kvmem_core.model import model, probe
from tests.helpers import inside
from tests.tiny import ask, conversation, text


@pytest.fixture
def start(tiny, tmp_path, monkeypatch):
    """`start()` opens an engine, and gives how many routes it probed and the one that it took."""
    probed, check = [], probe.Probe.check
    monkeypatch.setattr(probe.Probe, "check", lambda *args: probed.append(1) or check(*args))
    folder = shutil.copytree(tiny(), tmp_path / "model")

    def run(**options):
        probed.clear()
        options = {"kernels": "portable", "kv_bits": 16, **options}
        with Engine(folder, cache_dir=tmp_path / "cache", **options) as engine:
            return len(probed), inside(engine, lambda core: core.model.route)

    return run


def test_a_passed_probe_lasts_until_the_model_the_code_or_the_device_changes(
    start, tmp_path, monkeypatch
):
    probed, route = start()
    assert probed == 1 and start() == (0, route)
    for change in [
        lambda: os.utime(tmp_path / "model" / "model.safetensors", (1, 1)),
        lambda: monkeypatch.setattr(model, "code_hash", lambda: "other kernels"),
        lambda: monkeypatch.setattr(model.mx, "__version__", "9"),
        lambda: monkeypatch.setattr(model.mlx_lm, "__version__", "9"),
        lambda: monkeypatch.setattr(device, "chip", lambda: "another chip"),
    ]:
        change()
        assert start() == (1, route)


def test_a_failed_probe_is_run_again(start, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_Pass, "attend", None)
        assert not start()[1].paged_decode
    assert start()[1].paged_decode


@pytest.mark.parametrize("shown", [True, None])
def test_a_slow_load_is_announced_on_a_terminal(start, monkeypatch, capsys, shown):
    monkeypatch.setattr(progress, "LOAD_DELAY_SECONDS", 0)
    start(progress=shown)
    assert ("Loading the model" in capsys.readouterr().err) == bool(shown)


def test_the_latest_agents_pages_are_read_while_the_model_loads(tiny, tmp_path, monkeypatch):
    files = {}
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        for number, agent in enumerate(["old", "middle", "new"]):
            before = set(tmp_path.glob("pages/*"))
            ask(engine, conversation(text(200, number), "hi"), agent=agent)
            engine.flush()
            files[agent] = set(tmp_path.glob("pages/*")) - before
    opened = []
    finished = threading.Event()
    read, load = read_ahead._read, model.Model._load_files
    monkeypatch.setattr(read_ahead, "_BRANCHES", 2)
    monkeypatch.setattr(read_ahead, "_read", lambda *args: (read(*args), finished.set()))
    monkeypatch.setattr(model.Model, "_load_files", lambda self: (finished.wait(60), load(self)))

    def recording(path, *args, **options):
        opened.append(path)
        return open(path, *args, **options)

    monkeypatch.setattr(read_ahead, "open", recording, raising=False)
    Engine(tiny(), cache_dir=tmp_path).close()
    assert set(opened) == files["new"] | files["middle"]
    assert opened[0] in files["new"]
