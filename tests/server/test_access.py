import pytest
from click.testing import CliRunner

import kvmem
from kvmem import Client
from kvmem_core.cli import main
from kvmem_core.server import run
from kvmem_core.server.access import Access
from kvmem_core.server.app import ROUTERS
from kvmem_core.server.defaults import request_defaults
from kvmem_core.server.routes import status as status_routes
from tests.server.running import as_owner, in_thread, serving
from tests.server.samples import COMPLETIONS, HELLO, metrics
from tests.tiny import conversation, text

KEYS = ["master", "red-key:red", "blue-key:blue"]
PUBLIC = {"/", "/dashboard/{name}", "/health"}


@pytest.fixture(scope="module")
def url(engine):
    with in_thread(engine, KEYS, hosts=["kvmem.example"]) as url:
        yield url


@pytest.fixture
def command(monkeypatch):
    """`kvmem serve`, stopped before it can bind anything."""

    def listen(host, port):
        raise kvmem.KVMemError(f"would listen on {host}")

    monkeypatch.setattr(run, "listen", listen)
    return lambda *words, **env: CliRunner().invoke(main, ["serve", *words], env=env).output


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example", "0"])
def test_any_address_but_loopback_needs_a_key(command, host):
    assert "needs an API key" in command("--host", host)
    assert "would listen" in command("--host", host, KVMEM_API_KEY="secret")


def test_loopback_needs_a_key_only_behind_a_proxy(command):
    assert "would listen on 127.0.0.1" in command()
    assert "would listen" in command("--host", "::1")
    assert "needs an API key" in command("--allow-host", "kvmem.example")


def test_a_key_that_went_missing_does_not_open_the_server(command, tmp_path):
    (empty := tmp_path / "keys").write_text("# none yet\n")
    assert "holds no API key" in command("--api-key-file", str(empty))
    assert "cannot read" in command("--api-key-file", str(tmp_path / "absent"))
    assert "visible ASCII" in command("--api-key", "")
    assert "namespace" in command("--api-key", "secret:")
    output = command("--api-key", "secret", "--api-key", "secret:red")
    assert "twice" in output and "secret" not in output


def test_off_loopback_any_host_is_answered_but_not_any_origin():
    access = Access.parse("0.0.0.0", ["secret"])
    access.check_site({"host": "box:8000", "origin": "http://box:8000"})
    with pytest.raises(kvmem.InvalidRequestError, match="may not call"):
        access.check_site({"host": "box:8000", "origin": "http://other.example"})


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "kvmem.example", "Origin": "https://kvmem.example"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Host": "localhost@other.example"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
    ],
)
def test_host_and_origin(http, headers, status):
    for path in ("/", "/v1/agents"):
        assert http.get(path, headers=headers | bearer("master")).status_code == status


def test_a_server_without_keys_checks_them_too(tiny, tmp_path):
    body = {"messages": HELLO, "max_tokens": 1}
    with serving(tiny(), tmp_path) as url, as_owner(url) as http:
        for headers in ({"Host": "other.example"}, {"Origin": "http://other.example"}):
            assert http.post(COMPLETIONS, json=body, headers=headers).status_code == 403
        assert http.get("/v1/agents").json()["data"] == []


@pytest.mark.parametrize("headers", [{}, bearer("wrong"), bearer("red-key:red"), bearer("maste")])
def test_every_route_with_data_needs_a_key(http, headers):
    routes = [route for router in ROUTERS for route in router.routes if route.path not in PUBLIC]
    assert len(routes) > 10
    for route in routes:
        response = http.request(min(route.methods), route.path, headers=headers)
        assert response.status_code == 401, route.path
        error = response.json()["error"]
        if route.path.startswith("/v1/messages"):  # in Anthropic's shape
            assert error["type"] == "authentication_error"
        else:
            assert error["code"] == "invalid_api_key"
    assert http.get("/health").status_code == http.get("/").status_code == 200


def test_a_client_takes_its_key_from_the_environment(url, monkeypatch):
    with Client(url) as client, pytest.raises(kvmem.InvalidRequestError, match="needs an API key"):
        client.stats()
    monkeypatch.setenv("KVMEM_API_KEY", "red-key:red")
    with Client(url) as client:
        assert client.namespace == "red"


def test_a_tied_key_neither_sees_nor_reuses_another_namespace(url, http, tmp_path):
    messages = conversation(text(300), "hi")
    red, blue, master = (Client(url, api_key=key) for key in ("red-key", "blue-key", "master"))

    def blues_view():
        paths = ("/v1/dashboard", "/v1/agents", "/v1/engine/stats")
        pages = [http.get(path, headers=bearer("blue-key")).json() for path in paths]
        return pages, metrics(url, "blue-key")

    with red, blue, master:
        before = blues_view()
        red.chat(messages, agent="planner", max_tokens=2)
        red.agents.export("planner", tmp_path / "planner")
        with pytest.raises(kvmem.InvalidRequestError):
            red.chat([])
        assert blues_view() == before

        for action in ("get", "delete", "fork", "export", "pin", "unpin", "evict", "rebuild"):
            body = {"id": "planner"} | ({"new_id": "copy"} if action == "fork" else {})
            for more, status in (({}, 404), ({"namespace": "red"}, 403)):
                path = f"/v1/agents/{action}"
                response = http.post(path, json=body | more, headers=bearer("blue-key"))
                assert response.status_code == status, action
        for call in (blue.chat, blue.stream, blue.prime, blue.count_tokens):
            with pytest.raises(kvmem.InvalidRequestError, match="tied to"):
                call(messages, namespace="red")
        with pytest.raises(kvmem.InvalidRequestError, match="tied to"):
            blue.agents.list(namespace="red")
        with pytest.raises(kvmem.InvalidRequestError, match="tied to"):
            blue.agents.import_(tmp_path / "planner", id="planted", namespace="red")
        body = {"messages": messages, "max_tokens": 2, "namespace": "red"}
        assert http.post(COMPLETIONS, json=body, headers=bearer("blue-key")).status_code == 403

        assert blue.chat(messages, agent="planner", max_tokens=2).usage.cached_tokens == 0
        assert master.chat(messages, namespace="red", max_tokens=2).usage.cached_tokens >= 256
        for key, spaces in (("blue-key", {"blue"}), ("master", {"red", "blue"})):
            seen = http.get("/v1/dashboard", headers=bearer(key)).json()
            for items in (seen["agents"], seen["turns"]):
                assert {item["namespace"] for item in items} == spaces


def test_the_server_takes_no_path_from_a_request(http, tmp_path):
    body = {"id": "planner", "path": str(tmp_path / "written")}
    response = http.post("/v1/agents/export", json=body, headers=bearer("master"))
    assert response.status_code == 400 and not list(tmp_path.iterdir())
    for name in ("..%2Fapp.py", "%2E%2E", "index.html"):
        assert http.get(f"/dashboard/{name}").status_code == 404


def test_the_dashboard_lists_a_bounded_number_of_agents(url, http, monkeypatch):
    monkeypatch.setattr(status_routes, "SHOWN_AGENTS", 1)
    with Client(url, api_key="master") as client:
        for agent in ("older", "newer"):
            client.chat(HELLO, agent=agent, max_tokens=1)
    seen = http.get("/v1/dashboard", headers=bearer("master")).json()
    assert [agent["id"] for agent in seen["agents"]] == ["newer"] and seen["tiers"]["hot"] >= 2


def test_a_wrong_volatile_is_refused_at_the_start(command):
    assert "not a regular expression" in command("--volatile", "(")
    assert request_defaults("False") == {"volatile": False}
