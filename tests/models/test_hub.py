"""Downloading a model, from a stand-in for the hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvmem import Engine, UnsupportedModelError

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
FILES = ["config.json", *SHARDS]
ADVICE = "You must have access to it and be authenticated to access it. Please log in."
LOCATE = """
import sys
from kvmem_core.model.files import locate
for line in sys.stdin:
    model, *revision = line.split()
    try:
        folder = locate(model, revision=revision[0] if revision else None)
        print(folder.name, *sorted(path.name for path in folder.iterdir()), flush=True)
    except Exception as error:
        print(type(error).__name__, error, flush=True)
"""


class Hub(BaseHTTPRequestHandler):
    """Each file holds its commit and its name. `server.refused` are answered with an error."""

    def do_GET(self):
        self.server.requests += 1
        parts = self.path.partition("?")[0].split("/")
        commit = next((c for name, c in COMMITS.items() if {name, c} & set(parts)), None)
        if "absent" in parts:
            self.answer(404, "", **{"X-Error-Code": "RepoNotFound"})
        elif not commit:
            self.answer(404, "", **{"X-Error-Code": "RevisionNotFound"})
        elif "revision" in parts:
            files = [{"rfilename": name} for name in FILES]
            self.answer(200, json.dumps({"id": "a/b", "sha": commit, "siblings": files}))
        elif "tree" in parts:
            files = [{"type": "file", "path": n, "size": 40 + len(n), "oid": n} for n in FILES]
            self.answer(200, json.dumps(files))
        elif "gated" in parts:
            self.answer(401, "", **{"X-Error-Code": "GatedRepo", "X-Error-Message": ADVICE})
        elif parts[-1] in self.server.refused:
            self.answer(403, "")
        else:
            body = commit + parts[-1]
            tag = hashlib.sha1(body.encode()).hexdigest()
            self.answer(200, body, **{"X-Repo-Commit": commit, "ETag": tag})

    do_HEAD = do_GET

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())


@pytest.fixture(scope="module")
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.refused, server.requests = [], 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def locate(hub, tmp_path_factory):
    """In a process of its own, since the hub's client reads its address at import."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    variables |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path_factory.mktemp("hub")),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", LOCATE], env=variables, **pipes) as process:

        def ask(line):
            print(line, file=process.stdin, flush=True)
            return process.stdout.readline()

        yield ask


def test_each_revision_is_downloaded_once(locate, hub):
    for _ in range(2):
        before = hub.requests
        assert locate("some/model").split() == [COMMITS["main"], *FILES]
        assert locate("some/model v1").split() == [COMMITS["v1"], *FILES]
    assert hub.requests == before
    assert "Revision Not Found" in locate("some/model v2")


def test_a_gated_models_error_keeps_the_advice(locate):
    error = locate("gated/model")
    assert error.startswith("UnsupportedModelError") and ADVICE in error


def test_a_name_that_the_hub_lacks_says_what_to_try(locate):
    error = locate("absent/model")
    assert "Hugging Face has no such model" in error and "mlx-community/" in error


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("llama3.2:3b", "one of Ollama's names"),
        ("ollama/llama3.2", "one of Ollama's names"),
        ("gpt-4o", "a hosted model"),
        ("openai:gpt-4o", "a hosted model"),
        ("anthropic/claude-sonnet-4-6", "a hosted model"),
        ("some/Model-GGUF", "is in GGUF"),
        ("hf.co/some/Model-GGUF:Q4_K_M", "is in GGUF"),
        ("./model.Q4_K_M.gguf", "is in GGUF"),
        ("https://huggingface.co/some/model/tree/main", "give the id alone: some/model"),
        ("~/no/such/model", "there is no folder /"),
    ],
)
def test_a_name_of_another_kind_is_explained_without_asking_the_hub(locate, hub, name, cause):
    before = hub.requests
    assert cause in locate(name)
    assert hub.requests == before


def test_open_models_with_similar_names_are_downloaded(locate):
    for name in ("openai/gpt-oss-20b", "gpt2", "google/gemma-3-1b-it", "some/Model-GGUF-mlx"):
        assert locate(name).split() == [COMMITS["main"], *FILES]


def test_a_folders_faults_are_named(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "Models [backup]" / "llama")
    weights = folder / "model.safetensors"

    def refusal(model=folder):
        with pytest.raises(UnsupportedModelError) as error:
            Engine(model)
        return str(error.value)

    assert f"did you mean {folder}?" in refusal(folder.with_name("lama"))
    assert "give the folder" in refusal(weights)
    weights.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    assert "model.safetensors is a Git LFS pointer" in refusal()
    shard = weights.rename(folder / SHARDS[1])
    assert f"lacks {SHARDS[0]}" in refusal()
    shard.unlink()
    assert "has no model*.safetensors" in refusal()
    (folder / "model.gguf").touch()
    assert "GGUF files only" in refusal()


def test_an_interrupted_download_goes_on(locate, hub):
    hub.refused.append(SHARDS[1])
    assert locate("large/model").startswith("UnsupportedModelError")
    hub.refused.clear()
    assert locate("large/model").split() == [COMMITS["main"], *FILES]


def test_a_folder_has_no_revisions(tiny):
    with pytest.raises(UnsupportedModelError, match="revision is for a hub id"):
        Engine(tiny(), revision="v1")
