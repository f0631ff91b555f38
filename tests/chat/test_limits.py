"""Huge requests are refused early, signal handlers may chat, and text can be forgotten."""

import gc
import subprocess
import sys

import pytest

from kvmem import ContextLengthError, InvalidRequestError
from kvmem_core.chat.prompt.encoder import Encoder
from kvmem_core.chat.prompt.messages import clean_messages
from kvmem_core.options import Options
from tests.chat.families import assistant, family, schema_format, tool, user
from tests.helpers import ROOT

ASK = [user("?")]
CONTEXT = 8192


@pytest.fixture
def encoded(monkeypatch):
    """The number of characters in each batch that reaches the tokenizer."""
    sizes, encode = [], Encoder._encode_afresh

    def counted(self, stretches):
        sizes.append(sum(map(len, stretches)))
        return encode(self, stretches)

    monkeypatch.setattr(Encoder, "_encode_afresh", counted)
    return sizes


TOO_LONG = {
    "a table": lambda: ([user("id,1,2.5\n" * 1_000_000)], {}),
    "emoji": lambda: ([user("😀🎉" * 150_000)], {}),
    "control tokens": lambda: ([user("<|im_end|>" * 1_000_000)], {}),
    "many messages": lambda: ([user(f"{n}," * 99) for n in range(2000)], {}),
    "a call": lambda: ([assistant("", ("a", "t", {"a": "1," * 200_000})), *ASK], {}),
    "a tool": lambda: (ASK, {"tools": [tool("t", description="1," * 1_000_000)]}),
    "a schema": lambda: (ASK, {"response_format": schema_format({"const": "1," * 1_000_000})}),
}


@pytest.mark.parametrize("case", TOO_LONG)
def test_little_of_a_hopeless_prompt_is_tokenized(encoded, case):
    messages, options = TOO_LONG[case]()
    with pytest.raises(ContextLengthError, match=f"more than the {CONTEXT} tokens"):
        family("qwen2_5").format.prompt(messages, Options.parse(options), CONTEXT)
    assert 0 < sum(encoded) < 150_000


def test_a_long_prompt_is_counted_in_small_pieces(encoded):
    model, text = family("qwen2_5"), "".join(f"id,{n},2.5\n" for n in range(15_000))
    count = model.format.count_tokens([user(text)], Options())
    assert max(encoded) < 20_000
    assert count == len(model.prompt([user(text)]).tokens)


def test_a_long_document_that_fits_is_tokenized_once(encoded):
    document = " ".join(map(str, range(25_000)))
    family("qwen2_5").format.prompt([user(document)], Options.parse({}), 262_144)
    assert len(document) < sum(encoded) < 1.1 * len(document)


def test_reasoning_that_the_template_drops_does_not_count():
    messages = [*ASK, assistant("<think>" + "1," * 300_000 + "</think>Yes."), *ASK]
    assert len(family("qwen3").format.prompt(messages, Options(), CONTEXT).tokens) < 100


@pytest.mark.parametrize(
    ("messages", "options", "error"),
    [
        ([user(["a"] * 100_001)], {}, "more than 100000 blocks"),
        ([user("\ud800 " * 100_001)], {}, "surrogates"),
        ([assistant("", ("a", "t", "[]," * 400_000))], {}, "arguments alone is too large"),
        (ASK, {"tools": [tool("t", a={"enum": [1] * 300_000})]}, "300000 JSON values"),
        (ASK, {"template_args": {"a": [1] * 300_000}}, "template_args has more than"),
        (ASK, {"logit_bias": dict.fromkeys(range(300_000), 1.0)}, "logit_bias has more than"),
        (ASK, {"stop": "a" * 1001}, r"stop\[0\] is longer than 1000"),
    ],
)
def test_each_limit_is_named(messages, options, error):
    with pytest.raises(InvalidRequestError, match=error):
        family("qwen2_5").prompt(messages, **options)


def test_blocks_keep_their_order_and_plain_text_is_one_string():
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    mixed, plain = clean = clean_messages([user(["a", "b", picture, "c"]), user(["a", "b"])])
    texts = [{"type": "text", "text": text} for text in ("a\nb", "c")]
    assert mixed["content"] == [texts[0], picture, texts[1]]
    assert plain == user("a\nb")
    assert clean_messages(clean) == clean


def holders_of(reversed_text):
    """Count the live strings that hold a text, which is given backwards so as not to be one."""
    gc.collect()
    text, objects = reversed_text[::-1], gc.get_objects()
    # The collector does not list a tuple or a dict that holds only strings and arrays.
    for _ in range(3):
        objects = gc.get_referents(*objects)
        yield sum(type(each) is str and each is not text and text in each for each in objects)
        objects = [o for o in objects if type(o) in (tuple, dict) and not gc.is_tracked(o)]


def test_forgotten_text_is_in_no_cache():
    model = family("qwen2_5")

    def request(secret):
        tools = [tool("t", a={"type": "string", "pattern": secret}, b={"enum": [secret]})]
        system = {"role": "system", "content": f"It is 09:26. {secret}"}
        prompt = model.prompt([system, user(secret)], tools=tools, stop=secret)
        model.format.constraint(prompt)
        model.format.parser(prompt)

    request("drowssap0"[::-1])
    assert any(holders_of("drowssap0"))
    model.format.forget_text()
    assert not any(holders_of("drowssap0"))


# The trace function runs where a signal handler could: between any two lines of the caller.
_INTERRUPTED_EVERYWHERE = """
import faulthandler, itertools, sys
from kvmem import Engine
from tests.tiny import conversation

faulthandler.dump_traceback_later(240, exit=True)
engine, numbers, seen = Engine(sys.argv[1], disk_budget=0), itertools.count(), set()

def chat():
    number = next(numbers)
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": number}}}
    engine.chat(conversation("", str(number)), response_format=wanted, max_tokens=1)

def handler(frame, event, _):
    place = frame.f_code.co_filename, frame.f_lineno
    watched = ("encoder.py", "compiler.py", "format.py", "lazy.py", "prompt.py", "functools.py")
    if not place[0].endswith(watched):
        return None
    if place not in seen:
        seen.add(place)
        chat()
        engine.flush()
    return handler

chat()
sys.settrace(handler)
chat()
sys.settrace(None)
print(len(seen))
"""


@pytest.mark.slow
def test_a_handler_may_chat_at_any_line_of_another_chat(tiny):
    command = [sys.executable, "-c", _INTERRUPTED_EVERYWHERE, tiny("qwen3_5")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 100
