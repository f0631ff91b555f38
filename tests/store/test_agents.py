"""Seeing, moving and erasing agents."""

import random
import stat

import numpy as np
import pytest
import safetensors
import xxhash

from kvmem import Engine, InvalidRequestError, KVMemError, StorageError
from tests.helpers import ROUNDING, check, folder_bytes, follow_up, page_files
from tests.store.fake import contents
from tests.tiny import ask, conversation, distributions, text

FIRST = conversation(text(300), "hello")


@pytest.fixture
def engine(tiny, tmp_path):
    with Engine(tiny(), cache_dir=tmp_path / "cache") as engine:
        yield engine


def test_an_agent_moves_through_the_tiers(engine):
    reply = ask(engine, FIRST, agent="a", max_tokens=1)  # too short for an idle prefill to follow
    info = engine.agents.get("a")
    assert (info.tier, info.tokens) == ("hot", reply.usage.prompt_tokens)
    engine.agents.evict("a")
    info = engine.agents.get("a")
    assert (info.tier, info.memory_bytes, engine.stats().memory_bytes) == ("warm", 0, 0)
    assert info.disk_bytes > 0
    engine.agents.prefetch("a")
    assert engine.agents.get("a").tier == "hot"
    assert ask(engine, FIRST, agent="a").cache.source == "memory"
    assert engine.agents.list(namespace="other") == []
    check(engine)


def test_an_unknown_agent_is_an_error(engine, tmp_path):
    agents = engine.agents
    calls = [agents.get, agents.delete, agents.prefetch, agents.evict, agents.pin, agents.rebuild]
    calls += [lambda id: agents.fork(id, "b"), lambda id: agents.export(id, tmp_path / "x")]
    for call in calls:
        with pytest.raises(InvalidRequestError, match="no agent 'nobody'"):
            call("nobody")
    assert agents.list() == []


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("disk_budget", [0, "1GiB"])
def test_a_fork_copies_no_page_and_outlives_its_parent(tiny, tmp_path, share, disk_budget):
    with Engine(
        tiny(), cache_dir=tmp_path, share_prefixes=share, disk_budget=disk_budget
    ) as engine:
        second = follow_up(FIRST, ask(engine, FIRST, agent="a"), "more")
        engine.flush()
        before = page_files(tmp_path), engine.stats().memory_bytes
        engine.agents.fork("a", "b")
        assert (page_files(tmp_path), engine.stats().memory_bytes) == before
        with pytest.raises(InvalidRequestError, match="already exists"):
            engine.agents.fork("a", "b")
        engine.agents.delete("a")
        reply = ask(engine, second, agent="b")
        assert (reply.cache.match, reply.cache.source) == ("extend", "memory")
        check(engine)


def test_deleting_leaves_no_text_and_no_page(engine, tmp_path):
    folder, shared, secret = tmp_path / "cache", text(300), text(400, 7)
    ask(engine, conversation(shared, secret), agent="whistle-blower")
    engine.flush()
    rows = safetensors.safe_open(page_files(folder)[0], "numpy").get_tensor("rows")
    ask(engine, conversation(shared, "hello"), agent="other")
    engine.flush()
    traces = [b"whistle-blower", secret[:40].encode(), rows[-1].tobytes()]
    assert all(trace in contents(folder) for trace in traces)
    engine.agents.delete("whistle-blower")
    assert not any(trace in contents(folder) for trace in traces)
    assert ask(engine, conversation(shared, secret), agent="spy").usage.cached_tokens == 256
    engine.agents.evict("other")
    assert ask(engine, conversation(shared, "hello"), agent="other").cache.match == "exact"
    check(engine)


def test_deleting_wins_over_a_running_request_and_a_waiting_save(engine, tmp_path):
    ask(engine, FIRST, agent="a")
    chunks = engine.stream(FIRST, agent="a", max_tokens=300, temperature=0)
    next(chunks)
    engine.agents.delete("a")
    assert list(chunks)[-1].reply
    engine.flush()
    assert engine.agents.list() == page_files(tmp_path) == []
    assert engine.stats().memory_bytes == 0


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
def test_an_export_resumes_elsewhere_with_the_same_logits(tiny, tmp_path, architecture):
    file, name = tmp_path / "agent.bin", "../<b>[red]研究员"
    with Engine(tiny(architecture), cache_dir=tmp_path / "old") as engine:
        second = follow_up(FIRST, ask(engine, FIRST, agent=name), "more")
        engine.agents.export(name, file)
        original = ask(engine, second, agent=name)
        engine.agents.delete(name)
    with safetensors.safe_open(file, "numpy") as opened:
        assert len(opened.get_tensor("tokens.0")) == original.usage.cached_tokens
    with Engine(tiny(architecture), cache_dir=tmp_path / "new", namespace="other") as engine:
        assert engine.agents.import_(file).id == name
        reply = ask(engine, second, agent=name)
        assert ask(engine, second, agent="stranger").usage.cached_tokens == 0
        with pytest.raises(InvalidRequestError, match="already exists"):
            engine.agents.import_(file)
    assert (reply.cache.source, reply.usage) == ("disk", original.usage)
    np.testing.assert_array_equal(distributions(reply), distributions(original))


