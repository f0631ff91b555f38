import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from kvmem import Engine
from tests.chat.families import WEATHER, assistant, result, schema_format, tool, user

REPORT = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "raining": {"type": "boolean"}},
    "required": ["city", "raining"],
}


@pytest.fixture(scope="module")
def engine(smol):
    with Engine(smol, disk_budget=0) as engine:
        yield engine


def test_a_required_call_on_hello_is_valid(engine):
    reply = engine.chat(
        [user("hello")], tools=[WEATHER], tool_choice="required", temperature=0, max_tokens=80
    )
    assert (reply.finish_reason, reply.text, reply.invalid_tool_calls) == ("tool_calls", "", [])
    jsonschema.validate(reply.tool_calls[0].arguments, WEATHER["function"]["parameters"])


def test_a_schema_request_runs_beside_a_plain_one(engine):
    def ask(options):
        return engine.chat([user("Is it raining in Oslo?")], temperature=0, **options)

    requests = [{"response_format": schema_format(REPORT), "max_tokens": 40}, {"max_tokens": 12}]
    with ThreadPoolExecutor(2) as pool:
        structured, plain = pool.map(ask, requests)
    jsonschema.validate(json.loads(structured.text), REPORT)
    assert plain.text[0].isalpha()


def test_tools_and_a_schema_give_a_call_and_then_json(engine):
    options = {"tools": [WEATHER], "response_format": schema_format(REPORT), "agent": "both"}
    options |= {"temperature": 0, "max_tokens": 60, "parallel_tool_calls": False}
    messages = [user("Is it raining in Oslo?")]
    first = engine.chat(messages, tool_choice="required", **options)
    (call,) = first.tool_calls
    messages += [assistant(None, (call.id, call.name, call.arguments)), result(call.id, "Rain.")]
    second = engine.chat(messages, **options)
    jsonschema.validate(json.loads(second.text), REPORT)
    assert second.usage.cached_tokens >= first.usage.prompt_tokens - 64


def test_json_that_fails_its_schema_is_never_reported_as_stop(saying):
    with Engine(saying("[1,", " 1]"), disk_budget=0) as engine:
        replies = [
            engine.chat(
                [user("?")],
                response_format=schema_format({"uniqueItems": unique}),
                temperature=0,
                top_logprobs=2,
            )
            for unique in (False, True)
        ]
    assert [(r.text, r.finish_reason) for r in replies] == [
        ("[1, 1]", "stop"),
        ("[1, 1]", "length"),
    ]
    assert ["non-unique" in reply.schema_error for reply in replies] == [False, True]
    assert [step.text() for step in replies[0].logprobs[:2]] == ["[1,", " 1]"]
    assert all(step.pieces.keys() >= step.top.keys() for step in replies[0].logprobs)


def test_a_reasoning_budget_and_a_stop_string_are_reported(saying):
    with Engine(
        saying("<think>", " hmm", " well", "</think>", "Yes", " sir"), disk_budget=0
    ) as engine:
        whole = engine.chat([user("?")], temperature=0, stop=[" sir"])
        brief = engine.chat([user("?")], temperature=0, reasoning_budget=1, max_tokens=20)
    assert (whole.reasoning, whole.text, whole.stop_string) == ("hmm well", "Yes", " sir")
    assert (whole.usage.reasoning_tokens, brief.reasoning) == (2, "hmm")


@pytest.mark.slow
def test_granite_keeps_the_subject_of_an_email_and_reuses_its_call(granite):
    text = {"type": "string"}
    tools = [tool("send_email", ["to", "body"], "Send an email.", subject=text, to=text, body=text)]
    messages = [user("Email ana@example.com with the subject Lunch. Say: See you at noon.")]
    with Engine(granite, disk_budget=0) as engine:
        chunks = list(engine.stream(messages, tools=tools, temperature=0, max_tokens=80))
        first = chunks[-1].reply
        (call,) = first.tool_calls
        messages += [
            assistant(None, (call.id, call.name, call.arguments)),
            result(call.id, "Sent."),
        ]
        second = engine.chat(messages, tools=tools, temperature=0, max_tokens=1)
    assert (call.arguments["to"], call.arguments["subject"]) == ("ana@example.com", "Lunch")
    pieces = [delta.arguments for chunk in chunks for delta in chunk.tool_call_deltas]
    assert len(pieces) > 10 and json.loads("".join(pieces)) == call.arguments
    assert second.usage.cached_tokens >= first.usage.prompt_tokens
