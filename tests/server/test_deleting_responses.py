"""A deleted response is gone, with the cache behind it, even if it was still streaming."""

import json

import httpx
import pytest

from kvmem import Client
from tests.server.running import serving
from tests.store.fake import contents

SECRET = "zebra-4471"
ASK = {"instructions": "Be brief.", "prompt_cache_key": "a", "max_output_tokens": 2}


@pytest.fixture
def server(tiny, tmp_path):
    with (
        serving(tiny(), tmp_path) as url,
        httpx.Client(base_url=f"{url}/v1", trust_env=False, timeout=120) as http,
        Client(url) as client,
    ):
        yield http, client


def test_the_branch_goes_with_its_response_and_no_other(server, tmp_path):
    http, client = server
    first = http.post("responses", json=ASK | {"input": "hello"}).json()["id"]
    body = ASK | {"input": [{"role": "user", "content": [{"type": "input_text", "text": SECRET}]}]}
    second = http.post("responses", json=body | {"previous_response_id": first}).json()["id"]
    other = ASK | {"input": "another conversation"}
    http.post("responses", json=other)
    client.flush()
    assert SECRET.encode() in contents(tmp_path)
    assert http.delete(f"responses/{second}").json()["deleted"]
    client.flush()
    assert SECRET.encode() not in contents(tmp_path)
    assert http.post("responses", json=other).json()["kvmem"]["cache"]["match"] == "exact"
    assert http.post("responses", json=other | {"previous_response_id": first}).status_code == 200


@pytest.mark.parametrize("deleted", ["agent", "response"])
def test_a_response_that_is_still_streaming_stores_nothing(server, tmp_path, deleted):
    http, client = server
    long = {"max_output_tokens": 400, "logit_bias": {"64": 100}, "stream": True}
    with http.stream("POST", "responses", json=ASK | long | {"input": SECRET}) as stream:
        events = (
            json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: {")
        )
        id = next(events)["response"]["id"]
        next(event for event in events if event["type"].endswith(".delta"))
        if deleted == "agent":
            client.agents.delete("a")
        else:
            assert http.delete(f"responses/{id}").json()["deleted"]
        *_, last = events
    assert last["response"]["usage"]["output_tokens"] == 400
    client.flush()
    assert http.get(f"responses/{id}").status_code == 404
    assert SECRET.encode() not in contents(tmp_path)
