import json
import random

import pytest

from tests.chat.families import FAMILIES, TOOLS, family, tool, user

ASK = [user("?")]
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
HERMES = f"<tool_call>\n{OSLO}\n</tool_call>"
XML = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"


def parse(name, reply, *, end=True, **options):
    model = family(name)
    return model.parse(model.prompt(ASK, **options), reply, end=end)


def calls(parser):
    return [(call.name, call.arguments) for call in parser.tool_calls]


def single_bytes(name, text):
    vocabulary = family(name).format._vocabulary
    tokens = {piece: token for token, piece in enumerate(vocabulary.pieces())}
    return [tokens[bytes([byte])] for byte in text.encode()]


def test_characters_split_across_tokens_stream_whole():
    text = " 🙂語 \x00\ufffd"
    assert parse("smollm2", single_bytes("smollm2", text)).text == text


def test_half_a_character_at_the_token_limit_is_dropped():
    assert parse("smollm2", single_bytes("smollm2", "a語")[:-1], end=False).text == "a"


def test_padding_ids_and_stray_control_tokens_leave_no_text():
    model = family("qwen3")
    tokens = [*model.encode("a<|im_start|>b"), len(model.tokenizer) + 3]
    assert parse("qwen3", tokens).text == "ab"


@pytest.mark.parametrize(
    ("reply", "stop", "text", "done"),
    [
        ("one two three", "o th", "one tw", True),
        ("one two three", ["three", "e t"], "on", True),
        ("aaab", "aab", "a", True),
        ("one tw", "two", "one tw", False),
        ("one<|im_start|>two", "<|im_start|>", "one", True),
        ("<think>stop here</think>go", "stop", "go", False),
    ],
)
def test_stop_strings(reply, stop, text, done):
    parser = parse("qwen3", reply, stop=stop, end=False)
    assert (parser.text, parser.done) == (text, done)


def test_a_stop_string_is_held_back_only_while_it_may_match():
    model = family("smollm2")
    parser = model.format.parser(model.prompt(ASK, stop="abc"))
    chunks = [parser.feed(token) for token in single_bytes("smollm2", "xabd")]
    assert [chunk and chunk.text for chunk in chunks] == ["x", None, None, "abd"]


def test_stop_strings_do_not_cut_json_or_calls():
    json_mode = {"type": "json_object"}
    assert parse("qwen3", '{"a": "b"}', stop="b", response_format=json_mode).text == '{"a": "b"}'
    assert parse("qwen3", HERMES, stop="Oslo", tools=TOOLS).tool_calls


@pytest.mark.parametrize(("name", "marker"), [("gemma3", "<end_of_turn>"), ("phi3", "<|end|>")])
def test_the_templates_own_end_of_turn_ends_the_reply(name, marker):
    parser = parse(name, f"Yes.{marker}more", end=False)
    assert (parser.text, parser.done) == ("Yes.", True)


@pytest.mark.parametrize("switch", [None, False])
@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", "<think>\nHmm.\n</think>\n\nYes."),
        ("smollm2", "\n<think>Hmm.</think> Yes."),
        ("gemma4", "<|channel>thought\nHmm.\n<channel|>Yes."),
        ("mistral_medium_3_5", "[THINK]Hmm.[/THINK]Yes."),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hmm.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Yes.",
        ),
        ("muse_spark", " to=self<|message|>Hmm.<|eom|><|start|>assistant to=user<|message|>Yes."),
    ],
)
def test_reasoning_is_kept_apart_even_when_switched_off(name, reply, switch):
    parser = parse(name, reply, reasoning=switch)
    assert (parser.reasoning, parser.text) == ("Hmm.", "Yes.")


def test_a_prompt_that_opens_the_think_block_starts_in_reasoning():
    parser = parse("qwen3_5_think", "Hmm, and", end=False)
    assert (parser.reasoning, parser.text) == ("Hmm, and", "")


@pytest.mark.parametrize(
    ("name", "reply", "text"),
    [
        ("qwen3", f"Let me see.\n{HERMES}", "Let me see."),
        ("smollm2", f"Let me see.\n{HERMES}", "Let me see."),
        ("qwen3", f"{HERMES}\nDone.", "Done."),
        ("qwen3", OSLO, ""),
        ("qwen3", f"<tool_call>{OSLO}", ""),
        ("qwen3", '<tool_call>{"arguments": "{\\"city\\":\\"Oslo\\"}", "name": "weather"}', ""),
        ("qwen3_coder", f"<tool_call>\n{XML}\n</tool_call>", ""),
        ("qwen3_coder", f"Let me see.\n\n{XML}", "Let me see."),
        ("qwen3_coder", f"<tool_call>{XML.replace(chr(10), '')}</tool_call>", ""),
        ("llama3_1", '<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}', ""),
        ("llama3_2", '{"name":"weather","parameters":{"city":"Oslo"}}', ""),
        ("mistral_medium_3_5", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}', ""),
        ("gemma4", '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>', ""),
        ("lfm2_2_5", "<|tool_call_start|>[weather(city='Oslo')]<|tool_call_end|>", ""),
        (
            "gptoss",
            "<|channel|>commentary<|message|>Let me see.<|end|><|start|>assistant<|channel|>"
            'commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}<|call|>',
            "Let me see.",
        ),
    ],
)
def test_calls_as_models_write_them(name, reply, text):
    parser = parse(name, reply, tools=TOOLS)
    assert (calls(parser), parser.text) == ([("weather", {"city": "Oslo"})], text)
    assert not parser.invalid_tool_calls


