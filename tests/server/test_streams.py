"""What the three protocols' streams share: early headers, keep-alives, calls and errors."""

import json
import random

import anthropic
import httpx
import openai
import pytest
from langchain_core.utils.json import parse_partial_json

import kvmem
from kvmem import Engine
from kvmem_core.server.http import answers
from kvmem_core.server.protocols.parts import Parts
from kvmem_core.types import Chunk, InvalidToolCall, Reply, ToolCall, ToolCallDelta
from tests.server.running import sent, wait_until
from tests.server.samples import COMPLETIONS, DOUBLE, HELLO, at_least, closed_object, events

LONG = 200_000  # tokens, which would take a tiny model many minutes
PATHS = [COMPLETIONS, "/v1/responses", "/v1/messages"]


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny(max_position_embeddings=2 * LONG), disk_budget=0, max_batch=1) as engine:
        yield engine


def calling(path, schema, **more):
    """A streamed request that forces a call with these parameters."""
    function = {"name": "double", "parameters": schema}
    tool = {
        COMPLETIONS: {"type": "function", "function": function},
        "/v1/responses": {"type": "function", **function},
        "/v1/messages": {"name": "double", "input_schema": schema},
    }[path]
    if "messages" in path:
        choice = {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    else:
        choice = {"tool_choice": "required", "parallel_tool_calls": False}
    prompt = {"input" if "responses" in path else "messages": HELLO[1:]}
    return {"model": "m", "tools": [tool], "stream": True, **prompt, **choice, **more}


def digits(count):
    return at_least(count)["response_format"]["json_schema"]["schema"]


def argument_pieces(stream):
    for event in stream:
        for choice in event.get("choices", ()):
            yield from (c["function"]["arguments"] for c in choice["delta"].get("tool_calls", ()))
        if event.get("type") == "response.function_call_arguments.delta":
            yield event["delta"]
        elif event.get("type") == "content_block_delta":
            yield event["delta"].get("partial_json", "")


@pytest.mark.parametrize("path", PATHS)
def test_a_queued_stream_has_its_headers_and_stays_alive(url, http, engine, path, monkeypatch):
    monkeypatch.setattr(answers, "KEEP_ALIVE_SECONDS", 0.01)
    with sent(url, COMPLETIONS, {"messages": HELLO, **at_least(LONG)}):
        wait_until(lambda: engine.stats().running == 1)
        with http.stream("POST", path, json=calling(path, digits(4))) as response:
            lines = response.iter_lines()
            for _ in range(2):
                assert next(line for line in lines if line in (": keep-alive", "event: ping"))
            assert (response.status_code, engine.stats().waiting) == (200, 1)
    wait_until(lambda: engine.stats().running == engine.stats().waiting == 0)


@pytest.mark.parametrize("path", PATHS)
def test_a_calls_arguments_come_in_pieces(http, path):
    schema = closed_object(word={"const": "{a long word, with a brace}"})
    pieces = list(argument_pieces(events(http.post(path, json=calling(path, schema)))))
    assert len(pieces) > 10 and json.loads("".join(pieces)) == {
        "word": "{a long word, with a brace}"
    }


@pytest.mark.parametrize("path", PATHS)
def test_a_call_that_fails_validation_does_not_look_finished(thinker, path):
    """No grammar can hold `not`, so the model writes 21 and the check at the end refuses it."""
    schema = DOUBLE["parameters"] | {"not": {"properties": {"n": {"multipleOf": 3}}}}
    ask = calling(path, schema, temperature=0)
    stream = events(httpx.post(thinker + path, json=ask, timeout=120))
    whole = httpx.post(thinker + path, json=ask | {"stream": False}, timeout=120).json()
    assert whole["kvmem"]["invalid_tool_calls"]
    if path == "/v1/messages":
        assert (stream[-1]["type"], whole["stop_reason"]) == ("error", "schema_enforcement_failed")
        assert stream[-2]["type"] != "content_block_stop"
        assert "tool_use" not in [block["type"] for block in whole["content"]]
        return
    arguments = "".join(argument_pieces(stream))
    assert "21" in arguments and parse_partial_json(arguments) is None
    if path == COMPLETIONS:
        assert {end["choices"][0]["finish_reason"] for end in (stream[-1], whole)} == {"length"}
    else:
        for response in (stream[-1]["response"], whole):
            assert response["status"] == response["output"][-1]["status"] == "incomplete"


def test_each_sdk_raises_an_error_that_comes_in_the_stream(url):
    with (
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as first,
        anthropic.Anthropic(base_url=url, api_key="unused") as second,
    ):
        calls = (first.chat.completions.create, first.responses.create, second.messages.create)
        for path, create in zip(PATHS, calls, strict=True):
            limit = {"max_tokens": LONG} if "messages" in path else {}
            ask = calling(path, digits(LONG), **limit, extra_body={"timeout": 0.2})
            stream = create(**ask)
            with pytest.raises((openai.APIError, anthropic.APIError), match="timed out"):
                list(stream)


def test_a_timeout_has_its_own_status_and_error(http, client):
    ask = {"messages": HELLO, "timeout": 0.1, **at_least(LONG)}
    response = http.post(COMPLETIONS, json=ask)
    assert (response.status_code, response.headers["x-should-retry"]) == (504, "false")
    with pytest.raises(kvmem.RequestTimeoutError):
        client.chat(**ask)
    with pytest.raises(kvmem.RequestTimeoutError):
        list(client.stream(**ask))


@pytest.mark.parametrize("seed", range(50))
def test_parts_never_overlap_and_only_valid_calls_parse(seed):
    """Calls with and without deltas, accepted at once, late or never, among text."""
    chance, chunks, late, valid, invalid = random.Random(seed), [], [], {}, []
    for id in "abcd":
        if chance.random() < 0.5:
            chunks.append(Chunk(text=id))
        arguments = chance.choice([{}, {"a": {"b": "}]"}}, {"n": [[1]]}])
        spelt, fate = json.dumps(arguments), chance.choice(["valid", "late", "invalid", "lost"])
        deltas = [[ToolCallDelta(id, "f", char)] for char in spelt]
        if fate == "lost":
            deltas = deltas[: chance.randrange(len(deltas)) + 1]
        elif chance.random() < 0.3:
            deltas = [[]]
        chunks += [Chunk(tool_call_deltas=delta) for delta in deltas[:-1]]
        if fate in ("valid", "late"):
            valid[id] = arguments
            accepted = Chunk(tool_calls=[ToolCall(id, "f", arguments)], tool_call_deltas=deltas[-1])
            (late if fate == "late" else chunks).append(accepted)
        elif fate == "invalid":
            invalid.append(InvalidToolCall(id, "f", spelt, "wrong"))
    last = Chunk(reply=Reply("", "stop", None, None, None, invalid_tool_calls=invalid))
    parts, texts, current = Parts({}), {}, None
    for chunk in [*chunks, *late, last]:
        for event, part, piece in parts.feed(chunk):
            assert current is (None if event == "start" else part)
            current = None if event == "end" else part
            texts[part] = texts.get(part, "") + piece
    assert current is None and texts == {part: part.text for part in parts.all}
    calls = [part for part in parts.all if part.kind == "call"]
    assert {c.id: json.loads(c.text) for c in calls if not c.broken} == valid
    assert all(parse_partial_json(call.text) is None for call in parts.broken)
    assert {call.id for call in invalid} <= {call.id for call in parts.broken}
