"""An image is stored once, comes back whole, and goes with the last thing that needs it."""

import base64

import pytest

from kvmem import Engine, image_block
from kvmem_core.engine.responses import StoredResponses
from kvmem_core.types import StoredResponse
from tests.helpers import folder_bytes, follow_up
from tests.tiny import ask, text
from tests.vision.pictures import data_url, noise, saved, tiles_run, user

PNG = saved(noise(1))
QUESTION = [user(text(100), PNG, "what?")]


@pytest.fixture
def engine(seeing, tmp_path):
    with Engine(seeing, cache_dir=tmp_path / "cache") as engine:
        yield engine


def files(folder):
    return [path.read_bytes() for path in folder.rglob("*.image")]


def put(engine, id, url, previous=None):
    history = [{"type": "message", "content": [{"type": "input_image", "image_url": url}]}]
    responses = StoredResponses(engine, "default")
    assert responses.put(id, StoredResponse("a", {"id": id}, history), previous, responses.epoch())
    return responses, history


def test_an_image_is_stored_once_and_goes_with_its_last_user(engine, tmp_path):
    ask(engine, follow_up(QUESTION, ask(engine, QUESTION, agent="a"), "more"), agent="a")
    ask(engine, [user("another branch", PNG)], agent="a")
    responses, history = put(engine, "r", data_url(PNG))
    engine.flush()
    assert files(tmp_path) == [PNG]
    texts = [path.read_bytes() for path in (tmp_path / "cache/agents").rglob("*.*")]
    assert len(texts) == 4 and not any(base64.b64encode(PNG)[100:200] in each for each in texts)
    models = folder_bytes(tmp_path / "cache/models")
    assert abs(engine.stats().disk_bytes + models - folder_bytes(tmp_path)) < len(PNG) / 4

    responses.erase_cache("a", QUESTION)
    responses.erase_cache("a", [user("another branch", PNG)])
    assert not list(tmp_path.rglob("*.branch"))
    assert responses.get("r", history=True).history == history
    responses.delete("r")
    assert not list((tmp_path / "cache/agents").iterdir())


def test_any_data_url_comes_back_as_it_was(engine):
    wrapped = "data:image/png;base64," + base64.encodebytes(PNG).decode()
    for id, url in enumerate([wrapped, "data:image/png;base64,", "data:image/png;base64,é", "a"]):
        responses, history = put(engine, str(id), url)
        assert responses.get(str(id), history=True).history == history


def test_a_dropped_screenshot_goes_with_its_branch(engine, tmp_path):
    ask(engine, QUESTION, agent="a")
    ask(engine, [user("other", noise(2))], agent="a")
    engine.flush()
    StoredResponses(engine, "default").erase_cache("a", QUESTION)
    assert files(tmp_path) == [saved(noise(2))]


def test_forks_exports_and_rebuilds_keep_the_image(seeing, engine, tmp_path):
    later = follow_up(QUESTION, ask(engine, QUESTION, agent="a"), "more")
    engine.agents.fork("a", "fork")
    engine.agents.delete("a")
    engine.agents.export("fork", tmp_path / "export")
    engine.agents.delete("fork")
    assert not files(tmp_path)
    assert (tmp_path / "export").read_bytes().count(PNG) == 1
    engine.agents.import_(tmp_path / "export", id="b")
    engine.close()
    (tmp_path / "cache/catalog.sqlite").unlink()

    with Engine(seeing, cache_dir=tmp_path / "cache", kv_bits=8) as other:
        other.agents.rebuild("b")
        assert tiles_run(other) == 5
        usage = ask(other, later, agent="b").usage
        assert usage.cached_tokens >= other.count_tokens(QUESTION)
    assert files(tmp_path) == [PNG]


def test_a_damaged_image_costs_no_cache_and_the_next_turn_mends_it(engine, tmp_path):
    later = follow_up(QUESTION, ask(engine, QUESTION, agent="a"), "more")
    engine.agents.evict("a")
    (file,) = tmp_path.rglob("*.image")
    file.write_bytes(PNG[:-1])
    store = engine._worker.store
    assert store.verify()[1] == [str(file.relative_to(store.path))]
    assert ask(engine, later, agent="a").cache.match == "extend"
    engine.flush()
    assert files(tmp_path) == [PNG]


def test_images_count_against_the_disk_budget(seeing, tmp_path):
    budget = 3 << 20
    with Engine(seeing, cache_dir=tmp_path, disk_budget=budget) as engine:
        for seed in range(8):  # 0.75 MB each
            put(engine, str(seed), data_url(noise(seed, (500, 500))))
        for seed in range(8, 14):
            block = image_block(noise(seed, (400, 400)))
            ask(engine, [user(block)], agent=str(seed), image_tokens=1)
            engine.flush()
            assert folder_bytes(tmp_path) <= budget
        assert engine.agents.get("13").disk_bytes > 400 * 400 * 3


def test_another_machine_resumes_without_the_tower(seeing, tmp_path):
    shared = {"remote_cache": (tmp_path / "shared").as_uri()}
    with Engine(seeing, cache_dir=tmp_path / "here", **shared) as here:
        later = follow_up(QUESTION, ask(here, QUESTION, agent="a"), "more")
        here.flush()
    with Engine(seeing, cache_dir=tmp_path / "there", **shared) as there:
        assert ask(there, later, agent="a").cache.source == "remote"
        assert tiles_run(there) == 0
    assert files(tmp_path / "there") == [PNG]
