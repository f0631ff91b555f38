"""A pause of the garbage collector is charged to no schema, grammar or pattern."""

import gc
import time

import pytest

from kvmem_core.chat.constraint import constraint
from kvmem_core.chat.constraint.lark import Lark
from kvmem_core.chat.schema import alternatives, validation
from tests.chat.families import WEATHER, family, schema_format, tool, user
from tests.chat.run import Run


@pytest.fixture(params=[True, False], ids=["collector", "work"])
def collects(request):
    return request.param


@pytest.fixture
def pause_in(monkeypatch, collects):
    """`pause_in(owner, name)` makes the first call of that function take a minute of CPU time."""
    thread_time = time.thread_time
    pauses = []
    monkeypatch.setattr(time, "thread_time", lambda: thread_time() + sum(pauses))

    def patch(owner, name):
        function = getattr(owner, name)

        def paused(*arguments):
            if not pauses:
                pauses.append(60)
                if collects:
                    gc.collect()
            return function(*arguments)

        monkeypatch.setattr(owner, name, paused)

    gc.disable()  # a collection of its own accord could fall on a pause that is meant to be work
    yield patch
    gc.enable()


def test_a_valid_call_stays_valid(pause_in, collects):
    model = family("qwen2_5")
    prompt = model.prompt([user("?")], tools=[WEATHER])
    pause_in(validation, "_with_matched_keys")
    reply = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert bool(model.parse(prompt, reply).tool_calls) == collects


def test_a_string_of_digits_stays_a_string(pause_in, collects):
    model = family("qwen3_coder")
    prompt = model.prompt([user("?")], tools=[WEATHER])
    pause_in(alternatives, "_expand")
    call = "<function=weather>\n<parameter=city>\n12\n</parameter>\n</function>"
    calls = model.parse(prompt, f"<tool_call>\n{call}\n</tool_call>").tool_calls
    assert [call.arguments for call in calls] == ([{"city": "12"}] if collects else [])


def test_a_schema_is_still_compiled(pause_in, collects, caplog):
    pause_in(Lark, "name")
    Run("qwen2_5", tools=[tool(f"new_{collects}", size={"type": "integer"})])
    assert ("too large to enforce" not in caplog.text) == collects


def test_a_grammar_still_holds(pause_in, collects):
    run = Run("qwen2_5", response_format=schema_format({"type": "integer"}))
    pause_in(constraint, "_allowed")
    assert bool(run.write("no")) == collects
