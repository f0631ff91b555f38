"""Write a folder, exports and a shared tier for `released/`, with the kvmem on the path.

    python tests/store/write_release.py tests/store/released/NAME

It uses only what the docs promise, so it also runs with an earlier release.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx

from kvmem import Engine
from tests.tiny import conversation, text

MODELS = Path(__file__).absolute().parent / "released" / "format-1"
KINDS = ["gemma3_text", "lfm2"]  # between them, every kind of entry
FIRST = conversation(text(200), "hello")
INPUTS = ["first", "second", "third"]


def write_agents():
    shared = Path("shared").absolute()
    shared.mkdir()
    for kind in KINDS:
        options = {"cache_dir": "cache", "remote_cache": shared.as_uri(), "prefill_chunk": 64}
        with Engine(os.path.relpath(MODELS / kind), **options) as engine:
            engine.prime(FIRST, agent=kind)
            engine.agents.pin(kind)
            engine.agents.export(kind, f"{kind}.safetensors")
            engine.flush()


def write_responses():
    command = [sys.executable, "-m", "kvmem", "serve", "--port", "0", "--cache-dir", "cache"]
    command += ["--model", os.path.relpath(MODELS / KINDS[0])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        url = re.search(r"http://[\d.:]+", server.stdout.readline())[0]
        responses = []
        for question in INPUTS:
            body = {"input": question, "prompt_cache_key": "chain", "max_output_tokens": 2}
            body["previous_response_id"] = responses[-1]["id"] if responses else None
            answer = httpx.post(f"{url}/v1/responses", json=body, timeout=120, trust_env=False)
            if answer.status_code == 200:  # the earliest release has no such route
                responses.append(answer.json())
        server.terminate()
    Path("responses.json").write_text(json.dumps(responses))


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    write_agents()
    write_responses()
