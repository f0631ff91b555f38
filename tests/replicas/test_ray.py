"""Two replicas on Ray Serve, each with its own cache folder, over a real S3 server.

The tests share one cluster, and the last three take it apart.
"""

import contextlib
import importlib.util
import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from kvmem import Client, Engine, EngineClosedError, InvalidRequestError
from kvmem_core.store.store import Store
from tests.helpers import follow_up
from tests.remote import s3 as seaweed
from tests.replicas.cluster import CPUS, Cluster
from tests.server.running import sent, wait_until
from tests.server.samples import COMPLETIONS, HELLO, at_least, metrics
from tests.tiny import conversation, text

READY = seaweed.INSTALLED and importlib.util.find_spec("ray")
pytestmark = pytest.mark.skipif(
    not READY and not os.environ.get("KVMEM_TEST_SERVICES"),
    reason="needs the ray extra and SeaweedFS's `weed`, which .ci/run installs",
)

KEY = "admin-key"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
BRIEF = {"max_tokens": 4, "temperature": 0}
LONG = 200_000  # tokens, which would take a tiny model many minutes


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with seaweed.S3(tmp_path_factory.mktemp("s3")) as s3:
        yield s3


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(max_position_embeddings=2 * LONG)


@pytest.fixture(scope="module")
def cluster(model, s3, tmp_path_factory):
    args = {"model": model, "num_replicas": CPUS, "remote_cache": s3.url()}
    args |= {"api_key": [KEY, "team-key:team"], "max_requests": 8}
    [port] = seaweed.free_ports(1)
    with Cluster(tmp_path_factory.mktemp("cluster"), port, args, s3.environment) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster.url, api_key=KEY) as client:
        yield client


@pytest.fixture
def http(cluster):
    with httpx.Client(base_url=cluster.url, timeout=120, trust_env=False) as http:
        yield http


@pytest.fixture
def elsewhere(model, s3, tmp_path, monkeypatch):
    """Opens an engine that has nothing but the shared tier in common with the replicas."""
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    folders = (tmp_path / str(number) for number in itertools.count())
    return lambda: Engine(model, cache_dir=next(folders), remote_cache=s3.url())


def holders(cluster, agent):
    """The process ids of the replicas that have it on disk."""
    found = []
    for pid, folder in cluster.caches().items():
        with contextlib.closing(Store(folder, 1 << 30)) as store:
            found += [pid] * len(store.list_agents(None, agent))
    return found


def names_by_replica(cluster, client, prefix, count):
    """`count` unused ids for each replica. Ray draws the replicas' places on its ring by lot."""
    names = {pid: [] for pid in cluster.caches()}
    for name in (f"{prefix}-{number}" for number in range(100)):
        client.prime(HELLO, agent=name)
        client.flush()
        [pid] = holders(cluster, name)
        client.agents.delete(name)
        names[pid].append(name)
        if all(len(found) >= count for found in names.values()):
            return {pid: found[:count] for pid, found in names.items()}
    pytest.fail(f"a replica gets next to no agents: {names}")


def test_ray_listens_on_loopback_only(cluster):
    assert {address.removeprefix("::ffff:") for address in cluster.listening} == {"127.0.0.1"}


def test_keys_sites_and_errors_are_the_servers(cluster, client, http):
    def refusal(method, path, **request):
        response = http.request(method, path, **request)
        assert response.headers["x-content-type-options"] == "nosniff"
        return response.status_code, response.json()["error"]["code"]

    assert http.get("/health").status_code == http.get("/").status_code == 200
    for route in (("POST", COMPLETIONS), ("GET", "/metrics"), ("GET", "/v1/models")):
        assert refusal(*route) == (401, "invalid_api_key")
    http.headers.update(AUTHORIZED)
    assert refusal("GET", "/", headers={"Host": "evil.example"}) == (403, "host_not_allowed")
    assert refusal("GET", "/", headers={"Origin": "http://a.example"})[1] == "origin_not_allowed"
    assert refusal("GET", "/v1/nothing") == (404, "unknown_url")
    assert refusal("POST", COMPLETIONS, content="{") == (400, "invalid_json")
    assert refusal("POST", COMPLETIONS, json={"messages": 3}) == (400, "invalid_request")
    with Client(cluster.url, api_key="team-key") as team:
        team.chat(HELLO, agent="ours", **BRIEF)
        client.chat(HELLO, agent="theirs", **BRIEF)
        assert [agent.id for agent in team.agents.list()] == ["ours"]
        with pytest.raises(InvalidRequestError, match="tied to the namespace"):
            team.agents.delete("theirs", namespace="default")


