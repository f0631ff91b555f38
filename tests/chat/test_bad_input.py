import copy
import random

import pytest

from kvmem_core import limits
from kvmem_core.errors import InvalidRequestError
from tests.chat.families import TOOLS, assistant, family, result, schema_format, tool, user

ASK = [user("?")]


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"items": value}
    return value


def doubling(depth):
    value = ["x" * 1000]
    for _ in range(depth):
        value = [value, value]
    return value


def request(messages, name="qwen3", **options):
    model = family(name)
    return model.format.constraint(model.prompt(messages, **options))


MESSAGES = {
    "must be a list": "hello",
    "is empty": [],
    r"messages\[1\] must be an object": [*ASK, "hello"],
    r"messages\[0\].role .*'robot'": [{"role": "robot", "content": "?"}],
    "has no content": [{"role": "user"}],
    "content must be a string": [user(7)],
    r"content\[0\] is a block of type 'image_url'": [
        user([{"type": "image_url", "image_url": {"url": "data:,"}}])
    ],
    "input_audio": [user([{"type": "input_audio"}])],
    "nested too deep": [assistant("", ("a", "t", '{"a":' * 100_000))],
    "nested more than": [assistant("", ("a", "t", nested(5000)))],
    "JSON cannot hold": [assistant("", ("a", "t", {"a": {1}}))],
    "its role is 'user'": [assistant("", ("a", "t", {})) | {"role": "user"}],
    "more than 20000 messages": ASK * (limits.MAX_MESSAGES + 1),
    "16000000 characters": [user("x" * 1_000_000)] * 17,
    "context length exceeded": [assistant("", ("a", "t", {"a": doubling(50)}))],
}
OPTIONS = {
    "tools must be a list": {"tools": TOOLS[0]},
    r"tools\[0\].function must be an object": {"tools": [{"name": "t"}]},
    r"tools\[0\].type": {"tools": [{"type": "web_search"}]},
    r"tools\[0\].function.name": {"tools": [tool('a"b')]},
    "two tools": {"tools": TOOLS * 2},
    "more than 512 tools": {"tools": [tool(f"t{at}") for at in range(limits.MAX_TOOLS + 1)]},
    "names 'nope'; the tools are: weather, clock": {
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "nope"}},
    },
    "no tools": {"tool_choice": "required"},
    "tool_choice must be": {"tools": TOOLS, "tool_choice": "sometimes"},
    "response_format.type": {"response_format": {"type": "yaml"}},
    "json_schema must be an object": {"response_format": {"type": "json_schema"}},
    "response_format is nested more than": {"response_format": schema_format(nested(100))},
    "only references that start with #": {"response_format": schema_format({"$ref": "other.json"})},
    "tool 't' cannot be compiled": {"tools": [tool("t", a={"type": "nonsense"})]},
    "cannot be compiled.*missing": {"response_format": schema_format({"$ref": "#/missing"})},
    "cannot be compiled.*(?i:unsatisfiable)": {
        "response_format": schema_format({"type": "integer", "minimum": 2, "maximum": 1})
    },
}


@pytest.mark.parametrize("error", MESSAGES)
def test_bad_messages_are_refused_with_the_cause(error):
    with pytest.raises(InvalidRequestError, match=error):
        request(MESSAGES[error])


@pytest.mark.parametrize("error", OPTIONS)
def test_bad_tools_and_formats_are_refused_with_the_cause(error):
    with pytest.raises(InvalidRequestError, match=error):
        request(ASK, **OPTIONS[error])


def test_the_most_tools_allowed_compile():
    tools = [tool(f"tool_{at}", a={"type": "string"}) for at in range(limits.MAX_TOOLS)]
    assert request(ASK, tools=tools, tool_choice="required").mask().any()


JUNK = [None, True, -1, 10**5000, float("nan"), "", "\ud800", b"x", [], [[]], {}, {1: 2}, object()]
JUNK += ["#", "#/properties/a", "object", "string", ["string", "null"], {"$ref": "#"}, [{}], False]
KEYS = ["type", "enum", "const", "$ref", "anyOf", "allOf", "items", "required", "properties"]
KEYS += ["additionalProperties", "format", "pattern", "default", "$defs", "$id", "name", "content"]


def damage(value, rng):
    places = []

    def collect(node):
        if isinstance(node, dict | list):
            keys = [*node, rng.choice(KEYS)] if isinstance(node, dict) else range(len(node))
            places.extend((node, key) for key in keys)
            for child in node.values() if isinstance(node, dict) else node:
                collect(child)

    collect(value)
    node, key = rng.choice(places)
    node[key] = copy.deepcopy(rng.choice(JUNK))


@pytest.mark.parametrize("name", ["smollm2", "qwen3_coder", "gemma4", "gptoss"])
def test_fuzzed_requests_raise_only_our_own_error(name):
    rng, refused = random.Random(name), 0
    schema = {"type": "object", "properties": {"a": {"type": "array", "items": {"enum": ["x"]}}}}
    valid = {
        "messages": [
            user(["?"], name="n"),
            assistant(None, ("a", "t", {"a": []})),
            result("a", "r"),
        ],
        "tools": [tool("t", ["a"], a=schema, b={"anyOf": [{"type": "string"}, {"type": "null"}]})],
        "tool_choice": "auto",
        "response_format": schema_format(copy.deepcopy(schema)),
    }
    for _ in range(150):
        arguments = copy.deepcopy(valid)
        damage(arguments if rng.random() < 0.5 else arguments["tools"], rng)
        try:
            request(name=name, **{key: arguments[key] for key in valid})
        except InvalidRequestError as error:
            assert str(error).encode()
            refused += 1
    assert 0 < refused < 150
