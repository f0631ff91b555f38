"""One caller's requests neither block the others' nor outlive its agent."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from click.testing import CliRunner

import kvmem
from kvmem import Client
from kvmem_core.cli import main
from kvmem_core.server.http import answers, sending
from kvmem_core.server.models import Models
from tests.server.running import as_owner, in_thread, sent, serving, wait_until
from tests.server.samples import COMPLETIONS, HELLO, at_least, metrics

# The reply repeats the metadata, which then outgrows the sockets' buffers as a long reply would.
BULKY = {"input": "Hi", "max_output_tokens": 2, "stream": True, "metadata": {"a": "x" * 5_000_000}}


def test_a_caller_that_stops_reading_lets_go_of_its_model(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sending, "STALL_SECONDS", 0.2)
    first, second = tiny(), tiny("qwen3")
    models = Models(lambda name: kvmem.Engine(name, cache_dir=tmp_path), {first: 1, second: 1}, 1)
    with in_thread(models) as url, sent(url, "/v1/responses", BULKY):
        wait_until(lambda: ("kvmem_failures_total", "499") in metrics(url))
        with Client(url, model=second) as client:
            assert client.chat(HELLO, max_tokens=1, timeout=60).model == second


async def test_a_slow_reader_gets_whole_events(monkeypatch):
    monkeypatch.setattr(sending, "STALL_SECONDS", 1)
    monkeypatch.setattr(answers, "KEEP_ALIVE_SECONDS", 0.01)
    event = {"text": "x" * 2_000_000}
    received = []

    async def events():
        yield event

    async def link(message):  # the whole event takes longer than the limit
        received.append(message.get("body", b""))
        await asyncio.sleep(len(received[-1]) / 1_600_000)

    stream = answers.EventStream(events(), failed=None)
    await stream({"path": COMPLETIONS}, asyncio.Event().wait, sending.Sender(link))
    assert json.loads(b"".join(received).split(b"\n\n")[0].removeprefix(b"data: ")) == event


def test_slow_flushes_do_not_hold_up_the_status(engine, http, monkeypatch):
    disk, flushing = threading.Event(), []
    monkeypatch.setattr(engine, "flush", lambda: (flushing.append(1), disk.wait()))
    with ThreadPoolExecutor(45) as threads:
        try:
            for _ in range(45):
                threads.submit(http.post, "/v1/engine/flush")
            wait_until(lambda: len(flushing) >= 40)  # all the threads that routes share
            for path in ("/health", "/metrics", "/v1/engine/stats", "/v1/dashboard", "/"):
                assert http.get(path, timeout=20).is_success, path
        finally:
            disk.set()


def test_a_long_step_does_not_hold_up_the_status(engine, client, http):
    client.chat(HELLO, agent="listed", max_tokens=1)
    stepping, done = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as threads:
        try:
            threads.submit(engine._worker.call, lambda _: (stepping.set(), done.wait()))
            stepping.wait()
            assert http.get("/metrics", timeout=20).is_success
            assert "listed" in http.get("/v1/dashboard", timeout=20).text
        finally:
            done.set()


def test_endless_headers_are_refused(url):
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=20) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nX-Long: " + b"x" * 70_000)
        assert connection.recv(100).split()[1] == b"400"


def test_a_deleted_agent_leaves_the_recent_requests(tiny, tmp_path):
    def names():
        seen = http.get("/v1/dashboard").json()
        turns = [turn["cache"]["agent"] for turn in seen["turns"]]
        return sorted(turns + [failure["agent"] for failure in seen["failures"]])

    model = tiny(max_position_embeddings=400_000)
    with serving(model, tmp_path) as url, Client(url) as client, as_owner(url) as http:
        for agent in ("gone", "kept", "removed-elsewhere"):
            client.chat(HELLO, agent=agent, max_tokens=1)
            with pytest.raises(kvmem.InvalidRequestError):
                client.chat([], agent=agent)
        scoped = client.chat(HELLO, agent="gone", user="ann", max_tokens=1).cache.agent
        with pytest.raises(kvmem.InvalidRequestError):
            client.chat([], agent="gone", user="ann")
        assert names() == sorted(2 * ["gone", scoped, "kept", "removed-elsewhere"])

        running = {"messages": HELLO, "prompt_cache_key": "gone", **at_least(200_000)}
        with sent(url, COMPLETIONS, running):
            wait_until(lambda: client.stats().running)
            client.agents.delete("gone")
        wait_until(lambda: ("kvmem_failures_total", "499") in metrics(url))
        client.agents.delete(scoped)
        client.flush()
        command = ["agents", "rm", "removed-elsewhere", "--cache-dir", str(tmp_path)]
        assert CliRunner().invoke(main, command).exit_code == 0
        assert names() == ["kept", "kept"]
        assert metrics(url)["kvmem_turn_seconds_count",] == 4
