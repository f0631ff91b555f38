"""`kvmem launch`, with a stand-in for each client. tests/long/coding_agents.py runs real ones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from click.testing import CliRunner

from kvmem_core.cli import main
from kvmem_core.cli.launch.clients import CLIENTS
from tests.server.running import serving

# Records what it was given, and what the server answers with and without the key.
STAND_IN = """
import json, os, pathlib, re, sys, urllib.request
values = [*sys.argv[1:], *os.environ.values()]
paths = [v for v in values if re.search(r"launch[^/]*/\\w+\\.js(on)?$", v)]
files = {path: pathlib.Path(path).read_text() for path in paths}
seen = {"arguments": sys.argv[1:], "environment": dict(os.environ), "files": files}
url = re.search(r"http://127.0.0.1:\\d+", json.dumps(seen))[0]
key = os.environ.get("KVMEM_LAUNCH_KEY") or os.environ["ANTHROPIC_AUTH_TOKEN"]
request = urllib.request.Request(url + "/v1/models", headers={"x-api-key": key})
seen |= {"url": url, "key": key, "model": json.load(urllib.request.urlopen(request))["data"][0]}
pathlib.Path(os.environ["SEEN"]).write_text(json.dumps(seen))
sys.exit(7)
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    for client in CLIENTS:
        (tmp_path / client).write_text(f"#!{sys.executable} -S\n{STAND_IN}")
        (tmp_path / client).chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    monkeypatch.setenv("SEEN", str(tmp_path / "seen.json"))
    for name in ("KVMEM_API_KEY", "KVMEM_MODEL", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(max_position_embeddings=4321)


@pytest.fixture(scope="module")
def url(model, tmp_path_factory):
    with serving(model, tmp_path_factory.mktemp("cache")) as url:
        httpx.get(f"{url}/v1/models", trust_env=False)  # which publishes its token
        yield url


def launch(*arguments):
    return CliRunner().invoke(main, ["launch", *arguments], catch_exceptions=False)


def seen():
    return json.loads(Path(os.environ["SEEN"]).read_text())


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_gets_the_running_server_and_its_true_context(url, model, client):
    assert launch(client, "--model", model, "--", "--print", "a b").exit_code == 7
    given = seen()
    assert (given["url"], given["arguments"][-2:]) == (url, ["--print", "a b"])
    settings = [given["arguments"], given["files"], given["environment"]]
    assert "4321" in json.dumps(settings).replace(url, "")
    assert given["environment"]["NO_PROXY"] == "127.0.0.1"
    assert not any(map(os.path.exists, given["files"]))


def test_its_own_server_has_a_secret_key_and_stops_with_the_client(url, model):
    result = launch("codex", "--model", model, "--context-length", "1234")
    given = seen()
    assert given["url"] != url and given["model"]["context_length"] == 1234
    assert len(given["key"]) > 30 and given["key"] not in " ".join(given["arguments"])
    assert "needs a context of about" in result.stderr
    with pytest.raises(httpx.ConnectError):
        httpx.get(given["url"], trust_env=False)


@pytest.mark.parametrize("client", ["codex", "pi"])
def test_the_printed_settings_are_a_script_that_does_the_same(url, client, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    script = launch(client, "--url", url, "--print", "--", "it's").stdout
    assert not (tmp_path / "seen.json").exists()
    assert subprocess.run(["sh", "-c", script], check=False).returncode == 7
    assert (seen()["url"], seen()["arguments"][-1]) == (url, "it's")


def test_the_machines_own_qwen_settings_still_hold(url, tmp_path, monkeypatch):
    original = tmp_path / "settings.json"
    original.write_text('{"general": {"vimMode": true}, "tools": {"sandbox": true}}')
    monkeypatch.setenv("QWEN_CODE_SYSTEM_SETTINGS_PATH", str(original))
    launch("qwen", "--url", url)
    (settings,) = map(json.loads, seen()["files"].values())
    assert settings["tools"] == {"sandbox": True}
    assert settings["general"] == {"vimMode": True, "enableAutoUpdate": False}


def test_qwen_gets_no_proxy_since_it_would_send_loopback_there(url, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://localhost:1")
    launch("qwen", "--url", url)
    assert seen()["environment"]["HTTPS_PROXY"] == ""


def test_what_cannot_work_is_named(url, tmp_path, monkeypatch):
    assert "not other" in launch("pi", "--url", url, "--model", "other").stderr
    assert "--kv-bits sets up a new server" in launch("pi", "--url", url, "--kv-bits", "8").stderr
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    assert "npm install -g @openai/codex" in launch("codex").stderr
