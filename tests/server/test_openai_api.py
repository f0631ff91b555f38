import json
import warnings
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from kvmem import Engine
from kvmem_core.server.protocols.completions.request import Completion
from kvmem_core.server.protocols.siblings import SETTINGS
from tests.server.running import in_thread
from tests.server.samples import COMPLETIONS, HELLO, WEATHER, at_least, closed_object, metrics
from tests.tiny import CHATML, conversation, text

ASK = {"model": "gpt-4o", "messages": HELLO, "max_tokens": 12, "temperature": 0}
FORCED = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}


@pytest.fixture
def api(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as api:
        yield api


def streamed(api, **options):
    with api.chat.completions.stream(**ASK | options) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


def test_a_completion_is_the_engines_reply(http, engine):
    body = http.post(COMPLETIONS, json=ASK).json()
    completion = ChatCompletion.model_validate(body, strict=True)
    reply = engine.chat(HELLO, max_tokens=12, temperature=0)
    assert completion.choices[0].message.content == reply.text
    assert completion.choices[0].finish_reason == reply.finish_reason
    assert completion.usage.total_tokens == reply.usage.prompt_tokens + 12
    assert completion.model == engine.model
    assert body["kvmem"]["cache"]["agent"] == reply.cache.agent


@pytest.mark.parametrize("usage", [False, True])
def test_a_stream_has_openais_shape(http, usage):
    whole = http.post(COMPLETIONS, json=ASK).json()
    extras = {"stream": True, "stream_options": {"include_usage": usage}}
    response = http.post(COMPLETIONS, json=ASK | extras)
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done = [line.removeprefix("data: ") for line in response.text.split("\n\n")[:-1]]
    chunks = [ChatCompletionChunk.model_validate_json(event, strict=True) for event in events]
    assert done == "[DONE]" and len({chunk.id for chunk in chunks}) == 1
    if usage:
        last = chunks.pop()
        assert last.choices == [] and last.usage.total_tokens == whole["usage"]["total_tokens"]
        assert last.usage.prompt_tokens_details.cached_tokens > 0
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant" and not any(chunk.usage for chunk in chunks)
    assert [c.finish_reason for c in choices] == [None] * (len(choices) - 1) + ["length"]
    content = "".join(choice.delta.content or "" for choice in choices)
    assert content == whole["choices"][0]["message"]["content"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_and_its_result(api, stream):
    options = FORCED | {"max_tokens": 200, "prompt_cache_key": f"tools-{stream}"}
    strict = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}]
    create = api.chat.completions.create
    first = streamed(api, **options | {"tools": strict}) if stream else create(**ASK | options)
    choice = first.choices[0]
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "北京")
    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    with warnings.catch_warnings(action="ignore"):
        messages = [*HELLO, choice.message.model_dump(), result]
    second = create(**ASK | options | {"messages": messages})
    assert second.usage.prompt_tokens_details.cached_tokens > 0


def test_a_call_that_is_cut_short_keeps_its_raw_arguments(api, engine):
    parameters = at_least(400)["response_format"]["json_schema"]["schema"]
    tool = {"type": "function", "function": {"name": "count", "parameters": parameters}}
    options = FORCED | {"tools": [tool], "max_tokens": 90}
    (broken,) = engine.chat(HELLO, **options, temperature=0).invalid_tool_calls
    choice = api.chat.completions.create(**ASK | options).choices[0]
    assert choice.finish_reason == "length"
    assert choice.message.tool_calls[0].function.arguments == broken.arguments
    chunks = api.chat.completions.create(**ASK | options, stream=True)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert {call.index for call in calls} == {0}
    streamed = "".join(call.function.arguments for call in calls)
    assert streamed.startswith('{"digits"') and streamed in broken.arguments


def test_a_response_format(api):
    class Verdict(pydantic.BaseModel):
        sure: bool
        colour: Literal["red", "green"]

    options = {"response_format": Verdict, "max_tokens": 200}
    assert isinstance(
        api.chat.completions.parse(**ASK | options).choices[0].message.parsed, Verdict
    )


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_spell_the_content(api, stream):
    schema = {"name": "city", "schema": closed_object(city={"const": "北京"})}
    options = {"logprobs": True, "top_logprobs": 3, "max_tokens": 200}
    options["response_format"] = {"type": "json_schema", "json_schema": schema}
    done = streamed(api, **options) if stream else api.chat.completions.create(**ASK | options)
    choice = done.choices[0]
    steps = choice.logprobs.content
    assert bytes(byte for step in steps for byte in step.bytes).decode() == choice.message.content
    assert steps[0].token == "{" and "\\xe5" in [step.token for step in steps]
    for step in steps:
        top = [other.logprob for other in step.top_logprobs]
        assert len(top) == 3 and top == sorted(top, reverse=True) and step.logprob <= top[0]


