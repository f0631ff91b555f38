"""Steps that are queued ahead of time give what they would have given in turn."""

import functools
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from kvmem import Engine
from kvmem_core.backends.portable import group, lone
from kvmem_core.backends.shared import pacing
from kvmem_core.model import sampling
from tests.helpers import KERNELS, check, follow_up, inside, together
from tests.tiny import ask, conversation, distributions, text

# Without a GPU, the portable kernels stand in: they are lazy too.
KERNEL, DTYPE = ("cuda", "float16") if "cuda" in KERNELS else ("portable", "float32")
PROMPTS = [conversation(text(60 + 13 * n, n), "go on") for n in range(3)]
WORDS = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 4}
LIST_OF_WORDS = {"type": "json_schema", "json_schema": {"name": "words", "schema": WORDS}}


@pytest.fixture(autouse=True)
def sample_in_mlx(monkeypatch):
    monkeypatch.setattr(sampling, "device", SimpleNamespace(array_library=lambda: mx))


def started(folder, ahead):
    """An engine, and a list that gains an item for each step that it builds ahead."""
    engine, guesses = Engine(folder, disk_budget=0, kernels=KERNEL, speculate=False), []
    runner = inside(engine, lambda core: core.runner)
    runner.lookahead, follow = ahead, runner.network.follow
    runner.network.follow = lambda *args: guesses.append(None) or follow(*args)
    return engine, guesses


def assert_same(replies, expected):
    for reply, other in zip(replies, expected, strict=True):
        assert reply.text == other.text
        np.testing.assert_array_equal(distributions(reply), distributions(other))


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "deepseek_v3", "qwen3_5"])
def test_replies_and_the_next_turn_are_the_same(tiny, architecture):
    """One reply crosses a page, and one stops unforeseen, with a step queued behind it."""

    def talk(ahead):
        engine, guesses = started(tiny(architecture, dtype=DTYPE), ahead)
        with engine:
            say = functools.partial(ask, engine, temperature=1, seed=5)
            stop = say(PROMPTS[2], max_tokens=12, namespace="trial").text[-2:]
            assert bool(guesses) == ahead
            guesses.clear()
            replies = together(
                engine,
                [
                    functools.partial(say, PROMPTS[0], agent="a", max_tokens=40),
                    functools.partial(say, PROMPTS[1], agent="b", max_tokens=6, temperature=0),
                    functools.partial(say, PROMPTS[2], agent="c", max_tokens=40, stop=stop),
                ],
            )
            assert replies[2].finish_reason == "stop"
            assert len(guesses) > 30 if ahead else not guesses
            engine.flush()
            replies.append(say(follow_up(PROMPTS[2], replies[2], "and?"), agent="c"))
            assert replies[-1].usage.cached_tokens >= replies[2].usage.prompt_tokens
            check(engine)
            return replies

    assert_same(talk(ahead=True), talk(ahead=False))


@pytest.mark.parametrize(
    "options",
    [{"presence_penalty": 1.0}, {"response_format": LIST_OF_WORDS}],
    ids=["penalty", "grammar"],
)
def test_a_draw_that_needs_the_token_before_gets_it(tiny, options):
    def replies(ahead):
        engine, guesses = started(tiny(dtype=DTYPE), ahead)
        with engine:
            say = functools.partial(ask, engine, PROMPTS[0], max_tokens=32)
            shaped = say(**options)
            assert len(guesses) > 8 if ahead else not guesses
            assert shaped.text != say().text
            return [shaped]

    assert_same(replies(ahead=True), replies(ahead=False))


@pytest.mark.parametrize("architecture", ["llama", "deepseek_v3", "qwen3_5"])
def test_a_pass_that_starts_before_it_is_built_gives_the_same(tiny, monkeypatch, architecture):
    """A tiny model has too few layers to start early unless each layer is sent."""
    monkeypatch.setattr(pacing, "_LAYERS_AT_ONCE", 1)
    sent, send = [], mx.async_eval
    watched = SimpleNamespace(array=mx.array, async_eval=lambda x: sent.append(None) or send(x))
    monkeypatch.setattr(pacing, "mx", watched)

    def replies(early):
        engine, _ = started(tiny(architecture, dtype=DTYPE), ahead=True)
        with engine:
            network = inside(engine, lambda core: core.runner.network)
            network.starts_early = early
            network.replayer = None
            network.backend.paced_tokens = 1024
            sent.clear()
            first = ask(engine, PROMPTS[0], agent="a")
            second = ask(engine, follow_up(PROMPTS[0], first, "and?"), agent="a")
            assert bool(sent) == early
            return [first, second]

    assert_same(replies(early=True), replies(early=False))


def test_a_guess_that_fails_costs_nothing(tiny):
    def broken(*args):
        follow(*args)
        raise RuntimeError("out of luck")

    engine, guesses = started(tiny(dtype=DTYPE), ahead=True)
    with engine:
        say = functools.partial(ask, engine, PROMPTS[0], max_tokens=8, temperature=1, seed=1)
        expected = say(namespace="other")
        network = inside(engine, lambda core: core.runner.network)
        follow, network.follow = network.follow, broken
        guesses.clear()
        assert_same([say()], [expected])
        assert guesses


def test_a_gpus_lone_portable_decode_gives_the_plain_ones_reply(tiny, monkeypatch):
    """It reads packed pages, crosses into a new page, and has its next step queued."""
    calls, call, replies = [], lone.LoneAttention.__call__, []
    monkeypatch.setattr(lone.LoneAttention, "__call__", lambda *a: calls.append(1) or call(*a))
    for kind in ("cpu", "metal"):
        monkeypatch.setattr(group, "device", SimpleNamespace(kind=lambda kind=kind: kind))
        options = {"disk_budget": 0, "kernels": "portable", "speculate": False}
        with Engine(tiny("qwen3", head_dim=64), **options) as engine:
            inside(engine, lambda core: setattr(core.runner, "lookahead", True))
            calls.clear()
            prompt = conversation(text(145), "go on")
            replies.append(ask(engine, prompt, max_tokens=30, temperature=1, seed=1))
        assert bool(calls) == (kind == "metal")
    assert replies[0].text == replies[1].text
    assert replies[0].usage.prompt_tokens < 192 < replies[0].usage.prompt_tokens + 29
    np.testing.assert_allclose(*map(distributions, replies), atol=0.01)