def test_every_way_to_name_an_agent_reaches_one_replica(cluster, client, http):
    sdk = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=KEY, http_client=http, max_retries=0)
    for number in range(5):
        messages, name = conversation(text(100, 100 + number), "Hello"), f"研究员 {number}"
        ask = {"model": "any", "messages": messages, **BRIEF}
        first = client.chat(messages, agent=name, **BRIEF)
        keyed = sdk.chat.completions.create(
            prompt_cache_key=name, extra_headers={"X-Session-ID": "other"}, stream=True, **ask
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in keyed) == first.text
        headers = AUTHORIZED | {"X-Session-ID": name.encode()}
        assert http.post(COMPLETIONS, json=ask, headers=headers).is_success
        unnamed = sdk.chat.completions.create(**ask).kvmem["cache"]["agent"]
        assert client.chat(follow_up(messages, first, "More"), **BRIEF).cache.agent == unnamed
        client.agents.prefetch(unnamed)
        client.flush()
        assert len(holders(cluster, name)) == len(holders(cluster, unnamed)) == 1


def test_a_response_is_continued_on_any_replica(cluster, client, http):
    sdk = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=KEY, http_client=http, max_retries=0)
    ask = {"model": "any", "input": text(200, 7), "max_output_tokens": 4}
    [here], [there] = names_by_replica(cluster, client, "responder", 1).values()
    first = sdk.responses.create(**ask, prompt_cache_key=here)
    # With no id, it follows its agent. With another, its history follows it.
    second = sdk.responses.create(**ask, previous_response_id=first.id)
    assert (second.kvmem["cache"]["agent"], second.kvmem["cache"]["source"]) == (here, "memory")
    moved = sdk.responses.create(**ask, previous_response_id=first.id, prompt_cache_key=there)
    assert moved.usage.input_tokens == second.usage.input_tokens > 400
    client.flush()
    assert len(holders(cluster, here)) == 1 and holders(cluster, here) != holders(cluster, there)
    assert sdk.responses.retrieve(moved.id) == moved
    sdk.responses.delete(moved.id)
    client.agents.delete(here)
    for gone in (moved, second):
        with pytest.raises(openai.NotFoundError):
            sdk.responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError, match="no response"):
            sdk.responses.create(**ask, previous_response_id=gone.id)


def test_messages_reach_their_agents_replica(cluster, client, http):
    assert http.post("/v1/messages", json={}).json()["type"] == "error"  # the front's own refusal
    for number in range(4):
        body = {"system": text(100, 500 + number), "messages": HELLO[1:], **BRIEF}
        answer = http.post("/v1/messages", json=body, headers={"x-api-key": KEY}).json()
        client.chat(HELLO, agent=(agent := answer["kvmem"]["cache"]["agent"]), **BRIEF)
        client.flush()
        assert len(holders(cluster, agent)) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(cluster, client, stream):
    body = {"messages": HELLO, "stream": stream, **at_least(LONG)}
    with sent(cluster.url, COMPLETIONS, body, key=KEY):
        wait_until(lambda: client.stats().running == 1)
    wait_until(lambda: client.stats().running == 0)


def test_a_replica_batches_its_requests_and_refuses_more(cluster, client, http):
    body = {"messages": HELLO, "prompt_cache_key": "busy", **at_least(LONG)}
    with contextlib.ExitStack() as requests:
        for _ in range(8):
            requests.enter_context(sent(cluster.url, COMPLETIONS, body, key=KEY))
        wait_until(lambda: client.stats().running == 8)
        response = http.post(COMPLETIONS, json=body, headers=AUTHORIZED)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    wait_until(lambda: client.stats().running == 0)


