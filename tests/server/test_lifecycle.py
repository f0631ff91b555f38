"""Callers that leave, a full queue, and stopping the server."""

import asyncio
import signal
import socket
import subprocess
import sys

import httpx
import pytest
from click.testing import CliRunner

import kvmem
from kvmem import Client, Engine
from kvmem_core.cli import main
from tests.server.running import in_process, in_thread, sent, wait_until
from tests.server.samples import COMPLETIONS, HELLO, at_least, metrics
from tests.tiny import conversation, text

LONG = 200_000  # tokens, which would take a tiny model many minutes
LONG_REPLY = {"messages": HELLO, **at_least(LONG)}
LONG_PROMPT = {"messages": conversation(text(LONG), "hi")}


@pytest.fixture(scope="module")
def roomy(tiny):
    return tiny(max_position_embeddings=2 * LONG)


@pytest.fixture(scope="module")
def engine(roomy):
    with Engine(roomy, disk_budget=0) as engine:
        yield engine


@pytest.fixture(scope="module")
def url(engine):
    with in_thread(engine, max_requests=2) as url:
        yield url


def running(engine, count):
    wait_until(lambda: engine.stats().running == count)


def finished(url):
    return metrics(url)["kvmem_turn_seconds_count",]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, LONG_REPLY),
        (COMPLETIONS, LONG_REPLY | {"stream": True}),
        (COMPLETIONS, LONG_PROMPT | {"stream": True}),
        ("/v1/engine/chat", LONG_PROMPT),
        ("/v1/engine/prime", LONG_PROMPT),
    ],
    ids=["reply", "stream", "stream in prefill", "prefill", "prime"],
)
def test_a_disconnect_cancels(url, engine, path, body):
    turns, abandoned = finished(url), metrics(url).get(("kvmem_failures_total", "499"), 0)
    with sent(url, path, body):
        running(engine, 1)
    running(engine, 0)
    wait_until(lambda: metrics(url).get(("kvmem_failures_total", "499")) == abandoned + 1)
    assert finished(url) == turns


async def test_leaving_a_clients_call_cancels(url, engine, client):
    turns = finished(url)
    for _ in client.stream(**LONG_REPLY):
        break
    running(engine, 0)
    async for _ in client.astream(**LONG_REPLY):
        break
    await asyncio.to_thread(running, engine, 0)
    task = asyncio.create_task(client.achat(**LONG_REPLY))
    await asyncio.to_thread(running, engine, 1)
    task.cancel()
    await asyncio.to_thread(running, engine, 0)
    assert finished(url) == turns


def test_a_full_queue(url, engine, client, http):
    with sent(url, COMPLETIONS, LONG_REPLY), sent(url, COMPLETIONS, LONG_REPLY):
        running(engine, 2)
        response = http.post(COMPLETIONS, json={"messages": HELLO, "stream": True})
        assert (response.status_code, response.json()["error"]["code"]) == (429, "queue_full")
        assert response.headers["retry-after"]
        with pytest.raises(kvmem.CapacityError, match="queue is full"):
            client.chat(HELLO)
        assert client.stats().running == 2
    running(engine, 0)
    assert client.chat(HELLO, max_tokens=1).usage.completion_tokens == 1


def test_an_engine_that_ends_fails_its_streams_and_stops_the_server(roomy):
    with Engine(roomy, disk_budget=0) as engine, in_thread(engine) as url, Client(url) as client:
        chunks = client.stream(**LONG_REPLY)
        engine.close()
        with pytest.raises(kvmem.EngineClosedError):
            list(chunks)
        wait_until(lambda: refuses(url))


def refuses(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx.URL(url).port)) != 0


def test_sigterm_drains_saves_and_exits(roomy, tmp_path):
    """With keys from a file and from the environment, since a process is slow to start."""
    (keys := tmp_path / "keys").write_bytes("# team\r\nfiled:团队\r\n".encode("utf-8-sig"))
    arguments = ["--api-key-file", str(keys), "--drain-seconds", "600"]
    with (
        in_process(roomy, tmp_path / "cache", *arguments, KVMEM_API_KEY="a,b:two") as server,
        Client(server.url, api_key="filed") as client,
        Client(server.url, api_key="b") as other,
    ):
        assert (client.namespace, other.namespace) == ("团队", "two")
        endless = other.stream(**LONG_REPLY)
        chunks = client.stream(HELLO, agent="drained", **at_least(200), max_tokens=200)
        server.send_signal(signal.SIGTERM)
        wait_until(lambda: refuses(server.url))
        assert list(chunks)[-1].reply.usage.completion_tokens == 200
        assert server.poll() is None
        server.send_signal(signal.SIGTERM)  # a second signal ends the wait
        with pytest.raises(kvmem.EngineClosedError):
            list(endless)
        assert server.wait() == 0
    with Engine(roomy, cache_dir=tmp_path / "cache", namespace="团队") as engine:
        assert engine.agents.get("drained").tokens > 200


def test_a_port_in_use_is_reported_before_the_model_loads(url, tmp_path):
    arguments = ["serve", "--model", str(tmp_path), "--port", str(httpx.URL(url).port)]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 1 and "cannot listen on 127.0.0.1" in result.output


def test_a_missing_extra_gives_the_install_line():
    code = "import sys; sys.modules['fastapi'] = None; from kvmem_core.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "serve"], capture_output=True, text=True)
    assert done.returncode == 1 and 'pip install ".[server]"' in done.stderr
    assert "Traceback" not in done.stderr
