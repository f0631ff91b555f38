"""A CPU keeps its rearranged weights on disk, and never uses a copy that is stale or damaged."""

import gc
import os
import shutil

import mlx.core as mx
import numpy as np
import pytest

from kvmem import Engine
from tests.tiny import ask, build, conversation, distributions, text

pytest.importorskip("numba")

from kvmem_core.backends.cpu import matrix, saved

pytestmark = pytest.mark.skipif(mx.default_device().type != mx.cpu, reason="needs a CPU build")


@pytest.fixture(autouse=True)
def panels(tmp_path, monkeypatch):
    """Lists the files of a folder in which even a tiny model is kept."""
    folder = tmp_path / "weights [1]"
    monkeypatch.setenv("KVMEM_WEIGHTS_DIR", str(folder))
    monkeypatch.setattr(saved, "LEAST_BYTES", 0)
    return lambda: sorted(folder.glob("*"))


@pytest.fixture
def start(tmp_path_factory, monkeypatch):
    """Loads a model anew. Returns a reply's logits, and whether any weight was rearranged."""
    fills, fill = [], matrix.fill_panels
    monkeypatch.setattr(matrix, "fill_panels", lambda *args: fills.append(fill(*args)))

    def run(folder, **options):
        gc.collect()  # or the last engine's weights would be shared
        fills.clear()
        with Engine(folder, cache_dir=tmp_path_factory.mktemp("cache"), **options) as engine:
            return distributions(ask(engine, conversation(text(30), "so"))), bool(fills)

    return run


@pytest.mark.parametrize(
    "architecture, bits", [("qwen2", None), ("qwen3_moe", 4), ("deepseek_v3", 4), ("gemma3n", None)]
)
def test_a_later_start_rearranges_nothing(tiny, tmp_path, start, panels, architecture, bits):
    folder = shutil.copytree(tiny(architecture, dtype="bfloat16", bits=bits), tmp_path / "model")
    first, filled = start(folder)
    assert filled and [path.stat().st_mode & 0o77 for path in panels()] == [0]
    second, filled = start(folder)
    assert not filled
    np.testing.assert_array_equal(second, first)


@pytest.mark.parametrize("damage", ["a bit", "cut short", "emptied"])
def test_a_damaged_copy_is_replaced(tmp_path, start, panels, damage):
    folder = build(tmp_path / "model")
    first, _ = start(folder)
    [path] = panels()
    whole = path.read_bytes()
    flipped = whole[:-999] + bytes([whole[-999] ^ 64]) + whole[-998:]
    path.write_bytes({"a bit": flipped, "cut short": whole[:-64], "emptied": b""}[damage])
    second, filled = start(folder)
    assert filled and [path.read_bytes() for path in panels()] == [whole]
    np.testing.assert_array_equal(second, first)


def test_new_weights_in_the_same_folder_replace_the_copy(tmp_path, start, panels):
    old, _ = start(build(tmp_path / "model"))
    new, filled = start(build(tmp_path / "model", seed=1))
    assert filled and len(panels()) == 1
    expected, _ = start(build(tmp_path / "other", seed=1))
    np.testing.assert_array_equal(new, expected)
    assert not np.array_equal(new, old)


def test_the_copies_are_bounded_and_the_least_used_goes(tmp_path, monkeypatch, panels):
    monkeypatch.setattr(saved, "MOST_BYTES", 250)
    a, b, c, large = (saved.SavedPanels(tmp_path / name, "1") for name in "abcd")
    for each in (a, b):
        each.save([np.ones(100, np.uint8)])
    for path in panels():
        os.utime(path, (0, 0))
    stranger = saved.folder() / "notes.txt"
    stranger.write_bytes(bytes(1000))
    assert a.load() is not None
    c.save([np.ones(100, np.uint8)])
    large.save([np.ones(251, np.uint8)])
    assert [each.load() is not None for each in (a, b, c, large)] == [True, False, True, False]
    assert stranger.exists()


def test_a_model_loads_with_nowhere_to_keep_a_copy(tmp_path, start, panels):
    folder = build(tmp_path / "model")
    expected, _ = start(folder, disk_budget=0)
    assert not panels()
    saved.folder().write_text("a file")
    np.testing.assert_array_equal(start(folder)[0], expected)
