"""`/v1/responses`, through OpenAI's SDK and against its types."""

import json
from typing import Literal

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from kvmem import Client
from kvmem_core.server.protocols.responses.request import ResponseRequest
from kvmem_core.server.protocols.siblings import SETTINGS
from tests.server.running import serving
from tests.server.samples import DOUBLE, HELLO, at_least, events
from tests.tiny import conversation, text

PATH = "/v1/responses"
ASK = {"model": "gpt-5", "instructions": "Be brief.", "input": "Hello", "temperature": 0}
SHORT = ASK | {"max_output_tokens": 6}
CALLING = ASK | {"tools": [{"type": "function", **DOUBLE}], "parallel_tool_calls": False}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def sdk(url, key="unused"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


@pytest.fixture
def api(url):
    with sdk(url) as api:
        yield api


def test_a_response_is_the_engines_reply(http, engine):
    reply = engine.chat(HELLO, max_tokens=6, temperature=0)
    http.post(PATH, json=SHORT)
    body = http.post(PATH, json=SHORT | {"metadata": {"a": "b"}}).json()
    response = Response.model_validate(body, strict=True)
    assert (response.output_text, response.model) == (reply.text, engine.model)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (response.instructions, response.metadata) == ("Be brief.", {"a": "b"})
    assert response.usage.total_tokens == reply.usage.prompt_tokens + 6
    assert response.usage.input_tokens_details.cached_tokens > 0
    assert body["kvmem"]["cache"]["agent"] == reply.cache.agent
    counted = http.post(f"{PATH}/input_tokens", json=ASK).json()
    assert counted["input_tokens"] == reply.usage.prompt_tokens


@pytest.mark.parametrize("summary", [None, "auto"])
def test_a_stream_has_the_sdks_events_and_joins_to_the_response(thinker, summary):
    ask = CALLING | {"reasoning": {"effort": "low", "summary": summary}}
    raw = events(httpx.post(thinker + PATH, json=ask | {"stream": True}, timeout=120))
    stream = [EVENT.validate_python(event, strict=True) for event in raw]
    assert [event.sequence_number for event in stream] == list(range(len(stream)))
    assert (stream[0].type, stream[-1].type) == ("response.created", "response.completed")
    whole = stream[-1].response
    thought, said, call = whole.output
    assert [e.item for e in stream if e.type == "response.output_item.done"] == whole.output
    assert [(thought.summary or thought.content)[0].text, whole.output_text] == [
        "Easy.",
        "One moment.",
    ]
    assert bool(thought.summary) == bool(summary) and said.status == "completed"
    assert (call.name, json.loads(call.arguments)) == ("double", {"n": 21})
    assert whole.usage.output_tokens_details.reasoning_tokens > 0
    for item, expected in zip(whole.output, ("Easy.", "One moment.", call.arguments), strict=True):
        pieces = [e.delta for e in stream if e.type.endswith(".delta") and e.item_id == item.id]
        assert "".join(pieces) == expected
    with sdk(thinker) as api, api.responses.stream(**ask) as followed:
        assert followed.get_final_response().output_text == "One moment."


def test_every_way_to_go_on_gives_the_same_conversation(thinker):
    ask = CALLING | {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "going on"}
    with sdk(thinker) as api, Client(thinker) as client:
        first = api.responses.create(**ask)
        call = first.output[-1]
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "4"}
        question = {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}
        references = [{"type": "item_reference", "id": item.id} for item in first.output]
        ways = [
            {"previous_response_id": first.id, "input": [result]},
            {"input": [question, *first.output, result]},
            {"input": [question, *references, result]},
        ]
        function = {"name": "double", "arguments": call.arguments}
        reply = {"role": "assistant", "content": "One moment.", "reasoning_content": "Easy."}
        reply["tool_calls"] = [{"id": call.call_id, "type": "function", "function": function}]
        messages = [*HELLO, reply, {"role": "tool", "tool_call_id": call.call_id, "content": "4"}]
        tools = [{"type": "function", "function": DOUBLE}]
        expected = client.chat(messages, tools=tools, agent="going on", max_tokens=1).usage
        for way in ways:
            second = api.responses.create(**ask | way | {"max_output_tokens": 1})
            assert second.usage.input_tokens == expected.prompt_tokens
            assert second.kvmem["cache"]["match"] == "exact"