def test_deleting_an_agent_erases_every_copy(cluster, client, elsewhere, tmp_path):
    messages = conversation(text(300, 200), "Hello")
    [original], [copy] = names_by_replica(cluster, client, "erased", 1).values()
    client.chat(messages, agent=original, **BRIEF)
    # A fork is made on its source's replica, and speaks on its own.
    client.agents.fork(original, copy)
    client.flush()
    assert client.chat(messages, agent=copy, **BRIEF).cache.source == "remote"
    client.flush()
    assert len(holders(cluster, copy)) == 2
    assert [agent.id for agent in client.agents.list()].count(copy) == 1
    client.agents.export(copy, tmp_path / "copy")

    for name in (original, copy):
        client.agents.delete(name)
        assert holders(cluster, name) == []
    with pytest.raises(InvalidRequestError, match=copy):
        client.agents.delete(copy)
    with elsewhere() as engine:
        assert engine.chat(messages, agent=copy, **BRIEF).usage.cached_tokens == 0
        engine.agents.delete(copy)

    client.agents.import_(tmp_path / "copy", id=copy)
    assert client.chat(messages, agent=copy, **BRIEF).usage.cached_tokens >= 300


def test_agents_keep_their_replica_and_outlive_it(cluster, client):
    placed = names_by_replica(cluster, client, "agent", 4)
    names = [name for group in placed.values() for name in group]
    prompts = {name: conversation(text(1500, seed), "Begin") for seed, name in enumerate(names)}
    seen = {}

    def turn(name):
        """Returns the reply, and whether the last turn's whole prompt came from memory."""
        reply = client.chat(prompts[name], agent=name, **BRIEF)
        whole = name in seen and reply.usage.cached_tokens >= seen[name]
        seen[name] = reply.usage.prompt_tokens
        prompts[name] = follow_up(prompts[name], reply, text(30, len(prompts[name])))
        return reply, whole and reply.cache.source == "memory"

    def served():
        samples = metrics(cluster.url, KEY).items()
        return {key[1]: count for key, count in samples if key[0] == "kvmem_turn_seconds_count"}

    before = served()
    with ThreadPoolExecutor(len(names)) as threads:
        rounds = []
        for _ in range(5):
            rounds.append(list(threads.map(turn, names)))
            # A turn that comes before the idle prefill of the last reply may lose a page.
            client.flush()
    first, *later = rounds
    assert all(reply.usage.cached_tokens < 64 for reply, _ in first)
    hits = [hit for replies in later for _, hit in replies]
    print(f"{sum(hits)} of {len(hits)} later turns found their whole history in memory")
    assert sum(hits) >= 0.9 * len(hits)
    assert [count - before[replica] for replica, count in served().items()] == [20, 20]

    (victim, moved), (survivor, stayed) = placed.items()
    client.flush()
    gauges = metrics(cluster.url, KEY)
    assert [gauges["kvmem_pending_uploads", replica] for replica in before] == [0, 0]
    interrupted = client.stream(prompts[moved[0]], agent=moved[0], **at_least(LONG))
    os.kill(victim, signal.SIGKILL)
    with pytest.raises(EngineClosedError, match="replica is lost"):
        list(interrupted)
    for name in moved:
        reply, _ = turn(name)
        print(f"{name}: {reply.cache.source}, {reply.usage}")
        assert reply.cache.source == "remote"
        assert reply.usage.cached_tokens >= 0.9 * reply.usage.prompt_tokens
    assert all(turn(name)[1] for name in stayed + moved)
    client.flush()
    assert all(survivor in holders(cluster, name) for name in moved)


def test_a_replica_whose_engine_dies_is_replaced(cluster, client):
    messages = conversation(text(300, 300), "Hello")
    client.chat(messages, agent="unlucky", **BRIEF)
    client.flush()
    [pid] = holders(cluster, "unlucky")
    os.kill(pid, signal.SIGUSR1)

    def resumed():
        with contextlib.suppress(EngineClosedError):
            return client.chat(messages, agent="unlucky", **BRIEF).cache.source == "remote"

    wait_until(resumed, 300, pause=0.5)


def test_stopping_saves_and_uploads(cluster, client, elsewhere):
    messages = conversation(text(300, 400), "Hello")
    client.chat(messages, agent="last", **BRIEF)
    cluster.stop()
    with elsewhere() as engine:
        reply = engine.chat(messages, agent="last", **BRIEF)
    assert reply.cache.source == "remote" and reply.usage.cached_tokens >= 300
