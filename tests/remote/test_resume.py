"""Agents that move between machines, through a shared folder."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvmem_core.model.probe import Probe
from kvmem_core.remote import download, upload
from kvmem_core.store import placement
from tests.helpers import ROOT, ROUNDING, check, follow_up, inside, page_files
from tests.remote.helpers import STORY, Tap, entries, objects, turn, until
from tests.tiny import ask, conversation, distributions, text


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "lfm2"])
def test_an_agent_goes_there_and_back(machine, tiny, model_type):
    # With one-page chunks, an idle prefill is cut alike whether or not a flush hurries it.
    same = {"model": tiny(model_type), "prefill_chunk": 64}
    a, b, stayer = machine(**same), machine(**same), machine(remote_cache=None, **same)
    messages, sources = STORY, []
    for engine in (a, b, b, a):
        expected, _ = turn(stayer, messages)
        reply, messages = turn(engine, messages)
        assert reply.usage == expected.usage
        assert reply.cache.match == expected.cache.match
        assert np.array_equal(distributions(reply), distributions(expected))
        sources.append(reply.cache.source)
    assert sources == ["none", "remote", "memory", "remote"]
    a.flush()
    assert a.agents.get("a").branches == 1
    check(a)


def test_a_side_prompt_fetches_its_prefix_and_the_history_comes_later(
    machine, tiny, stock, monkeypatch
):
    monkeypatch.setattr(upload, "FILE_BYTES", 1)  # as a long history has many files and saves
    monkeypatch.setattr(download, "_SAVE_BYTES", 200_000)
    a, b = machine(kv_bits=16), machine(kv_bits=16)
    _, messages = turn(a, conversation(text(200), text(400, 1)))
    for prompt, cached in [(conversation(text(200), "Sum up."), 192), (messages, 600)]:
        reply = ask(b, prompt, agent="a")
        assert reply.cache.source == "remote" and cached <= reply.usage.cached_tokens
        assert stock(tiny()).error(prompt, reply) < ROUNDING


def test_a_local_history_asks_for_nothing(machine):
    engine = machine("a")
    _, messages = turn(engine)
    _, messages = turn(engine, messages)
    engine.close()
    engine = machine("a")
    engine.flush()
    tap = Tap(engine)
    engine._worker.store.upload_to = None  # so that every call would be a fetch's
    reply = ask(engine, messages, agent="a")
    edited = [*messages[:-1], {"role": "user", "content": text(200, 9)}]
    for prompt in (messages, edited, follow_up(edited, reply, text(500, 8))):
        assert ask(engine, prompt, agent="a").cache.source in ("memory", "disk")
    assert not tap.calls
    ask(engine, conversation("Something else", "Well?"), agent="a")
    assert len(tap.calls) == 2


def test_turns_upload_only_their_new_pages_whatever_compaction_does(machine, shared, tmp_path):
    engine = machine("a")
    _, messages = turn(engine, conversation(text(2000), "Go."))
    tap, history = Tap(engine), sum(path.stat().st_size for path in objects(shared))
    turns = placement.MERGE_FAN_IN + 2
    for _ in range(turns):
        tap.bytes_put, tap.calls = 0, []
        _, messages = turn(engine, messages)
        assert tap.bytes_put < history / 5
        assert len(tap.calls) <= 7
        assert [path for method, path in tap.calls if method == "put"][-1].endswith("/entry")
    assert len(page_files(tmp_path / "a")) < turns  # so they were merged
    stored = sum(path.stat().st_size for path in objects(shared))
    assert stored < 1.1 * engine.agents.get("a").disk_bytes  # no old partial page is left
    assert ask(machine(), messages, agent="a").usage == ask(engine, messages, agent="a").usage


@pytest.mark.parametrize(("factor", "source"), [(1.01, "remote"), (1.5, "none")])
def test_probes_may_differ_by_rounding_and_no_more(machine, monkeypatch, factor, source):
    a = machine()
    _, messages = turn(a)
    signature = Probe.signature.fget
    monkeypatch.setattr(Probe, "signature", property(lambda p: [x * factor for x in signature(p)]))
    b = machine()
    assert len({inside(engine, lambda core: core.tiers.tag) for engine in (a, b)}) == 2
    reply, messages = turn(b, messages)
    assert reply.cache.source == source
    assert (ask(a, messages, agent="a").cache.source == "remote") == (source == "remote")


def test_another_model_kv_bits_or_namespace_misses_and_spoils_nothing(machine, tiny):
    _, messages = turn(machine())
    for options in ({"model": tiny(seed=1)}, {"kv_bits": 8}, {"namespace": "other"}):
        assert turn(machine(**options), messages)[0].cache.source == "none"
    assert ask(machine(), messages, agent="a").cache.source == "remote"


def test_private_prefixes_stay_private_and_forks_keep_their_salt(machine):
    a, b = machine(share_prefixes=False), machine(share_prefixes=False)
    _, messages = turn(a)
    a.agents.fork("a", "fork")
    a.flush()
    assert ask(b, messages, agent="fork").cache.source == "remote"
    assert ask(b, messages, agent="stranger").cache.source == "none"
    sharing = machine()
    assert ask(sharing, messages, agent="a").cache.source == "none"


def test_an_import_serves_only_its_own_agent_on_other_machines_too(machine, tmp_path):
    alone, a, b = machine(remote_cache=None), machine(), machine()
    _, messages = turn(alone)
    alone.agents.export("a", tmp_path / "export")
    a.agents.import_(tmp_path / "export")
    a.flush()
    reply, later = turn(b, messages)
    assert reply.cache.source == "remote"
    assert ask(b, messages, agent="stranger").cache.source == "none"
    assert ask(b, later, agent="a").cache.source == "memory"


def test_any_text_is_an_id(machine, shared, tmp_path):
    a, b = machine("a"), machine("b")
    for seed, id in enumerate(["../../x", "研究员", "a/b c%2F#?"]):
        _, messages = turn(a, conversation(text(100, seed), "Go."), id, namespace="../..")
        assert ask(b, messages, agent=id, namespace="../..").cache.source == "remote"
    assert len(entries(shared)) == 3
    assert {path.name for path in tmp_path.iterdir()} == {"a", "b", "shared"}


def test_others_decode_during_a_fetch_and_twins_share_it(machine):
    _, messages = turn(machine())
    b, go_on = machine(), threading.Event()
    tap = Tap(b, lambda method, path: method == "get" and ".safe" in path and go_on.wait(60))
    with ThreadPoolExecutor() as threads:
        twins = [threads.submit(ask, b, messages, agent="a") for _ in range(2)]
        until(lambda: b.stats().waiting == 2)
        assert ask(b, conversation("Other", "Well?"), agent="b").logprobs
        assert not any(twin.done() for twin in twins)
        go_on.set()
        assert [twin.result().cache.source for twin in twins] == ["remote"] * 2
    fetched = [path for method, path in tap.calls if method == "get" and ".safe" in path]
    assert len(fetched) == len(set(fetched))


def test_a_script_that_just_ends_has_uploaded_and_only_the_option_loads_obstore(
    machine, tiny, shared, tmp_path
):
    script = f"""
import os, sys, kvmem
kvmem.Engine({tiny()!r}, kernels="portable").close()
assert "obstore" not in sys.modules
os.environ["KVMEM_REMOTE_CACHE"] = {shared.as_uri()!r}
engine = kvmem.Engine({tiny()!r}, kernels="portable", cache_dir={str(tmp_path / "script")!r})
engine.chat({STORY!r}, agent="a", max_tokens=1)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert ask(machine(), STORY, agent="a").cache.source == "remote"