def test_a_bad_import_is_refused_and_changes_nothing(engine, tiny, tmp_path):
    file = tmp_path / "agent.safetensors"
    with Engine(tiny(seed=1), cache_dir=tmp_path / "other") as other:
        ask(other, FIRST, agent="a")
        other.agents.export("a", file)
    with pytest.raises(InvalidRequestError, match="another model"):
        engine.agents.import_(file)
    good, rng = file.read_bytes(), random.Random(0)
    damaged = [b"", b"hello", good[:-1], good[: len(good) // 2], good + b"\0"]
    for place in [*rng.sample(range(2000), 30), *rng.sample(range(len(good)), 10)]:
        damaged.append(good[:place] + bytes([good[place] ^ 4]) + good[place + 1 :])
    for data in damaged:
        file.write_bytes(data)
        with pytest.raises(StorageError):
            engine.agents.import_(file)
    for path in (tmp_path, tmp_path / "missing", f"{tiny()}/model.safetensors"):
        with pytest.raises(StorageError):
            engine.agents.import_(path)
    assert engine.agents.list() == page_files(tmp_path / "cache") == []


def test_fuzzed_exports_with_good_checksums_raise_only_our_errors(engine, tmp_path):
    file, rng = tmp_path / "agent.safetensors", random.Random(1)
    second = follow_up(FIRST, ask(engine, FIRST, agent="a"), "more")
    engine.agents.export("a", file)
    good = file.read_bytes()[:-16]
    header = range(8, 8 + int.from_bytes(good[:8], "little"))
    probe = range(good.index(b"probe") + 20, good.index(b"branches") - 20)
    places = [n for n in header if n not in probe and not chr(good[n]).isalpha()]
    accepted = 0
    for trial in range(150):
        data = bytearray(good)
        data[rng.choice(places)] = rng.choice(b'0123456789-.,[]{}" e')
        file.write_bytes(data + xxhash.xxh3_128_digest(data))
        try:
            engine.agents.import_(file, id=str(trial))
        except KVMemError:
            continue
        accepted += 1
        ask(engine, second, agent=str(trial), max_tokens=1)
    assert 0 < accepted < 150
    assert len(engine.agents.list()) == accepted + 1


def test_rebuilding_under_a_new_model(tiny, stock, tmp_path):
    with Engine(tiny(), cache_dir=tmp_path, kv_bits=16) as engine:
        second = follow_up(FIRST, ask(engine, FIRST, agent="a"), "more")
    with Engine(tiny("qwen3"), cache_dir=tmp_path, kv_bits=16) as engine:
        info = engine.agents.rebuild("a")
        reply = ask(engine, second, agent="a")
    assert (info.branches, info.model) == (1, tiny("qwen3"))
    assert (reply.cache.match, reply.usage.cached_tokens) == ("extend", info.tokens)
    assert stock(tiny("qwen3")).error(second, reply) < ROUNDING


def test_the_disk_budget_evicts_the_oldest_unpinned_agent(tiny, tmp_path):
    budget = 1 << 20
    with Engine(tiny(), cache_dir=tmp_path, disk_budget=budget) as engine:
        for seed in range(8):
            ask(engine, conversation(text(600, seed), "hi"), agent=str(seed))
            engine.agents.pin("0")
            assert folder_bytes(tmp_path) <= budget
    with Engine(tiny(), cache_dir=tmp_path, disk_budget=budget) as engine:
        assert [info.id for info in engine.agents.list()] == ["7", "6", "0"]
        assert "evicted" in ask(engine, conversation(text(600, 1), "hi"), agent="1").cache.reason


def test_an_agent_larger_than_the_disk_budget_keeps_its_start(tiny, tmp_path, caplog):
    messages = conversation(text(4000), "hi")
    for _ in range(2):
        with Engine(tiny(), cache_dir=tmp_path, disk_budget="600KiB") as engine:
            reply = ask(engine, messages, agent="large")
            with pytest.raises(StorageError, match=r"'large' .disk_budget .* is too small"):
                engine.flush()
            assert folder_bytes(tmp_path) <= 600 << 10
    assert 500 < reply.usage.cached_tokens < 3000
    assert "disk_budget (600.0 KiB) is too small" in caplog.text


def test_files_are_for_their_owner_alone(engine, tmp_path):
    ask(engine, FIRST, agent="a")
    engine.agents.export("a", tmp_path / "export")
    for path in tmp_path.rglob("*"):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_an_export_with_a_huge_header_is_refused_unparsed(engine, tmp_path, monkeypatch):
    header = b"[" + b"{}," * 600_000 + b"0]"
    (tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header)
    monkeypatch.setattr("kvmem_core.store.archive.json.loads", pytest.fail)
    with pytest.raises(StorageError, match="not an exported agent"):
        engine.agents.import_(tmp_path / "file")


def test_pinning_or_forking_a_cold_agent_leaves_it_cold(tiny, tmp_path):
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        ask(engine, FIRST, agent="a")
    with Engine(tiny("qwen3"), cache_dir=tmp_path) as engine:
        engine.agents.pin("a")
        engine.agents.fork("a", "b")
        assert [(info.tier, info.model) for info in engine.agents.list()] == [("cold", tiny())] * 2


def test_a_default_id_has_a_label(tiny, tmp_path):
    for _ in range(2):
        with Engine(tiny(), cache_dir=tmp_path) as engine:
            if not engine.agents.list():
                ask(engine, conversation("You are\n a nurse.", "hi"))
                ask(engine, FIRST, agent="named")
            assert [info.label for info in engine.agents.list()] == ["", "You are a nurse."]
