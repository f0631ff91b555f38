"""What the model wrote arrives as it meant it: never as another call, and never lost."""

import itertools
import json
import random

import pytest

from tests.chat.families import TOOLS, family, tool, user
from tests.chat.run import Run

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
READ = tool("read", ["path"], path=TEXT, offset=WHOLE, limit=WHOLE)
EDIT = tool("edit", ["old", "new"], old=TEXT, new=TEXT, path=TEXT, line=WHOLE)
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
CALLED = [("weather", {"city": "Oslo"})]
FINAL = "<|channel|>final<|message|>"


def xml(name, pairs, closer="\n</parameter>\n"):
    fields = "".join(f"<parameter={key}>\n{value}{closer}" for key, value in pairs)
    return f"<tool_call>\n<function={name}>\n{fields}</function>\n</tool_call>"


def json_object(pairs):
    return "{" + ", ".join(f'"{key}": {json.dumps(value)}' for key, value in pairs) + "}"


def gemma(value):
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else value


WRITERS = {
    "qwen3": lambda n, p: (
        f'<tool_call>\n{{"name": "{n}", "arguments": {json_object(p)}}}\n</tool_call>'
    ),
    "gptoss": lambda n, p: (
        f" to=functions.{n}<|channel|>commentary json<|message|>{json_object(p)}"
    ),
    "qwen3_coder": xml,
    "seed": lambda n, p: (
        xml(n, p, "</parameter>\n")
        .replace("tool_call", "seed:tool_call")
        .replace(">\n", ">")
        .replace("><", ">\n<")
    ),
    "glm4_7": lambda n, p: (
        f"<tool_call>{n}"
        + "".join(f"<arg_key>{k}</arg_key><arg_value>{v}</arg_value>" for k, v in p)
        + "</tool_call>"
    ),
    "gemma4": lambda n, p: (
        f"<|tool_call>call:{n}{{{','.join(f'{k}:{gemma(v)}' for k, v in p)}}}<tool_call|>"
    ),
    "lfm2": lambda n, p: (
        f"<|tool_call_start|>[{n}({', '.join(f'{k}={v!r}' for k, v in p)})]<|tool_call_end|>"
    ),
}


def calls(parser):
    assert not parser.invalid_tool_calls
    return [(call.name, call.arguments) for call in parser.tool_calls]


def played(name, text, tools=TOOLS, **options):
    """The reply of a model that wants this text, all of which must be allowed."""
    run = Run(name, tools=tools, **{"reasoning": False} | options)
    assert run.write(text) == ""
    return run.end()


@pytest.mark.parametrize("name", WRITERS)
def test_arguments_come_in_any_order_once_each_with_the_required_ones(name):
    pairs = [("path", "a.py"), ("offset", 300), ("limit", 20)]
    for order in itertools.permutations(pairs):
        assert calls(played(name, WRITERS[name]("read", order), [READ])) == [("read", dict(pairs))]
    for bad in ([*pairs[:2], ("offset", 1)], pairs[1:], [*pairs, ("path", "b")][::-1]):
        assert Run(name, tools=[READ], reasoning=False).write(WRITERS[name]("read", bad))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder"])
def test_the_keys_of_nested_and_pieced_objects_come_in_any_order(name):
    page = {"allOf": [{"properties": {"offset": WHOLE}}, {"properties": {"limit": WHOLE}}]}
    tools = [tool("read", pages={"type": "array", "items": page})]
    pages = [{"limit": 1, "offset": 2}, {"offset": 3, "limit": 4}]
    written = json.dumps(pages) if name == "qwen3_coder" else pages
    reply = played(name, WRITERS[name]("read", [("pages", written)]), tools)
    assert calls(reply) == [("read", {"pages": pages})]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder"])
