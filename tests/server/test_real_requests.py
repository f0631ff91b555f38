"""What clients of other servers send to Chat Completions, and the controls through `Client`."""

import datetime
import logging
import socket

import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

import kvmem
from kvmem import Client, Engine
from kvmem_core.client import connection
from tests.server.samples import COMPLETIONS, DOUBLE, HELLO, WEATHER, events
from tests.tiny import CHATML, conversation, text

ASK = {"messages": HELLO, "max_tokens": 6, "temperature": 0}
TEMPLATE = "{{ mood }}{{ reasoning_effort }}{{ strftime_now('%Y') }}{{ enable_thinking }}" + CHATML


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny(chat_template=TEMPLATE), disk_budget=0) as engine:
        yield engine


@pytest.fixture
def ask(http):
    return lambda **fields: http.post(COMPLETIONS, json=ASK | fields).raise_for_status().json()


def content(body, index=0):
    return body["choices"][index]["message"]["content"]


@pytest.mark.parametrize(
    "fields",
    [
        {"verbosity": "low", "keep_alive": "5m"},
        {"top_k": -1, "stop": "", "repetition_penalty": 1},
        {"stop": [""], "functions": [], "function_call": "none", "max_completion_tokens": -1},
    ],
)
def test_fields_that_ask_for_nothing(ask, fields, caplog):
    assert content(ask(**fields)) == content(ask()) and not caplog.records


def test_no_limit(thinker, http):
    body = http.post(thinker + COMPLETIONS, json=ASK | {"max_tokens": -1, "stop": "moment"}).json()
    assert body["choices"][0]["finish_reason"] == "stop"
    assert body["usage"]["completion_tokens_details"]["reasoning_tokens"] > 0


def test_an_unknown_field_is_logged_once(ask, caplog):
    with caplog.at_level(logging.WARNING, "kvmem"):
        assert {content(ask(**{"temperture": 9, "a\nb": 1})) for _ in range(2)} == {content(ask())}
    (line,) = caplog.messages
    assert "did you mean 'temperature'" in line and "\n" not in line


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"logit_bias": {"70": 100}}, {"logit_bias": {70: 100}}),
        ({"repeat_penalty": 0.1}, {"repetition_penalty": 0.1}),
        ({"chat_template_kwargs": {"mood": "glad"}}, {"template_args": {"mood": "glad"}}),
        ({"chat_template_kwargs": {"enable_thinking": True}}, {"reasoning": True}),
        ({"reasoning": {"effort": "high"}}, {"reasoning_effort": "high"}),
        ({"think": "high"}, {"reasoning_effort": "high"}),
        ({"enable_thinking": True, "reasoning_budget": -1}, {"reasoning": True}),
        ({"thinking": {"type": "enabled"}}, {"reasoning": True}),
        ({"template_date": "1999-01-02"}, {"template_date": datetime.date(1999, 1, 2)}),
    ],
)
def test_controls_reach_the_engine(ask, client, engine, fields, options):
    def facts(it, **options):
        reply = it.chat(**ASK, **options, top_logprobs=0)
        return it.render(HELLO, **options), reply.text, reply.usage.prompt_tokens

    expected = facts(engine, **options)
    assert facts(client, **options) == expected != facts(engine)
    body = ask(**fields)
    assert (content(body), body["usage"]["prompt_tokens"]) == expected[1:]


def test_several_choices(ask, http):
    sampled = {"temperature": 1, "seed": 5}
    body = ask(n=3, **sampled)
    singles = [content(ask(temperature=1, seed=seed)) for seed in (5, 6, 7)]
    assert [content(body, index) for index in range(3)] == singles and len(set(singles)) == 3
    assert body["usage"]["completion_tokens"] == 18
    assert body["usage"]["prompt_tokens"] == ask()["usage"]["prompt_tokens"]
    stream = events(http.post(COMPLETIONS, json=ASK | sampled | {"n": 3, "stream": True}))
    for index, single in enumerate(singles):
        mine = [
            choice for event in stream for choice in event["choices"] if choice["index"] == index
        ]
        assert "".join(choice["delta"].get("content", "") for choice in mine) == single
        assert mine[-1]["finish_reason"] == "length"


def test_allowed_tools_are_the_only_ones_called(thinker, http):
    tools = [WEATHER, {"type": "function", "function": DOUBLE}]
    for name in ("weather", "double"):
        named = [{"type": "function", "function": {"name": name}}]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": named}}
        ask = ASK | {"tools": tools, "tool_choice": choice, "max_tokens": 90}
        body = http.post(thinker + COMPLETIONS, json=ask | {"parallel_tool_calls": False}).json()
        assert body["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == name


def test_text_that_was_cut_inside_an_emoji(http):
    def post(path, content):
        field = b'"input"' if "responses" in path else b'"messages"'
        body = b'{%s: [{"role": "user", "content": "%s"}], "temperature": 0, "max_tokens": 1}'
        body = body.replace(b"max_", b"max_output_") if "responses" in path else body
        return http.post(path, content=body % (field, content)).raise_for_status().json()

    for path in (COMPLETIONS, "/v1/responses", "/v1/messages"):
        post(path, rb"done \ufffd")
        assert post(path, rb"done \ud83d")["kvmem"]["cache"]["match"] == "exact"


@pytest.mark.parametrize("length", [9000, 900_000])  # the longer is refused before it is tokenized
@pytest.mark.parametrize("responses", [False, True])
def test_langchain_recognises_an_overflow(url, length, responses):
    model = ChatOpenAI(base_url=f"{url}/v1", api_key="unused", use_responses_api=responses)
    with pytest.raises(ContextOverflowError, match="prompt is too long"):
        model.invoke(conversation(text(length), "hi"))


def test_a_timeout_holds_against_a_server_that_hangs(monkeypatch):
    monkeypatch.setattr(connection, "_GRACE_SECONDS", 0)
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        Client(f"http://127.0.0.1:{silent.getsockname()[1]}") as client,
        pytest.raises(kvmem.RequestTimeoutError),
    ):
        client.chat(HELLO, timeout=0.05)
