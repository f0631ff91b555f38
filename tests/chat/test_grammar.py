import datetime
import decimal
import json
import pathlib
import random

import jsonschema
import pydantic
import pytest

from tests.chat.families import (
    FAMILIES,
    TOOLS,
    assistant,
    family,
    result,
    schema_format,
    tool,
    user,
)
from tests.chat.run import Run

ASK = [user("?")]
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 0}},
    "required": ["name", "age"],
}
BOOKING = tool(
    "book",
    ["who", "kind"],
    who={"$ref": "#/$defs/person"},
    kind={"type": "string", "enum": ["day", "day trip"]},
    date={"anyOf": [{"type": "string"}, {"type": "null"}]},
    paid={"type": "boolean"},
    tags={"type": "array", "items": {"type": "string"}},
    size={"anyOf": [{"type": "number"}, {"enum": ["big"]}]},
)
BOOKING["function"]["parameters"]["$defs"] = {"person": PERSON}
BOOKED = {
    "who": {"name": "Å <b>", "age": 3},
    "kind": "day trip",
    "date": "2027-03-04",
    "paid": True,
    "tags": ["a", "b"],
    "size": 1.5,
}
SYNTAXES = [name for name in FAMILIES if name not in ("qwen2_5", "llama3_2", "phi4_mini", "none")]
SYNTAXES += ["muse_spark", "olmo3_instruct"]


def as_the_template_writes(name, calls):
    """The text of a turn with these calls, as the model saw it in training."""
    model = family(name)
    entries = [(str(at), *call) for at, call in enumerate(calls)]
    messages = [*ASK, assistant(None, *entries), *(result(entry[0], "RESULT") for entry in entries)]
    prompt = model.prompt(messages, tools=[BOOKING, *TOOLS])
    syntax, spell = prompt.expectation.syntax, model.format._vocabulary.spell
    text = model.decode(prompt.tokens).partition("RESULT")[0]
    text = text[text.index(spell(syntax.open) + calls[0][0]) :]
    return text[: text.rindex(spell(syntax.close) or "}") + len(spell(syntax.close) or "}")]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", SYNTAXES)
def test_calls_in_the_templates_syntax_are_allowed_read_and_foreseen(name, choice):
    run = Run(name, tools=[BOOKING, *TOOLS], tool_choice=choice, reasoning=False)
    calls = [("book", BOOKED), ("clock", {}), ("weather", {"city": 'a "b"'})]
    if name.startswith("lfm"):
        calls = [("weather", {"city": "Oslo", "days": 2}), ("clock", {})]
    if run.prompt.expectation.syntax.between is None:
        calls = calls[:1]
    written = as_the_template_writes(name, calls).replace("'Oslo'", '"Oslo"')
    assert run.write(written) == ""
    parser = run.end()
    assert [(call.name, call.arguments) for call in parser.tool_calls] == calls
    assert (parser.text, parser.invalid_tool_calls) == ("", [])

    history = run.model.format.history(run.prompt, parser)
    results = [result(call.id, "fine") for call in parser.tool_calls]
    following = run.model.prompt(
        history.messages + results, tools=[BOOKING, *TOOLS], reasoning=False
    )
    assert list(following.tokens[: len(history.tokens)]) == list(history.tokens)
    assert "fine" in run.model.decode(following.tokens[len(history.tokens) :][:5])


@pytest.mark.parametrize("name", SYNTAXES)
def test_whatever_is_sampled_under_a_required_call_is_a_valid_call(name):
    rng = random.Random(0)
    # Only a lucky walk would spell out the tag that ends a free string.
    parameters = dict(BOOKING["function"]["parameters"]["properties"], date={"type": "null"})
    tools = [tool("book", ["kind"], **parameters), TOOLS[1]]
    tools[0]["function"]["parameters"]["$defs"] = {"person": PERSON}
    for _ in range(4):
        parser = Run(name, tools=tools, tool_choice="required", reasoning=False).wander(rng)
        assert parser.tool_calls
        assert (parser.text, parser.invalid_tool_calls) == ("", [])


