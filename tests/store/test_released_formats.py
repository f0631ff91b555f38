"""What a release has stored must open, whole, in every later one.

Never regenerate a folder in `released/`. A new format adds its own, with `write_release.py`.
"""

import contextlib
import json
import os
import shutil
import sqlite3
from pathlib import Path

import httpx
import pytest

from kvmem import Engine
from kvmem_core.cache.naming import Name
from kvmem_core.store import disk
from kvmem_core.store.schema import FORMAT_VERSION
from kvmem_core.store.store import Store
from tests.helpers import BOUNDS
from tests.server.running import serving
from tests.store.fake import contents
from tests.store.write_release import FIRST, INPUTS, KINDS, MODELS
from tests.tiny import Packing, ask, conversation, text

RELEASES = ["format-1-59f6c17", "format-1-ce899d0", f"format-{FORMAT_VERSION}"]
SECOND = conversation(text(200), "hello", "fine", "more")


def copy_of(release, tmp_path):
    return Path(shutil.copytree(MODELS.parent / release, tmp_path / "copy"))


def opened(folder):
    return contextlib.closing(Store(folder, 1 << 30))


def resumes(engine, agent, source):
    reply = ask(engine, SECOND, agent=agent)
    assert (reply.cache.source, reply.cache.match) == (source, "extend")
    assert reply.usage.cached_tokens == engine.count_tokens(FIRST) - len("assistant\n") - 1
    return reply


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("release", ["format-1", *RELEASES])
def test_a_released_folder_export_and_shared_tier_still_hit(tmp_path, release, kind):
    folder, model = copy_of(release, tmp_path), str(MODELS / kind)
    with Engine(model, cache_dir=folder / "cache", prefill_chunk=64) as engine:
        assert engine.agents.get(kind).pinned
        engine.agents.import_(folder / f"{kind}.safetensors", id="imported")
        replies = [resumes(engine, agent, "disk") for agent in (kind, "imported")]
    if release in RELEASES:  # the first has no shared tier
        remote = (folder / "shared").as_uri()
        with Engine(model, cache_dir=tmp_path, remote_cache=remote, prefill_chunk=64) as engine:
            replies.append(resumes(engine, kind, "remote"))
    reference = Packing(model, latent=False)
    other_history = conversation(text(136) + text(64, "another page"), "hello", "fine", "more")
    for reply in replies:
        assert reference.error(SECOND, reply) < BOUNDS[4] < reference.error(other_history, reply)


@pytest.mark.parametrize("release", RELEASES[1:])
def test_released_responses_can_be_read_continued_and_deleted(tmp_path, release):
    folder = copy_of(release, tmp_path)
    responses = json.loads((folder / "responses.json").read_text())
    with (
        serving(str(MODELS / KINDS[0]), folder / "cache") as url,
        httpx.Client(base_url=f"{url}/v1/responses", trust_env=False, timeout=120) as http,
    ):
        assert [http.get(response["id"]).json() for response in responses] == responses
        assert http.delete(responses[0]["id"]).json()["deleted"]
        body = {"input": "fourth", "previous_response_id": responses[-1]["id"]}
        later = http.post(f"{url}/v1/responses", json=body | {"max_output_tokens": 2}).json()
        assert later["kvmem"]["cache"]["agent"] == "chain"
        assert later["usage"]["input_tokens_details"]["cached_tokens"] >= 64
        items = http.get(f"{later['id']}/input_items?order=asc").json()["data"]
        asked = [json.dumps(item["content"]) for item in items if item.get("role") == "user"]
        assert all(a in b for a, b in zip([*INPUTS, "fourth"], asked, strict=True))
        for response in [*responses[1:], later]:
            assert http.delete(response["id"]).json()["deleted"]
        assert not any(
            json.dumps(question).encode() in contents(folder / "cache") for question in INPUTS
        )


def test_a_migration_that_is_interrupted_anywhere_starts_again(tmp_path, monkeypatch):
    def state(folder):
        with opened(folder) as store:
            assert store.verify()[1] == []
            agents = store.list_agents(None)
            texts = [store.branches(Name("default", info.id))[0].messages for info in agents]
            return agents, texts, store.responses.get("default", last, history=True)

    def dying(function):
        def call(*args, **kwargs):
            result = function(*args, **kwargs)
            if next(calls, None) is None:
                raise KeyboardInterrupt
            return result

        return call

    monkeypatch.setattr(os, "sync", lambda: None)
    original = copy_of(RELEASES[1], tmp_path)
    last = json.loads((original / "responses.json").read_text())[-1]["id"]
    expected = state(shutil.copytree(original / "cache", tmp_path / "whole"))
    assert len(expected[0]) == 3 and len(expected[2].history) == 6
    for count in range(100):
        folder, calls = (
            shutil.copytree(original / "cache", tmp_path / str(count)),
            iter(range(count)),
        )
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            for owner, name in [(disk, "open_private"), (Path, "unlink"), (Path, "touch")]:
                patch.setattr(owner, name, dying(getattr(owner, name)))
            Store(folder, 1 << 30).close()
            break
        assert state(folder) == expected
    assert 10 < count < 99


def test_a_migration_leaves_no_text_in_the_catalog_and_shuts_older_releases_out(tmp_path):
    folder = copy_of(RELEASES[1], tmp_path) / "cache"
    with opened(folder) as store:
        for info in store.list_agents(None):
            store.delete(Name("default", info.id))
    assert text(40).encode() not in contents(folder) and not os.listdir(folder / "pages")
    with contextlib.closing(sqlite3.connect(folder / "catalog.sqlite")) as sql:
        assert sql.execute("PRAGMA user_version").fetchone() == (FORMAT_VERSION,)


@pytest.mark.parametrize("how", ["missing", "noise"])
def test_the_pages_of_an_old_folder_with_no_readable_catalog_still_hit(tmp_path, how):
    folder = copy_of(RELEASES[1], tmp_path) / "cache"
    catalog = folder / "catalog.sqlite"
    catalog.unlink() if how == "missing" else catalog.write_bytes(b"noise" * 1000)
    with Engine(str(MODELS / "lfm2"), cache_dir=folder) as engine:
        assert ask(engine, SECOND, agent="a").usage.cached_tokens > 200
        assert (b"noise" in contents(folder)) == (how == "noise")
        engine.agents.delete("a")  # what has no owner may have been its own
    assert b"noise" not in contents(folder) and not os.listdir(folder / "pages")