def test_seed_stop_and_max_completion_tokens(api):
    def create(**options):
        return api.chat.completions.create(**ASK | {"temperature": 1} | options)

    one, again, other = (create(seed=s, max_tokens=40).choices[0].message for s in (1, 1, 2))
    assert one.content == again.content != other.content
    letter = next(char for char in one.content if char.isascii() and char.isalpha())
    stopped = create(seed=1, max_tokens=40, stop=[letter]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (
        one.content.split(letter)[0],
        "stop",
    )
    assert create(seed=1, max_completion_tokens=2).usage.completion_tokens == 2


def test_reasoning_effort(tiny):
    opens = CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    with (
        Engine(tiny(chat_template=opens), disk_budget=0) as engine,
        in_thread(engine) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as api,
    ):
        on, off = (
            api.chat.completions.create(**ASK, reasoning_effort=effort).choices[0].message
            for effort in ("high", "none")
        )
        assert on.reasoning_content and not on.content
        assert off.content and not hasattr(off, "reasoning_content")
        pieces = streamed(api, reasoning_effort="high").choices[0].message
        assert pieces.reasoning_content == on.reasoning_content


def test_identity(http):
    def agent(system="one", session=None, **options):
        body = ASK | {"messages": conversation(system, "hi"), "max_tokens": 1} | options
        headers = {"X-Session-ID": session.encode()} if session else {}
        return http.post(COMPLETIONS, json=body, headers=headers).json()["kvmem"]["cache"]["agent"]

    assert agent(session="header", prompt_cache_key="key") == "key"
    assert agent(session="研究员", prompt_cache_key=None) == "研究员"
    assert agent() == agent(user="") != agent("two")


def test_any_model_name_is_the_loaded_model(api, engine):
    (model,) = api.models.list()
    assert (model.id, model.context_length) == (engine.model, engine.context_length)
    assert api.models.retrieve("some/other").id == engine.model


def test_harmless_fields_change_nothing(api):
    harmless = {"n": 1, "user": "u", "store": True, "metadata": {"a": "b"}, "logit_bias": {}}
    harmless |= {"modalities": ["text"], "service_tier": "auto", "tools": [], "stop": None}
    plain, decorated = (api.chat.completions.create(**ASK | more) for more in ({}, harmless))
    assert plain.choices == decorated.choices


def test_every_field_of_openais_client_is_known():
    known = {*Completion.known_fields(), *SETTINGS}
    assert CompletionCreateParamsBase.__annotations__.keys() <= known


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ({"n": 0}, "invalid_request", "n must be at least 1"),
        ({"guided_regex": "a+"}, "unsupported_parameter", "use a JSON schema"),
        ({"modalities": ["text", "audio"]}, "unsupported_parameter", "modalities"),
        ({"web_search_options": {}}, "unsupported_parameter", "web_search_options"),
        ({"functions": [{"name": "f"}]}, "unsupported_parameter", "use tools"),
        ({"temperature": -1}, "invalid_request", "temperature"),
        ({"top_logprobs": 2}, "invalid_request", "needs logprobs"),
        ({"top_logprobs": 21, "logprobs": True}, "invalid_request", "between 0 and 20"),
        ({"reasoning_effort": "some"}, "invalid_request", "reasoning_effort"),
        ({"tool_choice": "required"}, "invalid_request", "tool"),
        ({"messages": []}, "invalid_request", "messages"),
        ({"messages": conversation(text(9000), "hi")}, "context_length_exceeded", "8192"),
    ],
)
def test_errors_have_a_status_even_when_streaming(api, stream, options, code, words):
    with pytest.raises(openai.BadRequestError, match=words) as raised:
        api.chat.completions.create(**ASK, stream=stream, extra_body=options)
    assert (raised.value.code, raised.value.type) == (code, "invalid_request_error")


def test_metrics_count_turns_and_gain_no_labels(api, url, http):
    def turn(number):
        assert http.get(f"/missing/{number}").json()["error"]["code"] == "unknown_url"
        messages = conversation(text(100, number), "hi")
        names = {"prompt_cache_key": f"a{number}", "extra_body": {"namespace": f"n{number}"}}
        return api.chat.completions.create(**ASK | {"messages": messages} | names).usage

    turn(0)
    before = metrics(url)
    usage = turn(1)
    after = metrics(url)
    assert before.keys() == after.keys()
    grown = {key: after[key] - before[key] for key in after}
    assert grown["kvmem_tokens_total", "computed"] == usage.prompt_tokens
    assert grown["kvmem_tokens_total", "generated"] == usage.completion_tokens
    assert grown["kvmem_failures_total", "404"] == grown["kvmem_agents", "hot"] == 1
    assert http.get("/health").json() == {"status": "ok"}