@pytest.mark.parametrize(
    "schema",
    [
        PERSON,
        {"type": "object"},
        {"type": "array", "items": PERSON, "minItems": 1, "maxItems": 2},
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
        {"type": "string", "pattern": "^[0-9]{25}$"},
        {"type": "string", "format": "made-up", "maxLength": 3},
        {"allOf": [PERSON, {"properties": {"more": {"const": 1}}, "required": ["more"]}]},
        {"properties": {"a": {"type": "null"}}, "required": ["b"]},
        {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}},
        {"type": "object", "properties": {"format": {"const": {"format": "x", "$ref": "y"}}}},
    ],
)
def test_whatever_is_sampled_under_a_schema_validates(schema):
    rng = random.Random(0)
    for _ in range(4):
        parser = Run("smollm2", response_format=schema_format(schema)).wander(rng)
        jsonschema.validate(json.loads(parser.text), schema)


def test_a_plain_request_has_no_constraint():
    assert Run("qwen2_5").constraint is None
    assert Run("qwen3").constraint.mask() is None


def test_prose_is_free_until_a_call_begins():
    run = Run("smollm2", tools=TOOLS)
    assert run.write("Let me see. ") == ""
    assert run.constraint.mask() is None
    assert run.write('<tool_call>\n{"name": "weather", "arguments": {"city": 7') == "7"
    assert not run.may_end()


def test_a_call_without_its_outer_tag_is_constrained_too():
    run = Run("qwen3_coder", tools=TOOLS)
    assert run.write("<function=weather>\n<parameter=town>") == "town>"


def test_a_named_choice_allows_one_call_to_that_tool():
    choice = {"type": "function", "function": {"name": "clock"}}
    assert Run("qwen3", tools=TOOLS, tool_choice=choice).write('<tool_call>\n{"name": "weather"')
    run = Run("qwen3", tools=TOOLS, tool_choice=choice)
    assert run.write('<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>') == ""
    assert run.must_end()


@pytest.mark.parametrize("parallel", [True, False])
def test_parallel_calls_can_be_forbidden(parallel):
    run = Run("qwen3", tools=TOOLS, parallel_tool_calls=parallel)
    call = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    assert run.write(f"{call}\n{call}") == ("" if parallel else call)


def test_choice_none_bars_calls():
    run = Run("qwen3", tools=TOOLS, tool_choice="none")
    assert run.model.encode("<tool_call>")[0] not in run.allowed()
    run = Run("gptoss", tools=TOOLS, tool_choice="none")
    assert run.write("<|channel|>commentary to=functions.clock") == " to=functions.clock"