def test_a_hundred_properties_are_all_tracked(name):
    pairs = [(f"p{at}", at % 10) for at in range(100)]
    tools = [tool("wide", dict(pairs), **dict.fromkeys(dict(pairs), WHOLE))]
    random.Random(0).shuffle(pairs)
    assert calls(played(name, WRITERS[name]("wide", pairs), tools)) == [("wide", dict(pairs))]
    for key in ("p0", "p99"):
        assert Run(name, tools=tools).write(WRITERS[name]("wide", [(key, 1), (key, 2), *pairs]))
    assert Run(name, tools=tools).write(WRITERS[name]("wide", pairs[1:]))


def test_an_edit_that_repeats_itself_arrives_whole():
    old = "".join(f"total_{n} = prices[{n}] * amounts[{n}]\n" for n in range(60))
    pairs = [("old", old), ("new", "check()\n" + old)]
    run = Run("qwen3", tools=[EDIT])
    assert run.write(WRITERS["qwen3"]("edit", pairs)) == ""
    assert (calls(run.end()), run.constraint.looping) == ([("edit", dict(pairs))], False)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r'"\u00e9\ud83d\ude00\/"', "é😀/"),
        ("1.5e-300", 1.5e-300),
        ("0.30000000000000004", 0.1 + 0.2),
        ("1" * 30, int("1" * 30)),
        ('{\n  "a": [\n    1\n  ]\n}', {"a": [1]}),
    ],
)
def test_every_spelling_of_a_json_value_keeps_its_meaning(written, value):
    text = WRITERS["qwen3"]("set", [("value", "X")]).replace('"X"', written)
    assert calls(played("qwen3", text, [tool("set", value={})])) == [("set", {"value": value})]


@pytest.mark.parametrize("closer", ["</parameter>\n", "</parameter>", "\n</parameter>\n\n"])
def test_a_closer_with_other_line_breaks_swallows_nothing(closer):
    pairs = [("old", "x = 1"), ("new", ""), ("path", "a.py")]
    assert calls(played("qwen3_coder", xml("edit", pairs, closer), [EDIT])) == [
        ("edit", dict(pairs))
    ]


def test_a_number_may_be_closed_without_its_line_break():
    pairs = [("line", 20), ("old", "a"), ("new", "b")]
    reply = played("qwen3_coder", xml("edit", pairs, "</parameter>\n"), [EDIT])
    assert calls(reply) == [("edit", dict(pairs))]


@pytest.mark.parametrize(
    "value",
    ['end = "</parameter>"', "<parameter>1</parameter>\n</config>", "a\n</parameter>\nb", "\n a\n"],
)
def test_a_quoted_closer_survives(value):
    pairs = [("old", value), ("new", value)]
    assert calls(played("qwen3_coder", xml("edit", pairs), [EDIT])) == [("edit", dict(pairs))]


@pytest.mark.parametrize(
    "pairs",
    [[("old", "a")], [("old", "a"), ("new", "b"), ("path", "c"), ("line", 1), ("old", "d")]],
)
def test_a_loosely_closed_call_that_lacks_or_repeats_a_key_is_reported(pairs):
    model = family("qwen3_coder")
    prompt = model.prompt([user("?")], tools=[EDIT])
    parser = model.parse(prompt, xml("edit", pairs, "</parameter>\n"))
    assert (len(parser.tool_calls), len(parser.invalid_tool_calls)) == (0, 1)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", "I would write `<function=clock>`, but I will not."),
        ("qwen3_coder", "<function=clock> is how it starts."),
        ("qwen3_coder", "Like so:\n<function=clock>\n</function>\nBut I will not."),
        ("qwen3_coder", f"Like so:\n```\n{xml('clock', [])}\n```"),
        ("qwen3", "Calls start with `<tool_call>` and end with </tool_call>."),
        ("qwen3", "I put calls in <tool_call> tags."),
        ("qwen3", f"You could send {OSLO}"),
        ("qwen3", f"Like so:\n{OSLO}\nShall I?"),
        ("qwen3", f"Like so:\n```json\n{OSLO}\n```"),
        ("qwen3", '{"name": "weather", "description": "Does a thing.", "parameters": {}}'),
        ("qwen3", 'Here:\n{"name": "other", "arguments": {}}'),
        ("smollm2", "The tag is `<tool_call>`."),
        ("lfm2", "[weather](http://localhost) is a link."),
    ],
)
def test_a_call_that_is_only_mentioned_stays_text(name, text):
    parser = played(name, text)
    assert (calls(parser), parser.text) == ([], text)


