"""Several models behind one server."""

import contextlib
import dataclasses
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import kvmem
from kvmem import Client
from kvmem_core.server.models import Models, matching, share_memory
from kvmem_core.tiers import saver
from tests.server.running import as_owner, in_process, in_thread, sent, wait_until
from tests.server.samples import COMPLETIONS, HELLO, at_least, metrics
from tests.tiny import conversation, text

CACHES = 64 << 20
GIB = 1 << 30


@pytest.fixture(scope="module")
def names(saying):
    return [saying("One", " here"), saying("Two", " here"), saying("Three", " here")]


@contextlib.contextmanager
def serving(names, folder, at_once):
    weights = max((Path(name) / "model.safetensors").stat().st_size for name in names)
    allowance = at_once * weights + CACHES
    models = Models.open(names, allowance, cache_dir=folder, memory_budget=CACHES)
    with in_thread(models) as url, as_owner(url) as http:
        yield url, http


def loaded(http):
    return [model["loaded"] for model in http.get("/v1/models").json()["data"]]


def test_the_command_routes_every_protocol_by_name(names, tmp_path):
    with (
        in_process(names[0], tmp_path, "--model", names[1]) as server,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        assert loaded(http) == [True, False]
        for path in (COMPLETIONS, "/v1/responses", "/v1/messages"):
            body = {"input": "Hi"} if "responses" in path else {"messages": HELLO[1:]}
            asks = [(None, 0, "One"), (names[1], 1, "Two"), (Path(names[0]).name.upper(), 0, "One")]
            for asked, number, word in asks:
                response = http.post(path, json=body | {"model": asked, "temperature": 0})
                assert response.json()["model"] == names[number] and f"{word} here" in response.text
            refusal = http.post(path, json=body | {"model": "gpt-5"})
            assert refusal.status_code == 404 and names[1] in refusal.json()["error"]["message"]
        assert loaded(http) == [True, True]


def test_the_least_recent_model_makes_way_and_resumes_from_disk(names, tmp_path):
    messages = conversation(text(300), "hi")
    with serving(names, tmp_path, at_once=2) as (url, http), contextlib.ExitStack() as stack:
        one, two, three = (stack.enter_context(Client(url, model=name)) for name in names)
        for client in (two, one, three):
            assert client.chat(messages, agent="shared").usage.cached_tokens == 0
        assert loaded(http) == [True, False, True]
        assert one.stats().memory_budget == CACHES
        (agent,) = one.agents.list()
        assert (agent.model, agent.tier) == (names[2], "hot")
        assert loaded(http) == [True, False, True]  # looking loads nothing

        reply = two.chat(messages, agent="shared", temperature=0)
        assert (reply.text, reply.cache.source, two.model) == ("Two here", "disk", names[1])
        one.agents.delete("shared")
        assert two.agents.list() == []
        with pytest.raises(kvmem.InvalidRequestError, match="no agent"):
            one.agents.delete("shared")
        assert three.chat(messages, agent="shared").usage.cached_tokens == 0


def test_a_busy_model_finishes_its_requests_and_takes_no_more(names, tiny, tmp_path):
    busy = tiny(max_position_embeddings=400_000)
    with (
        serving([busy, names[0]], tmp_path, at_once=1) as (url, http),
        ThreadPoolExecutor() as threads,
    ):
        order = []

        def ask(model):
            body = {"model": model, "messages": HELLO, "max_tokens": 1}
            order.append(http.post(COMPLETIONS, json=body).json()["model"])

        with sent(url, COMPLETIONS, {"messages": HELLO, **at_least(200_000)}):
            wait_until(lambda: http.get("/v1/engine/stats").json()["running"] == 1)
            waiting = threads.submit(ask, names[0])
            wait_until(lambda: http.get("/v1/engine/stats").json()["waiting"] == 1)
            later = threads.submit(ask, busy)
            wait_until(lambda: http.get("/v1/engine/stats").json()["waiting"] == 2)
            hurried = {"model": names[0], "messages": HELLO, "timeout": 0.01}
            assert http.post(COMPLETIONS, json=hurried).status_code == 504
            assert loaded(http) == [True, False] and not order
        waiting.result(), later.result()
        assert order == [names[0], busy]


def test_a_model_that_fails_to_load_fails_only_its_requests(names, tmp_path):
    broken = shutil.copytree(names[1], tmp_path / "broken")
    good = (broken / "config.json").read_text()
    (broken / "config.json").write_text("{}")
    with (
        serving([names[0], str(broken)], tmp_path / "cache", at_once=1) as (url, http),
        Client(url, model="broken") as client,
    ):
        with pytest.raises(kvmem.UnsupportedModelError):
            client.chat(HELLO)
        assert http.get("/health").is_success and http.get("/v1/agents").is_success
        (broken / "config.json").write_text(good)
        assert client.chat(HELLO, temperature=0).text == "Two here"


def test_wrong_settings_are_refused_at_the_start(names, tmp_path):
    with pytest.raises(kvmem.UnsupportedModelError, match="not a model"):
        Models.open([names[0], str(tmp_path)], None)
    with pytest.raises(kvmem.InvalidRequestError, match="single --model"):
        Models.open(names, None, revision="main")
    with pytest.raises(kvmem.InvalidRequestError, match="cannot hold the weights"):
        Models.open(names, 1000)


@pytest.mark.parametrize(
    ("sizes", "caches", "room", "share"),
    [
        ((2, 4), None, 6, 5),  # all fit
        ((8, 8), None, 12, 4),  # one at a time
        ((10, 3, 3), None, 12, 2),  # the large one, or both small ones
        ((14, 1), None, 14, 2),
        ((8, 6), 2, 14, 1),
    ],
)
def test_the_allowance_is_shared_out(sizes, caches, room, share):
    weights = {f"model {at}": size * GIB for at, size in enumerate(sizes)}
    assert share_memory(weights, 16 * GIB, caches and caches * GIB) == (room * GIB, share * GIB)


SNAPSHOT = "/hub/models--org--Big-4bit/snapshots/0a1b"
FOLDERS = ["/models/team-a/Tiny/", "/models/team-b/Tiny", "org/Small", SNAPSHOT, "./here"]


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ("/models/team-a/Tiny", [0]),
        ("/models/team-b/Tiny/", [1]),
        ("TEAM-B/tiny", [1]),
        ("Tiny", [0, 1]),
        ("b/Tiny", []),
        ("small", [2]),
        ("org/Big-4bit", [3]),
        ("big-4bit", [3]),
        ("here", [4]),
        ("~/here", [4]),
        ("/", []),
        (".", []),
    ],
)
def test_a_folder_answers_to_the_names_that_people_type(asked, found, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert matching(asked, FOLDERS) == [FOLDERS[index] for index in found]


def test_the_listed_length_is_the_one_that_fits(tiny, tmp_path):
    model = tiny(max_position_embeddings=400_000)
    with (
        kvmem.Engine(model, cache_dir=tmp_path, memory_budget="1MiB") as engine,
        in_thread(engine) as url,
        Client(url) as client,
    ):
        (entry,) = httpx.get(f"{url}/v1/models").json()["data"]
        assert entry["context_length"] == client.capacity == engine.capacity < 400_000


def test_a_fork_or_an_export_has_the_last_turn_of_any_model(names, tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "SAVE_DELAY_SECONDS", 3600)
    with (
        serving(names[:2], tmp_path / "cache", at_once=2) as (url, _),
        Client(url) as one,
        Client(url, model=names[1]) as two,
    ):
        for agent in ("forked", "exported"):
            one.chat(HELLO, agent=agent)
            two.chat(conversation(text(200), "hi"), agent=agent)
        copy = one.agents.fork("forked", "copy")
        original = one.agents.get("forked")
        assert (copy.model, copy.tokens, copy.branches) == (names[1], original.tokens, 2)

        one.agents.export("exported", tmp_path / "file")
        assert two.agents.import_(tmp_path / "file", id="imported").tokens == original.tokens

        two.chat(HELLO, agent="taken")
        with pytest.raises(kvmem.InvalidRequestError, match="already exists"):
            one.agents.fork("forked", "taken")


def test_guessed_tokens_are_summed_and_outlive_their_model(names, tmp_path, monkeypatch):
    stats = kvmem.Engine.stats
    guessed = {"guessed_tokens": 10, "used_guessed_tokens": 3}
    monkeypatch.setattr(kvmem.Engine, "stats", lambda e: dataclasses.replace(stats(e), **guessed))
    models = Models(lambda x: kvmem.Engine(x, cache_dir=tmp_path), dict.fromkeys(names, 1), 2)
    with in_thread(models, ["all", "tied:red"]) as url:
        for count, name in enumerate(names, 1):
            with Client(url, api_key="all", model=name) as client:
                client.chat(HELLO)
            seen = metrics(url, "all")
            assert seen["kvmem_guessed_tokens_total",] == 10 * count
            assert seen["kvmem_guessed_tokens_used_total",] == 3 * count
        assert len(models.loaded) == 2
        assert metrics(url, "tied")["kvmem_guessed_tokens_total",] == 0