def test_every_field_of_the_sdk_is_known():
    known = {*ResponseRequest.known_fields(), *SETTINGS}
    assert ResponseCreateParamsBase.__annotations__.keys() <= known


def test_structured_output_and_logprobs(api):
    class Verdict(pydantic.BaseModel):
        colour: Literal["red", "green"]

    response = api.responses.parse(**ASK, text_format=Verdict, top_logprobs=2)
    assert isinstance(response.output_parsed, Verdict)
    steps = response.output[0].content[0].logprobs
    assert bytes(byte for step in steps for byte in step.bytes).decode() == response.output_text


def test_a_call_that_is_cut_short_is_incomplete(http):
    parameters = at_least(400)["response_format"]["json_schema"]["schema"]
    ask = ASK | {"tools": [{"type": "function", "name": "count", "parameters": parameters}]}
    ask |= {"tool_choice": {"type": "function", "name": "count"}, "max_output_tokens": 90}
    stream = events(http.post(PATH, json=ask | {"stream": True}))
    assert "response.function_call_arguments.done" not in [event["type"] for event in stream]
    assert stream[-1]["type"] == "response.incomplete"
    assert [item["status"] for item in stream[-1]["response"]["output"]] == ["incomplete"]


def test_stored_responses_outlive_a_restart_and_go_with_their_agent(tiny, tmp_path):
    keys, ask = ["red-key:red", "blue-key:blue"], SHORT | {"instructions": text(300)}
    with serving(tiny(), tmp_path, keys=keys) as url, sdk(url, "red-key") as api:
        first = api.responses.create(**ask)
        second = api.responses.create(**ask, previous_response_id=first.id)
        unstored = api.responses.create(**ask, store=False)
        api.responses.delete(first.id)
    with serving(tiny(), tmp_path, keys=keys) as url, sdk(url, "red-key") as api:
        assert api.responses.retrieve(second.id) == second
        third = api.responses.create(**ask, previous_response_id=second.id)
        assert third.usage.input_tokens_details.cached_tokens >= second.usage.input_tokens
        # Instructions are not carried over, but the agent is.
        bare = api.responses.create(**ask | {"instructions": None}, previous_response_id=second.id)
        turns = ("Hello", first.output_text, "Hello", second.output_text, "Hello")
        with Client(url, api_key="red-key") as client, sdk(url, "blue-key") as other:
            assert bare.usage.input_tokens == client.count_tokens(conversation("", *turns)[1:])

            def check_gone(api, id):
                for call in (api.responses.retrieve, api.responses.delete):
                    with pytest.raises(openai.NotFoundError):
                        call(id)
                with pytest.raises(openai.BadRequestError) as raised:
                    api.responses.create(**ask, previous_response_id=id)
                assert raised.value.code == "previous_response_not_found"

            check_gone(api, first.id)
            check_gone(api, unstored.id)
            check_gone(other, third.id)
            (agent,) = client.agents.list()
            client.agents.delete(agent.id)
            check_gone(api, third.id)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "demands web_search"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"input": [{"type": "computer_call"}]}, "computer_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"type": "function_call_output"}]}, r"input\[0\].call_id is required"),
        ({"conversation": "conv_1"}, "use previous_response_id"),
        ({"background": True}, "background"),
        ({"input": text(9000)}, "prompt is too long"),
    ],
)
def test_what_is_refused_is_named(api, stream, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        api.responses.create(**ASK, stream=stream, extra_body=fields)


def test_the_input_items_are_listed_in_pages(api):
    first = api.responses.create(**SHORT)
    second = api.responses.create(**SHORT | {"input": "More"}, previous_response_id=first.id)
    items = list(api.responses.input_items.list(second.id, order="asc", limit=2))
    assert [item.content[0].text for item in items] == ["Hello", first.output_text, "More"]
    assert list(api.responses.input_items.list(second.id)) == items[::-1]
    with pytest.raises(openai.NotFoundError):
        api.responses.input_items.list("resp_" + "0" * 32)


def test_a_compaction_replaces_the_replies_by_the_models_summary(thinker):
    history = [*HELLO, {"role": "assistant", "content": "A long answer."}]
    with sdk(thinker) as api:
        compacted = api.responses.compact(model="any", input=history)
    items = [item.model_dump(warnings=False) for item in compacted.output]
    assert [item.get("role") for item in items] == ["system", "user", None]
    messages = ResponseRequest.parse({"input": items}).arguments(None, {}).messages
    assert "so far:\nOne moment." in messages[-1]["content"]
