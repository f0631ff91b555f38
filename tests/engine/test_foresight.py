"""Foreseen prompts: what is learnt, what a guess may cost, and that it changes no answer."""

import datetime
import random
import threading
import time

import pytest

from kvmem import Engine
from kvmem_core.engine.foresight.habits import Call, Habits
from tests.helpers import ROUNDING, check, inside
from tests.store.fake import contents
from tests.tiny import ask, text

SYSTEM = {"role": "system", "content": text(70)}
LETTER = {64: 100}  # so that a reply is text, and encodes to the tokens that were sampled
CALL = {"id": "1", "type": "function", "function": {"name": "search", "arguments": "{}"}}


def say(role, content):
    return {"role": role, "content": content}


def last_messages(history, count=5):
    return [SYSTEM, *history[-count:]]


def last_turns(history):
    return [SYSTEM, *history[[i for i, m in enumerate(history) if m["role"] == "user"][-3:][0] :]]


def within_budget(history):
    starts = (i for i, message in enumerate(history) if message["role"] == "user")
    fitting = (i for i in starts if sum(len(m["content"]) + 12 for m in history[i:]) <= 4000)
    return [SYSTEM, *history[next(fitting) :]]


def rewriting(change):
    def view(history):
        old = [i for i, message in enumerate(history) if message["role"] == "tool"][:-2]
        return [SYSTEM] + [
            message | {"content": change(message["content"])} if index in old else message
            for index, message in enumerate(history)
        ]

    return view


def simulate(view, options=lambda history: {}, turns=40):
    """Return how many calls changed their prefix, and how many guesses were right and wrong."""
    rng, habits, history, finished = random.Random(0), Habits(), [], None
    changed = right = wrong = 0
    for turn in range(turns):
        uses_tool = turn % 3 > 0
        for role in ["user", "tool"] if uses_tool else ["user"]:
            guess = habits.forecast(finished) if finished and habits.reliable else None
            history.append(
                say(
                    role,
                    text(rng.randint(*(400, 430) if role == "tool" else (40, 60)), rng.random()),
                )
            )
            call = Call(view(history), options(history))
            if finished:
                changed += Call(call.messages[:-1], call.options) != finished
            if guess:
                hit = guess == Call(call.messages[:-1], call.options)
                right, wrong = right + hit, wrong + (not hit)
            habits.learn(finished, call)
            reply = say("assistant", text(rng.randint(100, 300), rng.random()))
            history.append(
                reply | {"tool_calls": [CALL]} if uses_tool and role == "user" else reply
            )
            finished = Call([*call.messages, history[-1]], call.options)
    return changed, right, wrong


@pytest.mark.parametrize(
    "view",
    [
        last_messages,
        last_turns,
        within_budget,
        rewriting(lambda content: "[cleared]"),
        rewriting(lambda content: content[:50] + "..."),
    ],
    ids=["messages", "turns", "budget", "cleared", "shortened"],
)
def test_an_edit_that_repeats_is_foreseen(view):
    changed, right, wrong = simulate(view)
    assert changed > 20 and right >= 0.8 * changed and wrong <= 0.1 * changed


def test_a_call_that_drops_its_tools_to_reflect_is_foreseen():
    changed, right, wrong = simulate(
        list, lambda h: {} if h[-1]["role"] == "tool" else {"tools": 1}
    )
    assert changed > 40 and right >= changed - 3 and not wrong


def test_a_history_that_only_grows_is_left_alone():
    assert simulate(list) == (0, 0, 0)


@pytest.mark.parametrize("seed", range(3))
def test_guessing_stops_for_an_agent_whose_guesses_miss(seed):
    rng = random.Random(seed)
    changed, _, wrong = simulate(lambda history: last_messages(history, rng.randint(4, 6)))
    assert wrong <= 0.1 * changed
    changed, _, wrong = simulate(list, lambda history: {"tools": rng.randrange(3)})
    assert wrong <= 0.15 * changed


def pause(engine):
    while inside(engine, lambda core: core.idle.guesses or core.scheduler.requests):
        time.sleep(0.005)


def talk(engine, turns, view=last_messages, history=None, **options):
    """Yield each turn's messages and reply, with a pause after it."""
    history = [] if history is None else history
    for _ in range(turns):
        history.append(say("user", text(60, len(history))))
        messages = view(history)
        reply = ask(engine, messages, logit_bias=LETTER, **{"agent": "a"} | options)
        history.append(say("assistant", reply.text))
        pause(engine)
        yield messages, reply


