import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from kvmem import Engine
from tests.chat.families import WEATHER, assistant, result, schema_format, user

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