@pytest.mark.parametrize(
    ("name", "before", "call"),
    [
        ("llama3_1", "", '{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}'),
        ("llama3_1", "", f'{{"type": "function", "function": {OSLO}}}'),
        ("llama3_2", "", "[weather(city='Oslo')]"),
        ("llama3_2", "Let me see.\n\n", '{"name": "weather", "parameters": {"city": "Oslo"}}'),
        ("lfm2", "", '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>'),
        ("lfm2", "Let me see.\n", "[weather(city='Oslo')]"),
        ("qwen3", "", OSLO),
        ("qwen3", "Let me see.\n", OSLO + "\n"),
        ("qwen3", "Let me see.\n", json.dumps(json.loads(OSLO), indent=4)),
        ("qwen3", "Let me see.\n", '{"arguments": "{\\"city\\": \\"Oslo\\"}", "name": "weather"}'),
        ("qwen3", "Let me call ", f"<tool_call>\n{OSLO}\n</tool_call>"),
        ("qwen3", "An odd ` and ", f"<tool_call>\n{OSLO}\n</tool_call>"),
        ("describing", "", f"<tool_call>{OSLO}</tool_call>"),
        ("describing", "", repr({"type": "function", "function": json.loads(OSLO)})),
        ("describing", "junk", f"{OSLO}\n</tool_call>"),
        ("qwen3_coder", "Let me see.\n", OSLO),
        ("gemma3", "Let me see.\n", f"[{OSLO}]"),
    ],
)
def test_a_call_at_the_end_of_a_reply_is_delivered(name, before, call):
    parser = played(name, before + call)
    assert (calls(parser), parser.text) == (CALLED, before.strip())


@pytest.mark.parametrize("before", ["", "Let me see.\n"])
def test_several_calls_without_tags_are_all_delivered(before):
    assert calls(played("describing", f"{before}{OSLO}\n{OSLO}")) == CALLED * 2


def test_python_literals_keep_their_meaning():
    value = {"a": ["it's", 'a "b"\n\\d\x01é', None, True, -1.5]}
    reply = played("lfm2", WRITERS["lfm2"]("set", [("value", value)]), [tool("set", value={})])
    assert calls(reply) == [("set", {"value": value})]


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>analysis to=functions.weather <|constrain|>json",
        "<|channel|>analysis to=functions.weather code",
        " to=functions.weather<|channel|>analysis",
        "<|channel|>commentary to=functions.weather",
    ],
)
def test_harmony_calls_from_any_channel(header):
    thought = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
    parser = played("gptoss", f'{thought}{header}<|message|>{{"city": "Oslo"}}', reasoning=None)
    assert (calls(parser), parser.reasoning) == (CALLED, "Hmm.")


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(
    ("name", "opener", "closer"),
    [
        ("qwen3", "<think>\n", "</think>\n\n"),
        ("qwen3_5_think", "", "</think>\n\n"),
        ("seed", "<seed:think>", "</seed:think>"),
        ("gptoss", "<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{FINAL}"),
    ],
)
def test_a_turn_does_not_end_before_reasoning_has_led_to_something(name, opener, closer, tools):
    run = Run(name, tools=tools)
    for text in (opener + "Hmm.", f" I could send {OSLO} or not.", closer):
        assert (run.write(text), run.may_end()) == ("", False)
    run.write("No.")
    parser = run.end()
    assert (calls(parser), parser.text, parser.reasoning[:4]) == ([], "No.", "Hmm.")


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("after", ["", "\n</think>\n"])
@pytest.mark.parametrize("call", [xml("weather", [("city", "Oslo")]), OSLO])
def test_a_finished_call_that_ends_the_reasoning_is_delivered(call, after, choice):
    run = Run("qwen3_5_think", tools=TOOLS, tool_choice=choice)
    assert (run.write(f"I should look.\n\n{call[:40]}"), run.may_end()) == ("", False)
    assert run.write(call[40:] + after) == ""
    if after and choice == "required":  # the grammar holds from the end of reasoning
        assert run.write(xml("weather", [("city", "Oslo")])) == ""
    parser = run.end()
    assert (calls(parser), parser.text, parser.reasoning[:14]) == (CALLED, "", "I should look.")


