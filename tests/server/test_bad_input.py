import copy
import json
import random
import socket
from typing import Annotated

import httpx
import pytest
from pydantic import BeforeValidator

from kvmem import InvalidRequestError
from kvmem_core.server.http import bodies
from kvmem_core.validation import Model, validate
from tests.server.samples import COMPLETIONS, HELLO, ODD_NAMES, WEATHER, json_format

PATHS = [COMPLETIONS, "/v1/engine/chat", "/v1/engine/stream", "/v1/agents/get"]


def raw_status(url, head):
    """The answer to a request whose body never comes."""
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=120) as connection:
        connection.sendall(
            f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\n{head}\r\n\r\n".encode()
        )
        return int(connection.recv(4096).split()[1])


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"messages": [', 400, "not valid JSON"),
        (b'{"a": "\xff"}', 400, "not valid JSON"),
        ('{"a": 1}'.encode("utf-16"), 400, "not valid JSON"),
        (b'{"temperature": NaN}', 400, "NaN"),
        (b'{"seed": ' + b"9" * 5000 + b"}", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"a":' * 100_000, 400, "nested"),
        (b'["\\\\",' + b"[" * 200 + b"]" * 201, 400, "nested"),
        (b"[" + b"0," * 1_000_001 + b"0]", 413, "JSON values"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_body(http, path, body, status, words):
    response = http.post(path, content=body)
    assert response.status_code == status and words in response.json()["error"]["message"]


def test_brackets_inside_strings_are_text(http):
    body = {"messages": [{"role": "user", "content": '\\"[{' * 300 + "\\"}], "max_tokens": 1}
    assert http.post(COMPLETIONS, content=json.dumps(body).encode("utf-8-sig")).status_code == 200


def test_an_oversized_body(http, url, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_BODY_BYTES", 1 << 20)
    assert raw_status(url, f"Content-Length: {bodies.MAX_BODY_BYTES + 1}") == 413
    response = http.post(COMPLETIONS, content=(b" " * 2**20 for _ in range(33)))
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")
    assert http.get("/health").status_code == 200


def test_a_body_that_stalls(url, monkeypatch):
    monkeypatch.setattr(bodies, "STALL_SECONDS", 0.01)
    assert raw_status(url, "Content-Length: 10") == 408


def test_an_error_does_not_echo_a_large_value(http):
    response = http.post(COMPLETIONS, json={"messages": HELLO, "seed": "x" * 100_000})
    assert response.status_code == 400 and len(response.content) < 5000


def test_a_wrong_method(http):
    response = http.get(COMPLETIONS)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
CHAT = {
    "messages": [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "rain"},
        {"role": "user", "name": "critic", "content": "So?"},
    ],
    "tools": [WEATHER],
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
    "parallel_tool_calls": True,
    "response_format": json_format({"type": "array", "items": {"type": "string"}, "maxItems": 2}),
    **{"temperature": 1, "top_p": 0.9, "top_k": 5, "min_p": 0, "seed": 1, "stop": ["x"]},
    **{"presence_penalty": 0.5, "top_logprobs": 2, "namespace": "fuzz"},
}
OPENAI = {"model": "m", "n": 1, "logprobs": True, "reasoning_effort": "low", "stream": False}
OPENAI |= {"stream_options": {"include_usage": True}, "prompt_cache_key": "fuzz"}
_FUNCTION, _SCHEMA = WEATHER["function"], CHAT["response_format"]["json_schema"]
RESPONSES = {
    "instructions": "Be brief.",
    "input": [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "A"}]},
        {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": "rain"},
    ],
    "tools": [{"type": "function", **_FUNCTION}],
    "tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "weather"}]},
    "text": {"format": {"type": "json_schema", **_SCHEMA}},
    **{"reasoning": {"effort": "low", "summary": "auto"}, "previous_response_id": None},
    **{"include": ["reasoning.encrypted_content"], "metadata": {"a": "b"}, "top_logprobs": 1},
    **{"model": "m", "namespace": "fuzz", "chat_template_kwargs": {"a": 1}},
}
_USE = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
_RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": "rain", "is_error": False}
MESSAGES = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, _USE]},
        {"role": "user", "content": [_RESULT, {"type": "text", "text": "So?"}]},
    ],
    "tools": [{"name": "weather", "input_schema": _FUNCTION["parameters"]}],
    "tool_choice": {"type": "tool", "name": "weather"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", **_SCHEMA}},
    **{"thinking": {"type": "enabled", "budget_tokens": 5}, "stop_sequences": ["x"]},
}
ACTIONS = ("get", "export", "pin", "unpin", "prefetch", "evict", "rebuild", "delete", "import")
TARGETS = [
    *[("/v1/responses", RESPONSES | {"stream": stream}) for stream in (False, True)] * 4,
    *[("/v1/messages", MESSAGES | {"stream": stream}) for stream in (False, True)] * 4,
    *[(COMPLETIONS, CHAT | OPENAI), (COMPLETIONS, CHAT | OPENAI | {"stream": True})] * 6,
    *[(f"/v1/engine/{call}", CHAT | {"agent": "fuzz"}) for call in ("chat", "stream")] * 3,
    *[(f"/v1/engine/{call}", CHAT | {"agent": "fuzz"}) for call in ("prime", "count_tokens")],
    *[(f"/v1/agents/{action}", {"id": "fuzz", "namespace": "fuzz"}) for action in ACTIONS],
    ("/v1/agents/fork", {"id": "fuzz", "new_id": "copy", "namespace": "fuzz"}),
]
VALUES = [None, True, False, 0, -1, 1e-320, 1e308, 2**63, 10**400, "", "\0", "\ud800", "x" * 600]
VALUES += [[], {}, [[]], [None], {"": None}, {"$ref": "#"}, "<|im_end|>", "auto", *ODD_NAMES]
KEYS = ["self", "messages", "agent", "id", "type", "$ref", "role", "function", "enum", "\ud800"]


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(body, chance):
    body = copy.deepcopy(body)
    for _ in range(chance.randint(1, 2)):
        parent, key = chance.choice(list(places(body)))
        value, roll = copy.deepcopy(chance.choice(VALUES)), chance.random()
        if roll < 0.15:
            del parent[key]
        else:
            parent[chance.choice(KEYS) if roll < 0.3 and isinstance(parent, dict) else key] = value
    return body


