"""Tools other than plain functions: those that the client runs, and hosted ones."""

import json
import re

import pydantic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent

from kvmem import InvalidRequestError
from kvmem_core import wire
from kvmem_core.chat.schema.normal import Schema
from kvmem_core.chat.schema.validation import Validator
from kvmem_core.server.protocols.messages.request import MessageRequest
from kvmem_core.server.protocols.responses.reply import Writer
from kvmem_core.server.protocols.responses.request import ResponseRequest
from kvmem_core.types import Chunk, InvalidToolCall, Reply, ToolCall, ToolCallDelta, Usage
from tests.server.samples import COMPLETIONS, closed_object, events

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
QUESTION = [{"role": "user", "content": "Go."}]
NOTHING = closed_object()
PATTERN = r'[ab]{3}\n"[0-9]"'
GRAMMAR = {"syntax": "regex", "definition": PATTERN}
CUSTOM = {"type": "custom", "name": "run", "format": {"type": "grammar", **GRAMMAR}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": NOTHING}


def function(name, **more):
    return {"type": "function", "name": name, "parameters": NOTHING, **more}


def group(name, *tools):
    return {"type": "namespace", "name": name, "description": "A group.", "tools": list(tools)}


def as_responses(**body):
    return ResponseRequest.parse({"input": QUESTION} | body).arguments(None, {})


def as_messages(**body):
    return MessageRequest.parse({"messages": QUESTION} | body).arguments(None)


def listed(arguments):
    return {tool["function"]["name"]: tool["listed"] for tool in arguments.options["tools"]}


def fits(arguments, value):
    (tool,) = arguments.options["tools"]
    schema = Schema.parse(tool["enforced"] or tool["function"]["parameters"], "")
    return Validator().violation(value, schema) is None


def streamed(tools, chunks):
    """The events and the response that the engine's chunks become, as the SDK reads them."""
    body = {"input": QUESTION, "tools": tools}
    asked = ResponseRequest.parse(body)
    writer = Writer("model", asked, asked.arguments(None, {}), body)
    written = [event for chunk in chunks for event in writer.events(chunk)]
    stream = [EVENT.validate_python(e | {"sequence_number": 0}, strict=True) for e in written]
    whole = json.loads(wire.dumps(writer.finished(chunks[-1].reply)))
    return stream, Response.model_validate(whole, strict=True)


@pytest.mark.parametrize(
    ("tool", "name", "arguments", "result", "shown"),
    [
        (
            group("plan", function("list")),
            "plan.list",
            {},
            {"type": "function_call_output", "output": "none"},
            "none",
        ),
        (
            group("code", CUSTOM),
            "code.run",
            {"input": 'aba\n"1"'},
            {"type": "custom_tool_call_output", "output": "ran"},
            "ran",
        ),
        (
            {"type": "shell"},
            "shell",
            {"commands": ["ls"], "timeout_ms": 5},
            {
                "type": "shell_call_output",
                "output": [{"stderr": "no", "outcome": {"exit_code": 2}}],
            },
            r"no\n(exit code 2)",
        ),
        (
            {"type": "local_shell"},
            "local_shell",
            {"command": ["ls", "-l"]},
            {"type": "local_shell_call_output", "output": "a.txt"},
            "a.txt",
        ),
        (
            {"type": "apply_patch"},
            "apply_patch",
            {"type": "create_file", "path": "a", "diff": "+b"},
            {"type": "apply_patch_call_output", "status": "failed", "output": "exists"},
            "Error: exists",
        ),
        (SEARCH, "tool_search", {}, {"type": "tool_search_output", "tools": []}, "No tool"),
    ],
)
def test_a_call_comes_back_as_the_model_wrote_it(tool, name, arguments, result, shown):
    assert fits(as_responses(tools=[tool]), arguments)
    call = ToolCall("c1", name, arguments)
    reply = Reply("", "tool_calls", Usage(1, 0, 1), None, None, tool_calls=[call])
    stream, response = streamed([tool], [Chunk(tool_calls=[call], reply=reply)])
    (item,) = response.output
    assert item.type == result["type"].replace("_output", "").replace("search", "search_call")
    assert stream[-1].item == item
    assert getattr(item, "namespace", None) == tool.get("name")

    history = [*QUESTION, item.model_dump(), result | {"call_id": "c1"}]
    _, said, answered = as_responses(tools=[tool], input=history).messages
    returned = said["tool_calls"][0]["function"]
    assert returned["name"] == name
    assert json.dumps(arguments) in (returned["arguments"], json.dumps(returned["arguments"]))
    assert answered["tool_call_id"] == "c1" and shown in json.dumps(answered["content"])


def test_half_of_a_custom_call_is_never_sent_as_one():
    half = '{"input": "rm -r /tmp/'
    invalid = [InvalidToolCall("c1", "run", half, "cut")]
    reply = Reply("", "length", Usage(1, 0, 1), None, None, invalid_tool_calls=invalid)
    chunks = [Chunk(tool_call_deltas=[ToolCallDelta("c1", "run", half)]), Chunk(reply=reply)]
    stream, response = streamed([CUSTOM], chunks)
    assert not [event for event in stream if "custom" in event.model_dump_json()]
    assert (response.status, response.output[0].arguments) == ("incomplete", half)


def test_a_custom_tool_is_held_to_its_grammar_in_both_apis(http):
    ask = {"input": QUESTION, "tools": [CUSTOM], "tool_choice": {"type": "custom", "name": "run"}}
    stream = events(http.post(RESPONSES, json=ask | {"stream": True}))
    (item,) = stream[-1]["response"]["output"]
    assert re.fullmatch(PATTERN, item["input"])
    assert "".join(event.get("delta", "") for event in stream) == item["input"]

    custom = {"name": "run", "format": {"type": "grammar", "grammar": GRAMMAR}}
    tool = {"type": "custom", "custom": custom}
    ask = {"messages": QUESTION, "tools": [tool], "tool_choice": tool, "seed": 1}
    body = http.post(COMPLETIONS, json=ask).json()
    (call,) = ChatCompletion.model_validate(body, strict=True).choices[0].message.tool_calls
    assert re.fullmatch(PATTERN, call.custom.input)
    stream = events(http.post(COMPLETIONS, json=ask | {"stream": True}))
    calls = [c for event in stream for c in event["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(piece["custom"]["input"] for piece in calls) == call.custom.input
    history = [*QUESTION, body["choices"][0]["message"], {"role": "tool", "content": "ran"}]
    assert http.post(COMPLETIONS, json=ask | {"messages": history}).is_success


def test_a_found_tool_costs_no_cache_and_stays_callable_in_later_responses(http, engine):
    late = group("plan", function("list", defer_loading=True))
    ask = {"tools": [SEARCH, late], "instructions": "Be brief. " * 20, "prompt_cache_key": "finder"}
    search = {"input": QUESTION, "tool_choice": {"type": "tool_search"}}
    first = http.post(RESPONSES, json=ask | search).json()
    assert listed(as_responses(**ask)) == {"tool_search": True}
    found = {"type": "tool_search_output", "call_id": first["output"][0]["call_id"]}
    previous = first
    for items in ([found | {"tools": [late]}], QUESTION):
        engine.flush()  # a turn that comes before the idle prefill of the reply may lose a page
        going_on = {"input": items, "previous_response_id": previous["id"]}
        response = http.post(RESPONSES, json=ask | going_on | {"tool_choice": function("list")})
        usage = response.json()["usage"]
        assert usage["input_tokens_details"]["cached_tokens"] >= previous["usage"]["input_tokens"]
        previous = response.json()
        assert (previous["output"][0]["namespace"], previous["output"][0]["name"]) == (
            "plan",
            "list",
        )


def test_a_referenced_tool_is_defined_in_its_result_and_not_before(engine):
    late = {"name": "late", "description": "Comes late.", "defer_loading": True}
    tools = [{"name": "find"}, late, late | {"name": "unused"}]
    call = {"type": "tool_use", "id": "c1", "name": "find", "input": {}}
    reference = {"type": "tool_reference", "tool_name": "late"}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [reference]}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    first = as_messages(tools=tools[:1])
    second = as_messages(tools=tools, messages=QUESTION + turns)
    before, after = (engine.render(each.messages, **each.options) for each in (first, second))
    assert after.startswith(before) and after.count("Comes late.") == 1
    assert listed(second) == {"find": True, "late": False}


def test_tools_are_added_and_removed_in_the_middle_of_a_conversation():
    added = {"type": "tool_definition", "definition": {"name": "new"}}
    changes = [
        {"type": "tool_addition", "tool": added},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]
    messages = [*QUESTION, {"role": "system", "content": changes}]
    arguments = as_messages(tools=[{"name": "old"}], messages=messages)
    assert listed(arguments) == {"old": True, "new": False}
    (allowed,) = arguments.options["tool_choice"]["allowed_tools"]["tools"]
    assert allowed["function"]["name"] == "new"

    first, later = ({"type": "additional_tools", "tools": [function(name)]} for name in "ab")
    assert listed(as_responses(input=[first, *QUESTION, later])) == {"a": True, "b": False}


def test_deferred_tools_are_listed_when_nothing_could_load_them():
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    tools = [hosted, {"name": "a"}, {"name": "b", "defer_loading": True}]
    assert listed(as_messages(tools=tools)) == {"a": True, "b": True}
    tools = [{"type": "tool_search"}, function("b", defer_loading=True)]
    assert listed(as_responses(tools=tools)) == {"b": True}


@pytest.mark.parametrize(
    ("kind", "name", "good", "bad"),
    [
        ("bash_20250124", "bash", {"command": "ls"}, {}),
        (
            "memory_20250818",
            "memory",
            {"command": "rename", "old_path": "a", "new_path": "b"},
            {"command": "create", "path": "a"},
        ),
        (
            "text_editor_20250728",
            "str_replace_based_edit_tool",
            {"command": "view", "path": "a", "view_range": [1, -1]},
            {"command": "undo_edit", "path": "a"},
        ),
    ],
)
def test_anthropics_built_in_tools_have_their_schemas(engine, kind, name, good, bad):
    arguments = as_messages(tools=[{"type": kind, "name": name}], max_tokens=1)
    assert listed(arguments) == {name: True}
    assert fits(arguments, good) and not fits(arguments, bad)
    assert engine.chat(arguments.messages, **arguments.options).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("path", "tool", "demands"),
    [
        (COMPLETIONS, {"type": "web_search"}, ["required", {"type": "web_search"}]),
        (RESPONSES, {"type": "web_search"}, ["required", {"type": "web_search"}]),
        (RESPONSES, {"type": "shell", "environment": {"type": "container_auto"}}, ["required"]),
        (
            MESSAGES,
            {"type": "web_search_20250305", "name": "web"},
            [{"type": "any"}, {"type": "tool", "name": "web"}],
        ),
    ],
)
def test_a_hosted_tool_is_left_out_and_reported_unless_it_is_demanded(http, path, tool, demands):
    ask = {"input" if path == RESPONSES else "messages": QUESTION, "max_tokens": 1}
    http.post(path, json=ask)
    report = http.post(path, json=ask | {"tools": [tool]}).json()["kvmem"]
    assert (report["left_out_tools"], report["cache"]["match"]) == ([tool["type"]], "exact")
    for choice in demands:
        refusal = http.post(path, json=ask | {"tools": [tool], "tool_choice": choice})
        assert refusal.status_code == 400 and "hosts no tools" in refusal.text


def test_a_pattern_may_hold_slashes_and_half_an_emoji():
    pattern = {"type": "grammar", "syntax": "regex", "definition": "a/b[x\ud83d]"}
    arguments = as_responses(tools=[CUSTOM | {"format": pattern}])
    assert fits(arguments, {"input": "a/bx"}) and not fits(arguments, {"input": "abx"})


def test_two_tools_cannot_share_a_full_name():
    with pytest.raises(InvalidRequestError, match=r"two tools are named 'a\.b'"):
        as_responses(tools=[function("a.b"), group("a", function("b"))])
