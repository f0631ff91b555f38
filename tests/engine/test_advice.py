"""True reasons, and advice that works when it is pasted."""

import datetime
import re
import shutil
import time

import pytest

from kvmem import Engine
from kvmem_core.engine.changing_text import volatile_pattern
from tests.helpers import follow_up
from tests.tiny import ask, conversation, text

RULES = "You are a clerk. Be brief, and never guess.\n"
LONG_RULES = "Rules\n" + "\n".join(text(60, n) for n in range(12))
HISTORY = conversation("", *(text(300, n) for n in range(5)))[1:]
TOOL = {"type": "function", "function": {"name": "a", "parameters": {"type": "object"}}}


def noise(seed, lines=2):
    return "\n\n".join(text(80, f"{seed} {line}") for line in range(lines))


# Each gives a system prompt for a seed, and a text that must stay in its place.
PROMPTS = {
    "heading": (lambda n: f"{RULES}Use this context:\n\n{noise(n)}", RULES),
    "same line": (lambda n: f"{RULES}Context: {noise(n)}", RULES),
    "markdown": (lambda n: f"{RULES}## Notes (new)\n{noise(n)}\n\n{LONG_RULES}", LONG_RULES),
    "tag": (lambda n: f'<notes by="app">{noise(n)}</notes>\n{RULES}', RULES),
    "label": (lambda n: f"Tickets open: {n}\n{RULES}{LONG_RULES}", LONG_RULES),
    "tag and clock": (
        lambda n: f"Hi.\n<memories>\n{noise(n)}\n</memories>\n{RULES}\nTime: 2031-04-0{n} 9:00",
        RULES,
    ),
    "shared by chance": (
        lambda n: f"{RULES}Found:\n{noise(n // 4, 1)}\n\n{noise(n)}\n\n{noise(-n // 9, 1)}",
        RULES,
    ),
    "no heading": (lambda n: f"{RULES}{noise(n)}", RULES),
    "first": (lambda n: f"{noise(n)}\n\n{LONG_RULES}", LONG_RULES),
    "quotes": (lambda n: f'{RULES}It\'s "known" in C:\\ \x1b[0m:\n{noise(n)}', RULES),
}


@pytest.mark.parametrize("kind", PROMPTS)
def test_the_pattern_holds_for_later_prompts_too(kind):
    prompt, fixed = PROMPTS[kind]
    pattern = volatile_pattern([[prompt(n)] for n in (1, 2, 3)])
    (left,) = {re.sub(pattern, "@", prompt(n)) for n in range(1, 10)}
    assert fixed in left
    assert pattern.isprintable() and not set(pattern) & set("'\"")


def advice_after(engine, caplog, turn, agent="a", count=5, **options):
    """Take turns, each with the system prompt, history and options that `turn` gives."""
    history = list(HISTORY)
    for number in range(count):
        system, shown, more = turn(number, history)
        messages = [{"role": "system", "content": system}, *shown]
        reply = ask(engine, messages, agent=agent, max_tokens=1, **more, **options)
        history = follow_up(history, reply, text(100, f"question {number}"))
    said = [record.getMessage() for record in caplog.records if "turns running" in record.message]
    caplog.clear()
    return said, reply


@pytest.fixture
def engine(tiny):
    with Engine(tiny(), disk_budget=0, prefetch=False) as engine:
        yield engine


@pytest.mark.parametrize("agent", ["a", None])
def test_a_changing_system_prompt_gets_a_pattern_once_that_mends_it(engine, caplog, agent):
    def turn(number, history):
        return PROMPTS["heading"][0](number), history, {}

    (said,), reply = advice_after(engine, caplog, turn, agent)
    assert any(info.advice and info.advice in said for info in engine.agents.list())
    if agent:
        assert reply.cache.lost_tokens > 0.85 * reply.usage.prompt_tokens
    pattern = re.search(r'volatile=r"(.*)"', said)[1]
    said, reply = advice_after(engine, caplog, turn, agent and "b", volatile=pattern)
    assert not said and reply.usage.cached_tokens > 0.7 * reply.usage.prompt_tokens


@pytest.mark.parametrize(
    "turn, expected",
    [
        (
            lambda n, h: (RULES, h, {"tools": [TOOL | {"function": {"name": f"t{n}"}}]}),
            "fixed tool",
        ),
        (
            lambda n, h: (RULES, [{"role": "user", "content": noise(n)}, *h[1:]], {}),
            'keep=("tokens", ',
        ),
    ],
    ids=["tools", "summaries"],
)
def test_other_causes_get_their_own_advice(engine, caplog, turn, expected):
    (said,), _ = advice_after(engine, caplog, turn)
    assert expected in said
    engine.agents.delete("a")
    ask(engine, HISTORY, agent="a")
    assert not engine.agents.get("a").advice


def test_two_lost_turns_or_a_clock_get_no_advice(engine, caplog):
    assert not advice_after(engine, caplog, lambda n, h: (noise(min(n, 1)), h, {}))[0]

    def clock(number, history):
        return f"Now: {datetime.datetime.now().isoformat()}", history, {}

    said, reply = advice_after(engine, caplog, clock, "b")
    assert not said and reply.cache.match == "extend"
    assert "volatile text was moved" in reply.cache.reason


def test_an_unnamed_caller_is_told_that_only_its_tools_differ(engine):
    messages = conversation(RULES, "hi")
    later = follow_up(messages, ask(engine, messages), "more")
    reason = ask(engine, later, tools=[TOOL]).cache.reason
    assert reason.endswith(": tools changed.")
    assert "first turn" in ask(engine, conversation(RULES + "!", "hi")).cache.reason


def test_a_hit_after_another_models_turn_is_a_hit(tiny, tmp_path):
    with (
        Engine(tiny(), cache_dir=tmp_path) as one,
        Engine(tiny("qwen3"), cache_dir=tmp_path) as two,
    ):
        for engine in (one, two):
            reply = ask(engine, HISTORY, agent="a")
            engine.flush()
        assert "model changed" in reply.cache.reason
        assert "seen before" in ask(one, HISTORY, agent="a").cache.reason


def test_a_new_date_is_named_and_rebuilt(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    turns = "{% for m in messages %}{{ m.role }}\n{{ m.content }}\n{% endfor %}assistant\n"
    (model / "chat_template.jinja").write_text("{{ strftime_now('%d %B %Y') }}" + turns)
    with (
        Engine(model, cache_dir=tmp_path / "cache") as engine,
        pytest.MonkeyPatch.context() as patch,
    ):
        for zone in ("Etc/GMT+12", "Etc/GMT-14"):  # their dates always differ
            patch.setenv("TZ", zone)
            time.tzset()
            reply = ask(engine, HISTORY, agent="a")
        assert "the date changed" in reply.cache.reason and "template_date" in reply.cache.reason
        engine.agents.rebuild("a")
    time.tzset()