def test_each_parallel_call_streams_when_it_closes():
    model = family("qwen3")
    parser = model.format.parser(model.prompt(ASK, tools=TOOLS))
    for expected in (1, 2):
        for token in model.encode(HERMES + "\n"):
            parser.feed(token)
        assert len({call.id for call in parser.tool_calls}) == expected


@pytest.mark.parametrize(
    ("name", "reply", "options"),
    [
        ("llama3_1", '{"name": "Alice", "age": 3}', {"tools": TOOLS}),
        ("qwen3", f"Write {OSLO} ", {"tools": TOOLS}),
        ("smollm2", HERMES, {}),
        ("smollm2", "a <tool_ca", {"tools": TOOLS}),
        (
            "smollm2",
            '{"a": "<tool_call>"}',
            {"tools": TOOLS, "response_format": {"type": "json_object"}},
        ),
    ],
)
def test_text_that_only_resembles_a_call_stays_text(name, reply, options):
    parser = parse(name, reply, **options)
    assert (parser.text, parser.tool_calls, parser.invalid_tool_calls) == (reply, [], [])


def test_a_control_token_that_is_only_spelt_out_starts_no_call():
    parser = parse("qwen3", single_bytes("qwen3", f"See {HERMES}"), tools=TOOLS)
    assert (parser.text, parser.tool_calls) == (f"See {HERMES}", [])


def test_a_closing_tag_inside_an_argument_does_not_end_the_call():
    city = "}\n</tool_call><tool_call>"
    reply = HERMES.replace('"Oslo"', json.dumps(city))
    assert calls(parse("smollm2", reply, tools=TOOLS)) == [("weather", {"city": city})]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": ["string", "null"]}, "2027-03-04", "2027-03-04"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "2027", "2027"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, ' "a"\n b ', ' "a"\n b '),
        ({"type": ["integer", "null"]}, "12", 12),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["a", 1]', ["a", 1]),
    ],
)
def test_unquoted_values_take_their_type_from_the_schema(schema, written, value):
    reply = f"<tool_call>\n{XML.replace('Oslo', written)}\n</tool_call>"
    parser = parse("qwen3_coder", reply, tools=[tool("weather", city=schema)])
    assert calls(parser) == [("weather", {"city": value})]


@pytest.mark.parametrize(
    ("reply", "end", "name", "error"),
    [
        (HERMES.replace("weather", "other"), True, "other", "no tool named"),
        (HERMES.replace('"Oslo"', "7"), True, "weather", "not of type 'string'"),
        (HERMES.replace('"Oslo"', '"\\ud800"'), True, "weather", "lone surrogate"),
        (HERMES.replace('"Oslo"', "NaN"), True, "weather", "nan"),
        (HERMES.replace('"Oslo"', "[" * 3000), True, "weather", "could not be parsed"),
        ("<tool_call>nonsense</tool_call>", True, None, "could not be parsed"),
        (HERMES[:-20], False, "weather", "ended before"),
    ],
    ids=range(7),
)
def test_a_bad_call_is_reported_and_never_returned_as_valid(reply, end, name, error):
    parser = parse("qwen3", reply, end=end, tools=TOOLS)
    (invalid,) = parser.invalid_tool_calls
    assert (invalid.name, parser.tool_calls, parser.text) == (name, [], "")
    assert error in invalid.error


@pytest.mark.parametrize("name", FAMILIES)
def test_fuzzed_replies_never_raise(name):
    model, rng = family(name), random.Random(name)
    prompt = model.prompt(ASK, tools=TOOLS, stop="zz")
    syntax, vocabulary = prompt.expectation.syntax, model.format._vocabulary
    parts = [syntax.open, syntax.after_name, syntax.between or "", syntax.close]
    if syntax.fields:
        parts += [*syntax.fields.opens, *syntax.fields.joins, *syntax.fields.ends]
    parts = [*map(vocabulary.spell, parts * 3), *vocabulary.controls, "weather", "clock", "city"]
    parts += ['{"city": "a"}', *'{}[]":,\\\n z1', "\\ud800", "1e999", "to=", "final", "語"]
    for _ in range(100):
        text = "".join(rng.choices(parts, k=rng.randint(0, 10)))
        if rng.random() < 0.6:
            text = vocabulary.spell(syntax.open + syntax.head("weather")) + text
        tokens = model.encode(text)
        tokens.insert(rng.randint(0, len(tokens)), rng.randrange(len(model.tokenizer) + 7))
        parser = model.parse(prompt, tokens[rng.random() < 0.1 :], end=rng.random() < 0.7)
        history = model.format.history(prompt, parser)
        invalid = [vars(call) for call in parser.invalid_tool_calls]
        assert json.dumps(
            [history.messages, parser.reasoning, invalid], ensure_ascii=False, allow_nan=False
        ).encode()