@pytest.mark.parametrize(
    ("name", "thought"),
    [
        ("qwen3", "<think>\nHmm.\n</think>\n\n"),
        ("qwen3_5_think", "Hmm.\n</think>\n\n"),
        ("gemma4", "<|channel>thought\nHmm.<channel|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_reasoning_is_free_and_the_json_after_it_is_not(name, thought):
    run = Run(name, response_format=schema_format(PERSON), reasoning=True)
    head, tail = thought.split("Hmm.")
    assert run.write(head + "Hmm.") == ""
    assert not run.may_end()
    assert run.write(tail + "Sure") == "Sure"
    assert run.write('{"name": "A", "age": 3}') == ""
    assert run.must_end()
    parser = run.end()
    assert (parser.reasoning, parser.text) == ("Hmm.", '{"name": "A", "age": 3}')


def test_reasoning_off_bars_the_think_block_before_json():
    run = Run("qwen3", response_format={"type": "json_object"}, reasoning=False)
    assert run.write("<think>") == "<think>"


def test_harmony_calls_in_the_order_that_the_model_writes_them():
    run = Run("gptoss", tools=TOOLS)
    header = "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
    assert run.write("<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant" + header) == ""
    assert run.write('{"city":"Oslo"}') == ""
    assert run.end().tool_calls[0].arguments == {"city": "Oslo"}


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "smollm2"])
def test_tools_and_a_schema_allow_a_call_or_the_json_and_nothing_else(name):
    options = {"tools": TOOLS, "response_format": schema_format(PERSON)}
    assert Run(name, **options).write("Hello") == "Hello"
    call, answer = Run(name, **options), Run(name, **options)
    assert call.write(as_the_template_writes(name, [("weather", {"city": "Oslo"})])) == ""
    assert answer.write('{"name": "Oslo", "age": 3}') == ""
    assert (len(call.end().tool_calls), call.parser.text) == (1, "")
    assert (answer.end().tool_calls, answer.parser.text) == ([], '{"name": "Oslo", "age": 3}')


@pytest.mark.parametrize(
    ("schema", "text", "refused"),
    [
        ({"type": "integer"}, "1" * 25, ""),
        ({"type": "number"}, "0." + "3" * 20, ""),
        ({"type": "number"}, "1e-300", ""),
        ({"type": "string"}, '"' + "1" * 40 + '"', ""),
        ({"type": "array"}, "[1,   2]", "  2]"),
        (PERSON, '{"name": "A", "age": 3, "x": 1}', ', "x": 1}'),
        (PERSON | {"additionalProperties": True}, '{"name": "A", "age": 3, "x": 1}', ""),
    ],
)
def test_whitespace_and_invented_keys_cannot_run_away_and_numbers_stay_whole(schema, text, refused):
    assert Run("smollm2", response_format=schema_format(schema)).write(text) == refused


def test_a_keyword_that_grammars_lack_is_checked_when_the_call_ends():
    run = Run("qwen3", tools=[tool("pick", ids={"type": "array", "uniqueItems": True})])
    assert not run.write(
        '<tool_call>\n{"name": "pick", "arguments": {"ids": [1, 1]}}\n</tool_call>'
    )
    assert "non-unique" in run.end().invalid_tool_calls[0].error


def test_the_mask_is_as_wide_as_the_logits_and_bars_their_padding():
    run = Run("smollm2", response_format={"type": "json_object"})
    run.write('{"')
    mask = run.constraint.mask()
    assert mask.shape == (len(run.model.tokenizer) + 7,)
    assert not mask[-7:].any()


@pytest.mark.parametrize(
    ("schema", "start", "loop"),
    [
        ({"type": "object"}, '{"a": [', '"same thing", '),
        (PERSON, '{"name": "', "so on and "),
    ],
)
def test_a_loop_is_never_closed_for_the_model_and_ends_only_without_a_limit(schema, start, loop):
    for limit in (None, 200):
        run = Run("smollm2", response_format=schema_format(schema), max_tokens=limit)
        tokens = run.model.encode(start + loop * 900)
        for at, token in enumerate(tokens):
            assert at % 50 or token in run.allowed()
            run.take(token)
        assert run.constraint.looping == (limit is None)


def test_neither_a_repeat_with_room_nor_a_list_that_is_just_long_is_wound_up():
    array = schema_format({"type": "array"})
    assert Run("smollm2", response_format=array, max_tokens=1000).write(str([0] * 100)) == ""
    numbers = str(random.Random(0).sample(range(1000), 40))
    assert Run("smollm2", response_format=array, max_tokens=100).write(numbers) == ""


class Order(pydantic.BaseModel):
    price: decimal.Decimal
    path: pathlib.Path
    sizes: set[int]
    due: datetime.date | None = None


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "gemma4"])
def test_tools_from_pydantic_and_from_older_drafts_work(name):
    order = tool("order")
    order["function"]["parameters"] = Order.model_json_schema()
    pair = tool("pair", ["both"], both={"type": "array", "items": [{"type": "integer"}] * 2})
    pair["function"]["parameters"]["$schema"] = "http://json-schema.org/draft-07/schema#"
    calls = [("order", {"path": "a/b", "price": 1.5, "sizes": [1, 2]}), ("pair", {"both": [1, 2]})]
    if name != "gemma4":
        calls[0] = ("order", {"price": 1.5} | calls[0][1])
    run = Run(name, tools=[order, pair])
    assert run.write(as_the_template_writes(name, calls)) == ""
    assert [(call.name, call.arguments) for call in run.end().tool_calls] == calls


@pytest.mark.parametrize("day", ["2027-02-28", "2027-12-31", "2028-02-29", "2000-02-29"])
def test_only_real_dates_can_be_written(day):
    date = schema_format({"type": "string", "format": "date"})
    assert Run("smollm2", response_format=date).write(f'"{day}"') == ""
    assert Run("smollm2", response_format=date).write(f'"{int(day[:4]) + 1 | 1}-02-29"') == '9"'