@pytest.mark.parametrize("agent", ["a", None])
@pytest.mark.parametrize("architecture", ["llama", "lfm2", "gemma3_text"])
def test_a_sliding_window_resumes_with_the_right_logits(tiny, stock, architecture, agent):
    with Engine(tiny(architecture), disk_budget=0, kv_bits=16) as engine:
        turns = list(talk(engine, 7, agent=agent))
        for messages, reply in turns[4:]:
            assert "foreseen" in reply.cache.reason and not reply.cache.lost_tokens
            assert reply.usage.prompt_tokens - reply.usage.cached_tokens < 80
            assert stock(tiny(architecture)).error(messages, reply) < ROUNDING
        stats = engine.stats()
        assert 0.7 * stats.guessed_tokens < stats.used_guessed_tokens < stats.guessed_tokens
        check(engine)


def test_a_window_under_a_running_clock_resumes(tiny):
    def view(history):
        now = f"{SYSTEM['content']}\nThe time: {datetime.datetime.now().isoformat()}"
        return [say("system", now), *history[-5:]]

    with Engine(tiny("lfm2"), disk_budget=0) as engine:
        *_, (_, reply) = talk(engine, 6, view)
    assert "foreseen" in reply.cache.reason and "volatile" in reply.cache.reason


def test_a_chat_with_a_schema_resumes_and_an_extraction_job_is_left_alone(tiny):
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": [text(40)]}}}
    with Engine(tiny(), disk_budget=0) as engine:
        list(talk(engine, 4, lambda history: [SYSTEM, history[-1]], response_format=schema))
        assert engine.stats().guessed_tokens == 0
        *_, (_, reply) = talk(engine, 3, lambda history: [SYSTEM, *history], response_format=schema)
    assert reply.usage.prompt_tokens - reply.usage.cached_tokens < 80


def test_prefetch_false_guesses_nothing(tiny):
    with Engine(tiny(), disk_budget=0, prefetch=False) as engine:
        *_, (_, reply) = talk(engine, 6)
        assert engine.stats().guessed_tokens == 0
    assert "lost 2 of its earlier messages" in reply.cache.reason
    assert (
        130 < reply.cache.lost_tokens < reply.usage.prompt_tokens - reply.usage.cached_tokens - 40
    )


def test_a_guess_is_never_saved_or_listed_and_goes_with_its_agent(tiny, tmp_path):
    def after_turns(folder, prefetch):
        with Engine(tiny(), cache_dir=folder, prefetch=prefetch) as engine:
            list(talk(engine, 5))
            engine.flush()
            info, memory = engine.agents.get("a"), engine.stats().memory_bytes
            engine.agents.delete("a")
            assert engine.stats().memory_bytes == 0 and text(60, 8).encode() not in contents(folder)
            check(engine)
        return info.branches, info.tokens, info.disk_bytes, memory

    *on, memory_on = after_turns(tmp_path / "on", True)
    *off, memory_off = after_turns(tmp_path / "off", False)
    assert on == off and memory_on > memory_off


def test_a_guess_never_costs_another_agent_its_memory(tiny):
    other = [say("user", text(400, "other"))]
    with Engine(tiny(), disk_budget=0, kv_bits=16, memory_budget="3MiB") as engine:
        history = []
        for _ in range(8):
            ask(engine, other, agent="other", max_tokens=1)
            ((_, reply),) = talk(engine, 1, history=history)
            assert engine.agents.get("other").tier == "hot"
            check(engine)
        assert "foreseen" in reply.cache.reason  # it took the room of the windows before it
        ask(engine, [say("user", text(500, "third"))], agent="third", max_tokens=1)
        assert not inside(engine, lambda core: bool(core.tiers.guesses))


def test_a_guess_yields_after_one_small_step_and_no_flush_waits_for_it(tiny, tmp_path, monkeypatch):
    with Engine(tiny(), cache_dir=tmp_path, prefill_chunk=512) as engine:
        history = [say(("user", "assistant")[n % 2], text(400, n)) for n in range(6)]
        list(talk(engine, 2, history=history))
        guessing, go_on = threading.Event(), threading.Event()

        def hold(plan, _):
            if any(request.turn.provisional for request in plan) and not guessing.is_set():
                guessing.set()
                go_on.wait(60)

        inside(engine, lambda core: core.observers.append(hold))
        history.append(say("user", text(400, "more")))
        ask(engine, last_messages(history), agent="a", logit_bias=LETTER)
        assert guessing.wait(60)
        monkeypatch.setattr("kvmem_core.engine.scheduler.IDLE_AFTER_SECONDS", 3600)
        handle = engine.submit([say("user", "hi")], agent="b", max_tokens=1)
        before = engine.stats().guessed_tokens
        go_on.set()
        handle.result()
        assert engine.stats().guessed_tokens - before == 64
        engine.flush()
        assert inside(engine, lambda core: [guess.provisional for guess in core.idle.guesses])[0]
