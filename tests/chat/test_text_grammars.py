"""Strings that are held to a caller's Lark grammar, and tools that the prompt does not list."""

import random
import re

import pytest

from kvmem import InvalidRequestError
from kvmem_core.chat.schema import grammars
from tests.chat.families import CLOCK, WEATHER, assistant, family, result, tool, user
from tests.chat.run import Run

# One family for each way to write a string: in JSON, between tags, between tokens, and as Python.
NOTATIONS = ["qwen2_5", "qwen3_coder", "glm4_7", "gemma4", "lfm2_2_5", "gptoss", "smollm2"]
EDITS = r"""
start: "BEGIN" LF edit+ "END" LF?   // a comment
?edit: "add " /(.+)/ LF line* -> addition
     | "drop "i NAME LF
line: ("+" | "-") /(.*)/ LF
NAME.2: ("a".."z")~1..8
%import common.LF
"""
NESTED = r"""
start: value
value: "[" [value ("," value)*] "]" | NUMBER | TEXT
%import common (NUMBER, WS)
%import common.ESCAPED_STRING -> TEXT
%ignore WS
"""
SAMPLES = [
    (EDITS, 'BEGIN\nadd a "b".py\n+\tsay("\\n é")\n-\nDROP old\nEND\n', "BEGIN\nadd a\n*b\nEND"),
    (NESTED, '[1, ["a\\"b",\n  []], 2.5]', "[1, [2]]]"),
    (r"start: /[\s\S]+/", 'any "text"\nat <all> \\', ""),
    (r"start: /(?s)^a.\x{22}[^\]a-c]{2}$/", 'a\n"\\\t', 'a\n"\\]'),
]


def held_to(source):
    shown = tool("write", ["input"], input={"type": "string"})
    strict = tool("write", ["input"], input={"type": "string", "x-lark": source})
    return shown | {"enforced": strict["function"]["parameters"]}


def forced(name, source):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning": False}
    return Run(name, tools=[held_to(source)], **options)


def spelt(run, text):
    """A call with this text, as the model's template writes it."""
    messages = [user("?"), assistant(None, ("1", "write", {"input": text})), result("1", "RESULT")]
    syntax = run.prompt.expectation.syntax
    spell = run.model.format._vocabulary.spell
    written = run.model.text(messages, tools=[held_to("start: /a/")]).partition("RESULT")[0]
    written = written[written.rindex(spell(syntax.open) + "write") :]
    close = spell(syntax.close) or "}"
    return written[: written.rindex(close) + len(close)]


@pytest.mark.parametrize(("source", "good", "bad"), SAMPLES)
@pytest.mark.parametrize("name", [name for name in NOTATIONS if name != "lfm2_2_5"])
def test_only_text_of_the_grammar_can_be_written(name, source, good, bad):
    run = forced(name, source)
    assert run.write(spelt(run, good)) == ""
    assert [call.arguments for call in run.end().tool_calls] == [{"input": good}]
    run = forced(name, source)
    assert run.write(spelt(run, bad)) or not run.may_end()


@pytest.mark.parametrize("name", NOTATIONS)
def test_whatever_is_sampled_follows_the_grammar(name):
    pattern = r'[ab]{2}\n("|\\)[0-9]\t?é'
    rng = random.Random(0)
    for _ in range(3):
        (call,) = forced(name, f"start: /{pattern}/").wander(rng).tool_calls
        assert re.fullmatch(pattern, call.arguments["input"])


@pytest.mark.parametrize(("source", "good", "bad"), SAMPLES)
def test_a_call_that_no_mask_held_is_validated(source, good, bad):
    run = forced("qwen2_5", source)
    assert run.model.parse(run.prompt, spelt(run, good)).tool_calls
    (invalid,) = run.model.parse(run.prompt, spelt(run, bad)).invalid_tool_calls
    assert "does not follow its grammar" in invalid.error


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("begin: /a/", "does not define 'start'"),
        ("start: other", "does not define 'other'"),
        ("start: <|im_end|>", "not supported"),
        ("start: /(?<=a)b/", "not valid"),
        ('start: ("a"', "not valid"),
        ("start: X\n%import secrets.X", "no common terminal"),
        ("start: /a/\nstart: /b/", "repeated line"),
        ("start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(600)), "more than 500"),
    ],
    ids=range(8),
)
def test_a_bad_grammar_is_refused_with_its_cause(source, words):
    with pytest.raises(InvalidRequestError, match=f"tool 'write'.*{words}"):
        forced("qwen2_5", source)


def test_the_longest_chain_of_definitions_compiles():
    chain = "".join(f'r{n}: ("a" r{n + 1})\n' for n in range(498))
    assert grammars.accepts(f'start: r0\n{chain}r498: "b"', "a" * 498 + "b")


def test_a_tool_that_is_not_listed_changes_no_token_and_can_be_called():
    tools = [CLOCK, WEATHER | {"listed": False}]
    model = family("qwen2_5")
    assert model.text([user("?")], tools=tools) == model.text([user("?")], tools=[CLOCK])
    run = Run("qwen2_5", tools=tools)
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert run.write(call) == ""
    assert [call.name for call in run.end().tool_calls] == ["weather"]
