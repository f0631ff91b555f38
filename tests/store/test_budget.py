"""Pins, stored responses and a small disk: nothing stops the engine, and little is lost."""

import collections
import contextlib
import shutil

import pytest

from kvmem import Engine, StorageError
from kvmem_core.cache.naming import Name
from kvmem_core.store.store import Store
from tests.helpers import check, folder_bytes
from tests.store.fake import branch_of, contents, respond, save
from tests.tiny import ask, conversation, text


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Store(tmp_path, 1 << 20)) as store:
        yield store


def history(store, id):
    response = store.responses.get("default", id, history=True)
    return response and [item["text"] for item in response.history]


@pytest.mark.parametrize("disk_budget", [0, "1MiB"])
def test_a_pinned_agent_with_many_conversations_leaves_room(tiny, tmp_path, disk_budget):
    budgets = {"memory_budget": "1MiB", "disk_budget": disk_budget}
    with Engine(tiny(), cache_dir=tmp_path, **budgets) as engine:
        for number in range(30):
            last = conversation(text(100), text(100, number))
            ask(engine, last, agent="support", max_tokens=1)
            engine.agents.pin("support")
        other = conversation(text(300, "other"), "hi")
        ask(engine, other, agent="other", max_tokens=1)
        engine.agents.evict("other") if disk_budget else None
        assert ask(engine, other, agent="other", max_tokens=1).cache.match == "exact"
        cache = ask(engine, last, agent="support", max_tokens=1).cache
        assert (cache.match, cache.source) == ("exact", "memory")
        check(engine)


def test_many_pinned_agents_yield_memory_to_a_request(tiny, tmp_path):
    with Engine(tiny(), cache_dir=tmp_path, memory_budget="1MiB") as engine:
        talks = {name: conversation(text(400, name), "hi") for name in "abcdefgh"}
        for name, messages in talks.items():
            ask(engine, messages, agent=name, max_tokens=1)
            engine.agents.pin(name)
        for name, messages in talks.items():
            assert ask(engine, messages, agent=name, max_tokens=1).cache.match == "exact"
        check(engine)


def test_a_pin_keeps_every_branch_within_half_of_the_disk(store):
    for number in range(10):
        save(
            store,
            branch_of("pinned", ["hi"], seed=str(number), id=str(number), resumed=False),
            4000,
        )
    store.pin(Name("default", "pinned"), True)
    for number in range(100):
        assert save(store, branch_of(f"other{number}", ["hi"]), 4000)
    assert len(store.branches(Name("default", "pinned"))) == 10


def test_caches_go_before_responses(store):
    save(store, branch_of("a", ["hi"]))
    respond(store, "a", "first")
    for number in range(100):
        save(store, branch_of(f"one-off{number}", ["hi"], resumed=False), 4000)
    assert not save(store, branch_of("huge", ["hi"], 900), 60_000)
    assert not store.branches(Name("default", "a"))
    assert history(store, "first") == ["input of first"]


def test_responses_go_oldest_first_but_never_a_pinned_agents(store):
    respond(store, "pinned", "kept")
    store.pin(Name("default", "pinned"), True)
    for number in range(20):
        respond(store, "a", str(number), text=text(100_000, number))
        assert store.budget.usage() <= 1 << 20
    assert history(store, "kept") and history(store, "19") and not history(store, "0")
    assert save(store, branch_of("b", ["hi"]), 50_000)  # they leave caches room
    with pytest.raises(StorageError, match="pinned agents hold"):
        for number in range(20):
            respond(store, "pinned", f"p{number}", text=text(100_000, number))
    assert history(store, "p0") and save(store, branch_of("c", ["hi"]), 20_000)


def test_a_chain_of_responses_takes_disk_in_proportion(store, tmp_path):
    texts = [text(1000, number) for number in range(100)]
    for number, item in enumerate(texts):
        respond(store, "a", str(number), str(number - 1), item)
    assert folder_bytes(tmp_path / "agents") < 100 * 1300
    assert history(store, "99") == texts


def test_a_deleted_response_lives_on_only_in_those_that_continue_it(store, tmp_path):
    for id, previous in [("root", None), ("left", "root"), ("right", "root")]:
        respond(store, "a", id, previous)
    assert store.responses.delete("default", "root").history is None
    assert history(store, "root") is store.responses.delete("default", "root") is None
    assert len(store.responses.delete("default", "left").history) == 2
    assert b"input of left" not in contents(tmp_path)
    assert history(store, "right") == ["input of root", "input of right"]
    assert store.responses.delete("default", "right").history == [{"text": "input of root"}]
    assert not list((tmp_path / "agents").iterdir())


def test_a_branch_is_written_in_proportion_to_what_is_new(store, tmp_path, monkeypatch):
    written, write = [], store._files.write
    monkeypatch.setattr(
        store._files, "write", lambda p, data, *a: written.append(len(data)) or write(p, data, *a)
    )
    texts = [text(1000, number) for number in range(150)]
    for count in range(1, 151):
        save(store, branch_of("a", texts[:count], 20 * count))
    assert sum(written) < 3 * 150 * 1500
    assert [m["content"] for m in store.branches(Name("default", "a"))[0].messages] == texts
    for number in range(600):  # retries replace the last message
        save(store, branch_of("b", [text(1000, number)]))
    assert folder_bytes(tmp_path / "agents" / Name("default", "b").digest) < 40_000


def test_a_small_disk_keeps_room_for_its_user(tmp_path, monkeypatch):
    usage = collections.namedtuple("usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage((2 << 20) - folder_bytes(path)))
    with contextlib.closing(Store(tmp_path, 20 << 30)) as store:
        for number in range(120):
            assert save(store, branch_of(str(number), ["hi"]), 4000)
        assert 1 << 19 < folder_bytes(tmp_path) < 1.01 * 2**20
        assert store.branches(Name("default", "119")) and not store.branches(Name("default", "0"))
        assert "the disk has room for a cache of only 1" in store.budget.shortage()
