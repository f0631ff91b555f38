"""What each family makes of any picture, and how the scheduler feeds it. These need no torch."""

import json

import numpy as np
import pytest
from PIL import Image

from kvmem import Engine, UnsupportedModelError
from kvmem_core.prompt import Placeholder, Prompt
from kvmem_core.vision.families import load_family
from tests.helpers import ROUNDING, follow_up, record_batches
from tests.tiny import ask, distributions, text
from tests.vision.families import KINDS, build, picture, user, write_settings

SHAPES = [(1, 1), (3, 3), (3, 40), (5000, 1), (2, 900), (33, 31), (400, 250)]


def family_of(folder, name, **processor):
    kind = KINDS[name]
    write_settings(folder, kind._replace(processor=kind.processor | processor))
    return load_family(folder, json.loads((folder / "config.json").read_text()))


def tokens_of(family, size, cap):
    processed = family.process(Image.new("RGB", size, (200, 30, 90)), cap)
    assert processed.text.count(family.token) == len(processed.tiles)
    assert all(np.isfinite(tile.pixels).all() for tile in processed.tiles)
    return sum(rows * columns for rows, columns in (tile.grid for tile in processed.tiles))


@pytest.mark.parametrize(
    "name, fewest", [("smolvlm", 36), ("qwen3_5", 1), ("gemma4", 70), ("gemma3", 81)]
)
def test_any_shape_stays_within_the_cap(tmp_path, name, fewest):
    family = family_of(tmp_path, name)
    for size in SHAPES:
        for cap in (1, 7, 150, 1000):
            assert 0 < tokens_of(family, size, cap) <= max(cap, fewest), (size, cap)


def test_qwen_keeps_a_pictures_shape_under_the_cap(tmp_path):
    family = family_of(tmp_path, "qwen3_5", size={"min_pixels": 1024, "max_pixels": 1 << 24})
    image = Image.new("RGB", (320, 200))
    assert family.process(image, 1000).tiles[0].grid == (25, 40)
    assert family.process(image, 160).tiles[0].grid == (10, 16)
    assert family.process(Image.new("RGB", (8, 8)), 1000).tiles[0].grid == (4, 4)


def test_gemma_4_spends_more_than_its_own_budget_only_on_a_large_picture(tmp_path):
    family = family_of(tmp_path, "gemma4")
    assert 70 < tokens_of(family, (30, 30), 1024) <= 140
    assert 280 < tokens_of(family, (400, 250), 1024) <= 560


def test_an_image_that_attends_both_ways_is_a_chunk_of_its_own():
    image = Placeholder(50, 330, 0, 280, both_ways="all")
    prompt = Prompt(np.zeros(400, np.int32), placeholders=(image,))
    assert prompt.run_length(0, 32) == 32
    assert prompt.run_length(0, 256) == 50
    assert prompt.run_length(50, 14) == 280
    assert prompt.run_length(128, 64) == 202  # it resumed inside the image
    assert prompt.run_length(330, 54) == 54
    assert prompt.longest_chunk(256) == 384
    assert prompt.longest_chunk(2048) == 2048


def test_an_image_longer_than_the_chunk_is_fed_whole(tmp_path):
    folder = build(tmp_path / "model", "gemma4")
    with Engine(folder, cache_dir=tmp_path / "cache", prefill_chunk=64) as engine:
        batches = record_batches(engine)
        ask(engine, [user(text(30), picture(96, 70), "What is it?")], reasoning=False)
    assert batches[:2] == [[(0, 38)], [(38, 130)]]


def test_a_hybrid_resumes_just_before_a_screenshot_that_is_dropped(tmp_path):
    folder = build(tmp_path / "model", "qwen3_5")
    before = text(200)
    with Engine(folder, cache_dir=tmp_path / "cache", kv_bits=16) as engine:
        messages = [user(before, picture(40, 32), "What is it?")]
        for seed in (1, 2):
            reply = ask(engine, messages, agent="a")
            messages = follow_up(messages, reply, user(picture(40, 32, seed), text(20))["content"])
        messages[0] = user(before, "What is it?")
        resumed = ask(engine, messages, agent="a")
        cold = ask(engine, messages, agent="b", cache_salt="apart")
    assert resumed.usage.cached_tokens >= len(before)
    assert cold.usage.cached_tokens == 0
    np.testing.assert_allclose(distributions(resumed), distributions(cold), atol=ROUNDING)


def test_files_without_the_tower_serve_text_and_name_what_is_missing(tmp_path):
    folder = build(tmp_path / "model", "qwen3_5", tower=False)
    with Engine(folder, cache_dir=tmp_path / "cache") as engine:
        with pytest.raises(UnsupportedModelError, match="lack the vision tower's weight"):
            ask(engine, [user(picture(40, 32), "What is it?")])
        assert ask(engine, [user("Hello")]).usage.completion_tokens