def test_reasoning_cannot_run_on_into_the_next_turn():
    run = Run("qwen3")
    run.write("<think>Hmm.")
    assert run.model.encode("<|im_start|>")[0] not in run.allowed()


def test_a_call_in_reasoning_that_an_answer_follows_is_not_made():
    thought = "I could write\n" + xml("clock", [])
    parser = played("qwen3_5_think", f"{thought}\n</think>\n\nDone.", reasoning=None)
    assert (calls(parser), parser.reasoning, parser.text) == ([], thought, "Done.")


@pytest.mark.parametrize("budget", [0, 5])
@pytest.mark.parametrize(
    ("name", "opener", "closer"),
    [
        ("qwen3", "<think>", "</think>"),
        ("qwen3_5_think", "", "</think>"),
        ("gptoss", "<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{FINAL}"),
    ],
)
def test_reasoning_is_closed_when_its_budget_is_spent(name, opener, closer, budget):
    run = Run(name, reasoning_budget=budget)
    assert run.write(opener + " a" * 9) == " a" * (9 - budget)
    assert run.write(closer + "Yes.") == ""
    assert (run.end().text, run.parser.reasoning_tokens) == ("Yes.", budget)


@pytest.mark.parametrize("budget", [1, 2, 3, 4])
def test_a_budget_ends_between_whole_characters(budget):
    run = Run("qwen3", reasoning_budget=budget)
    run.write("<think>")
    for byte in "研究".encode():
        if run.by_piece[bytes([byte])] in run.allowed():
            run.take(run.by_piece[bytes([byte])])
    assert run.write("</think>Yes.") == ""
    assert run.end().reasoning == ("研" if budget <= 3 else "研究")


@pytest.mark.parametrize("name", WRITERS)
def test_arguments_stream_before_the_call_closes_and_a_cut_call_stays_unfinished(name):
    run = Run(name, tools=[READ], reasoning=False)
    run.write(WRITERS[name]("read", [("path", "one two three END")]).partition(" END")[0])
    deltas = [delta for chunk in run.chunks if chunk for delta in chunk.tool_call_deltas]
    assert len(deltas) > 3 and {delta.name for delta in deltas} == {"read"}
    assert "".join(delta.arguments for delta in deltas) == '{"path": "one two three'
    assert run.parser.finish() is None
    assert ([call.id for call in run.parser.invalid_tool_calls]) == [deltas[0].id]


@pytest.mark.parametrize("name", WRITERS)
def test_no_cut_makes_a_valid_call_with_other_arguments(name):
    model, pairs = family(name), [("path", "a"), ("limit", 20)]
    prompt = model.prompt([user("?")], tools=[READ, tool("re")], reasoning=False)
    tokens = model.encode(WRITERS[name]("read", pairs))
    for length in range(len(tokens)):
        parser = model.parse(prompt, tokens[:length], end=False)
        assert all(call.arguments == dict(pairs) for call in parser.tool_calls)


def test_allowed_tools_are_the_only_ones_callable_and_the_prompt_keeps_its_start():
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    options = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    assert Run("qwen3", **options).write(f"<tool_call>\n{OSLO}").startswith("weather")
    texts = [family("qwen3").text([user("?")], **o) for o in (options, {"tools": TOOLS})]
    assert texts[0].partition("?")[0] == texts[1].partition("?")[0]
