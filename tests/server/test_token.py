"""The token that guards the stored agents on a server without API keys."""

import contextlib
import socket
import stat
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from click.testing import CliRunner

import kvmem
from kvmem import Client
from kvmem_core import token_files
from kvmem_core.cli import main
from kvmem_core.server.app import ROUTERS
from tests.server.running import in_process, serving, token_of
from tests.server.samples import COMPLETIONS, HELLO


@pytest.fixture
def stranger(url):
    headers = {"Authorization": "Bearer unused"}
    with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http:
        yield http


@contextlib.contextmanager
def squatter(host, port):
    """Another program's server. Yields the headers of the requests that reach it."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(str(self.headers))
            self.send_error(401)

    class Server(HTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except OSError:
        if host == "127.0.0.1":
            raise
        pytest.skip(f"this machine has no {host}")
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield seen
        server.shutdown()


def test_a_stranger_can_chat_but_not_see_or_change_the_agents(stranger, client):
    body = {"messages": HELLO, "max_tokens": 1, "prompt_cache_key": "private-name"}
    assert stranger.post(COMPLETIONS, json=body).is_success
    actions = ("get", "delete", "fork", "export", "import", "pin", "unpin", "evict", "rebuild")
    answers = [stranger.post(f"/v1/agents/{x}", json={"id": "private-name"}) for x in actions]
    answers += [stranger.get(path) for path in ("/v1/agents", "/v1/dashboard?model=any")]
    assert {(a.status_code, a.json()["error"]["code"]) for a in answers} == {(401, "invalid_token")}
    for route in (route for router in ROUTERS for route in router.routes if "GET" in route.methods):
        assert "private-name" not in stranger.get(route.path).text, route.path
    assert stranger.get("/metrics").is_success
    assert client.agents.get("private-name").tokens > 0


def test_a_response_is_reached_by_its_id_alone(stranger):
    ask = {"input": "Hello", "max_output_tokens": 1}
    id = stranger.post("/v1/responses", json=ask).json()["id"]
    assert stranger.post("/v1/responses", json=ask | {"previous_response_id": id}).is_success
    assert stranger.get(f"/v1/responses/{id}").json()["id"] == id
    assert stranger.delete(f"/v1/responses/{id}").json()["deleted"]


def test_a_first_call_finds_the_token_and_each_server_has_its_own(tiny, tmp_path, url, client):
    client.chat(HELLO, agent="traveller", max_tokens=1)
    client.agents.export("traveller", tmp_path / "file")
    with serving(tiny(), tmp_path / "one") as one, Client(one, api_key="unused") as other:
        assert other.agents.list() == []
        assert (
            httpx.get(f"{one}/v1/agents", headers={"x-api-key": token_of(url)}).status_code == 401
        )
    with serving(tiny(), tmp_path / "two") as two, Client(two) as other:
        assert other.agents.import_(tmp_path / "file").id == "traveller"


def test_the_command_prints_a_token_that_serves_as_a_key(url, monkeypatch, tmp_path):
    token = token_of(url)
    assert CliRunner().invoke(main, ["token", f"{url}/v1"]).output == f"{token}\n"
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))  # as for another user, or through a tunnel
    assert "no server" in CliRunner().invoke(main, ["token", url]).output
    with Client(url) as client, pytest.raises(kvmem.InvalidRequestError, match="kvmem token"):
        client.agents.list()
    with Client(url, api_key=token) as client:
        client.chat(HELLO, agent="remote", max_tokens=1)
        assert client.agents.get("remote")


def test_the_token_goes_to_no_other_address(url):
    port = httpx.URL(url).port
    assert token_of(url)
    for host in ("127.0.0.2", "kvmem.example", "localhost.example", "*"):
        assert token_files.find(host, port) is None
    assert token_files.find("127.0.0.1", port // 10) is None
    with squatter("::1", port) as seen, Client(f"http://localhost:{port}") as client:
        client.agents.list()
    assert not seen


def test_a_home_that_cannot_be_written_does_not_stop_chat(tiny, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with serving(tiny(), tmp_path / "cache") as url, Client(url) as client:
        assert client.chat(HELLO, max_tokens=1).usage.completion_tokens == 1
    assert "will not find the server's token" in caplog.text


@pytest.mark.slow
def test_a_client_follows_a_restart_and_tells_a_squatter_nothing(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def files():
        return [path for path in (tmp_path / "state").rglob("*") if path.is_file()]

    with in_process(tiny(), tmp_path / "cache") as first, Client(first.url) as client:
        (file,) = files()
        token = file.read_text()
        assert first.dashboard == f"{first.url}/?token={token}"
        assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
        assert client.agents.list() == []
        first.kill()
        first.wait()

        port = httpx.URL(first.url).port
        with squatter("127.0.0.1", port) as seen, pytest.raises(kvmem.KVMemError, match="401"):
            client.agents.list()
        assert len(seen) == 1 and token not in seen[0]

        with in_process(tiny(), tmp_path / "cache", "--port", str(port)) as second:
            assert client.agents.list() == []
            assert token not in second.dashboard and len(files()) == 1
            second.terminate()
            second.wait()
    assert not files()
