import asyncio
import dataclasses
import http.server
import inspect
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvmem
from kvmem import Client, Engine
from tests.server.running import in_thread, serving
from tests.server.samples import HELLO, ODD_NAMES, WEATHER, at_least
from tests.tiny import ask, conversation, text

SHORT = {"max_tokens": 6, "temperature": 0}


def comparable(reply):
    """Without what differs between any two runs."""
    calls = {
        name: [dataclasses.replace(call, id="") for call in getattr(reply, name)]
        for name in ("tool_calls", "invalid_tool_calls")
    }
    return dataclasses.replace(reply, timing=None, **calls)


@pytest.fixture
def dead_url():
    """A port that this test holds, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_it_has_the_engines_calls(client, engine):
    for ours, theirs in ((client, engine), (client.agents, engine.agents)):
        for name in (name for name in dir(theirs) if not name.startswith("_")):
            if name in ("submit", "asubmit", "settings_key"):  # for an engine in this process
                continue
            mine, its = getattr(ours, name), getattr(theirs, name)
            if callable(its):
                assert inspect.signature(mine).parameters == inspect.signature(its).parameters, name
            elif name != "agents":
                assert mine == its, name


_ENDLESS = at_least(400)["response_format"]["json_schema"]["schema"]
_LONG_TOOL = {"type": "function", "function": {"name": "count", "parameters": _ENDLESS}}
_FORCED = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 90}


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"top_logprobs": 320}, "logprobs"),
        ({"tools": [WEATHER], **_FORCED}, "tool_calls"),
        ({"tools": [_LONG_TOOL], **_FORCED}, "invalid_tool_calls"),
    ],
)
async def test_every_route_gives_the_engines_reply(client, engine, options, field):
    options = SHORT | options | {"agent": field}

    def settled(result):
        engine.flush()  # a reply's idle prefill changes what the next turn finds
        return result

    settled(engine.chat(HELLO, **options))
    expected = settled(engine.chat(HELLO, **options))
    assert getattr(expected, field)
    replies = [settled(client.chat(HELLO, **options))]
    replies.append(settled(await client.achat(HELLO, **options)))
    streams = [settled(list(client.stream(HELLO, **options)))]
    streams.append([chunk async for chunk in client.astream(HELLO, **options)])
    for chunks in streams:
        replies.append(reply := chunks[-1].reply)
        assert not any(chunk.reply for chunk in chunks[:-1])
        assert "".join(chunk.text for chunk in chunks) == reply.text
        assert [call for chunk in chunks for call in chunk.tool_calls] == reply.tool_calls
    for reply in replies:
        assert comparable(reply) == comparable(expected)
        assert 0 < reply.timing.first_token <= reply.timing.total


def test_prime_count_flush_and_stats(client, engine):
    messages = conversation(text(300, 1), "hi")
    primed = client.prime(messages[:1], agent="primed")
    reply = client.chat(messages, agent="primed", **SHORT)
    assert primed.text == "" and reply.usage.cached_tokens >= 300
    assert client.count_tokens(messages) == reply.usage.prompt_tokens
    assert client.count_tokens(HELLO, tools=[WEATHER]) == engine.count_tokens(
        HELLO, tools=[WEATHER]
    )
    client.flush()
    assert client.agents.get("primed").disk_bytes > 0
    assert client.stats() == engine.stats()


@pytest.mark.parametrize(
    "call",
    [
        lambda it: it.chat([]),
        lambda it: it.chat([{"role": "user", "content": object()}]),
        lambda it: it.chat(HELLO, temprature=1),
        lambda it: it.chat(HELLO, temperature=float("nan")),
        lambda it: it.stream(conversation(text(9000), "hi")),
        lambda it: asyncio.run(it.achat(HELLO, tool_choice="required")),
        lambda it: it.prime(conversation(text(9000))),
        lambda it: it.count_tokens("hello"),
        lambda it: it.agents.get("nobody"),
        lambda it: it.agents.delete(""),
        lambda it: it.agents.list(namespace=5),
        lambda it: it.agents.export("nobody", "never-written"),
        lambda it: it.agents.import_("no-such-file"),
        lambda it: it.agents.import_(__file__),
    ],
)
def test_it_raises_the_engines_errors(client, engine, call):
    with pytest.raises(kvmem.KVMemError) as expected:
        call(engine)
    with pytest.raises(kvmem.KVMemError) as raised:
        call(client)
    assert raised.type is expected.type


def test_a_prompt_beyond_the_memory_budget(tiny, tmp_path):
    with serving(tiny(), tmp_path, memory_budget="1MiB") as url, Client(url) as client:
        with pytest.raises(kvmem.CapacityError, match="memory_budget"):
            client.chat(conversation(text(8000), "hi"))
        assert client.chat(HELLO, **SHORT).text


@pytest.mark.parametrize("id", ODD_NAMES)
def test_any_text_is_an_id(client, engine, tmp_path, id):
    agents, where = client.agents, {"namespace": id}
    assert client.chat(HELLO, agent=id, **SHORT, **where).cache.agent == id
    agents.evict(id, **where)
    assert agents.get(id, **where).tier == "warm"
    agents.prefetch(id, **where)
    agents.pin(id, **where)
    assert [(a.id, a.tier, a.pinned) for a in agents.list(**where)] == [(id, "hot", True)]
    agents.unpin(id, **where)
    assert agents.rebuild(id, **where) == engine.agents.get(id, **where)
    assert agents.fork(id, id + "2", **where).id == id + "2"
    agents.export(id + "2", tmp_path / "agent", **where)
    agents.delete(id, **where)
    assert agents.import_(tmp_path / "agent", id=id, **where).id == id
    assert {agent.id for agent in agents.list(**where)} == {id, id + "2"}


def test_an_export_resumes_elsewhere_with_the_same_logits(client, tiny, tmp_path):
    messages, path = conversation(text(300, 2), "hi"), tmp_path / "agent.safetensors"
    ask(client, messages, agent="mover")
    client.agents.export("mover", path)
    assert list(tmp_path.iterdir()) == [path] and path.stat().st_mode & 0o077 == 0
    original = ask(client, messages, agent="mover")
    with serving(tiny(), tmp_path / "empty") as url, Client(url) as other:
        other.agents.import_(path)
        moved = ask(other, messages, agent="mover")
    assert moved.cache.source == "disk" and moved.logprobs == original.logprobs


def test_bad_transfers_change_nothing(client, tiny, tmp_path):
    good, bad, foreign = (tmp_path / name for name in ("good", "bad", "foreign"))
    client.chat(HELLO, agent="kept", **SHORT)
    client.agents.export("kept", good)
    bad.write_bytes(good.read_bytes()[:-100])
    with Engine(tiny(seed=1), cache_dir=tmp_path / "other") as other:
        other.chat(HELLO, agent="foreign", **SHORT)
        other.agents.export("foreign", foreign)
    before = client.agents.list()
    with pytest.raises(kvmem.StorageError, match=r"^the file is damaged"):
        client.agents.import_(bad, id="new")
    with pytest.raises(kvmem.InvalidRequestError, match="another model"):
        client.agents.import_(foreign)
    with pytest.raises(kvmem.InvalidRequestError, match="already exists"):
        client.agents.import_(good)
    for target in (tmp_path / "no" / "folder", tmp_path / "other"):
        with pytest.raises(kvmem.StorageError, match="cannot write"):
            client.agents.export("kept", target)
    assert client.agents.list() == before and not list(tmp_path.glob("*.part"))
    with (
        serving(tiny(), tmp_path / "none", disk_budget=0) as url,
        Client(url) as diskless,
        pytest.raises(kvmem.StorageError, match="disk budget"),
    ):
        diskless.agents.import_(good)


def test_threads_and_successive_event_loops(client):
    def work(number):
        agent = f"thread-{number}"
        replies = [asyncio.run(client.achat(HELLO, agent=agent, **SHORT)) for _ in range(2)]
        return {r.cache.agent for r in [*replies, client.chat(HELLO, agent=agent, **SHORT)]}

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(8))) == [{f"thread-{n}"} for n in range(8)]


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
async def test_loopback_needs_no_v1_and_no_proxy(url, dead_url, monkeypatch, suffix):
    monkeypatch.setenv("no_proxy", "")
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, dead_url)
    with Client(url + suffix) as client:
        assert client.context_length == 8192
        assert (await client.achat(HELLO, **SHORT)).text


@pytest.mark.parametrize("base_url", ["", "localhost:8000", "ftp://localhost", "http://", None])
def test_a_malformed_url(base_url):
    with pytest.raises(kvmem.InvalidRequestError, match="base_url"):
        Client(base_url)


async def test_an_unreachable_server(dead_url):
    with Client(dead_url) as client:
        with pytest.raises(kvmem.KVMemError, match="cannot reach"):
            client.chat(HELLO)
        with pytest.raises(kvmem.KVMemError, match="cannot reach"):
            await anext(client.astream(HELLO))


def test_a_server_of_another_kind():
    class Pages(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if "stats" in self.path else 502)
            self.end_headers()
            self.wfile.write(b"<html>")

    with http.server.HTTPServer(("127.0.0.1", 0), Pages) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with Client(f"http://127.0.0.1:{server.server_port}") as client:
                for call in (client.stats, client.agents.list):
                    with pytest.raises(kvmem.KVMemError, match="kvmem server"):
                        call()
        finally:
            server.shutdown()


async def test_closing_leaves_the_server_running(url, client):
    with Client(url) as closed:
        assert not closed.closed
    assert closed.closed
    with pytest.raises(kvmem.EngineClosedError):
        closed.chat(HELLO)
    with pytest.raises(kvmem.EngineClosedError):
        await closed.achat(HELLO)
    assert client.chat(HELLO, **SHORT).text


def test_the_fixture_starts_one_server_for_each_pair(serve, tiny, tmp_path):
    url = serve(tiny(), tmp_path)
    assert serve(tiny(), str(tmp_path)) == url
    with Client(url) as client:
        assert client.model == tiny()


def test_a_client_loads_neither_mlx_nor_the_server():
    code = "import sys, kvmem; kvmem.Client; print({'mlx', 'fastapi'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_volatile_comes_from_the_request_or_else_from_the_server(tiny):
    messages = conversation("Ticket 4711. Be brief.", "Hello")
    with (
        Engine(tiny(), disk_budget=0) as engine,
        in_thread(engine, volatile=r"Ticket \d+") as url,
        Client(url) as client,
    ):
        shown = [client.render(messages, volatile=asked) for asked in (None, False, "brief")]
        wanted = (r"Ticket \d+", False, "brief")
        assert shown == [engine.render(messages, volatile=each) for each in wanted]
        assert len(set(shown)) == 3