@pytest.mark.parametrize("seed", range(2))
def test_no_request_gets_a_500(http, seed):
    chance, statuses = random.Random(seed), set()
    for _ in range(250):
        path, body = chance.choice(TARGETS)
        limit = "max_output_tokens" if "responses" in path else "max_tokens"
        body = mutated(body, chance) | ({} if "agents" in path else {limit: 2})
        content = bytearray(json.dumps(body).encode())
        if chance.random() < 0.1:
            content[chance.randrange(len(content))] = chance.randrange(256)
        response = http.post(path, content=bytes(content))
        statuses.add(response.status_code)
        assert response.status_code < 500 and b'data: {"error"' not in response.content, (
            path,
            body,
        )
        assert b"event: error" not in response.content, (path, body)
        if response.is_error and path != "/v1/messages":
            assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert {200, 400} <= statuses
    assert http.get("/v1/dashboard").status_code == http.get("/metrics").status_code == 200


def test_the_shape_of_a_body_is_followed_across_its_slices(http, monkeypatch):
    monkeypatch.setattr(bodies, "_SLICE_BYTES", 7)
    body = {"messages": [{"role": "user", "content": "[{" * 300}], "max_tokens": 1}
    assert http.post(COMPLETIONS, json=body).status_code == 200
    assert "nested" in http.post(COMPLETIONS, content=b"[" * 200).text


def test_validation_stops_at_the_first_wrong_item():
    seen = []

    def wrong(item):
        seen.append(item)
        raise ValueError("is wrong")

    items = list[Annotated[int, BeforeValidator(wrong)]]

    class Inner(Model):
        values: items

    for kind, value in ((items, [1, 2]), (list[Inner], [{"values": [3, 4]}, {"values": [5]}])):
        with pytest.raises(InvalidRequestError, match=r"\[0\] is wrong"):
            validate(kind, value)
    assert seen == [1, 3]
