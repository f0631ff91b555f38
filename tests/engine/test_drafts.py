"""Drafts change how many steps a reply takes, and nothing else."""

import functools
import random
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from kvmem import Engine
from kvmem_core.chat.constraint import constraint
from kvmem_core.engine import speculation
from kvmem_core.engine.drafter import Drafter
from kvmem_core.model import sampling
from tests.helpers import KERNELS, ROUNDING, check, follow_up, record_batches, together
from tests.tiny import ask, conversation, distributions, text

FAMILIES = ["llama", "gemma3_text", "gpt_oss", "deepseek_v3", "gemma2"]
RECURRENT = ["qwen3_5", "granitemoehybrid", "lfm2"]
WORDS = {"type": "array", "items": {"enum": ["yes", "no", "perhaps"]}, "minItems": 12}
MANNERS = [
    {},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.01},
    {"temperature": 1, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
    {
        "temperature": 1,
        "response_format": {"type": "json_schema", "json_schema": {"schema": WORDS}},
    },
    {"temperature": 1, "stop": ["a", "b", "c", "d", "e", "f"], "logit_bias": {70: 2}},
]


@pytest.fixture(autouse=True)
def free_drafts(monkeypatch):
    """Whether a step drafts depends on the clock, unless wider steps cost nothing."""
    costs = [1.0] * len(speculation.WIDTHS)
    monkeypatch.setattr(speculation.StepCosts, "relative", lambda self, shape: costs)


def tokens_of(reply):
    return [step.token_id for step in reply.logprobs]


def flawed_oracle(replies, chance):
    """Stands in for the drafter: what was really said, with a wrong token now and then."""

    class Oracle:
        def __init__(self, context, history, record):
            self.start = np.flatnonzero(context == 256)[-1] + len("_assistant\n")  # of the reply
            self.said = replies[self.start]

        def propose(self, tokens, forced):
            draft = self.said[len(tokens) - self.start :][: chance.randint(0, 9)]
            draft = [token if chance.random() < 0.8 else (token + 1) % 256 for token in draft]
            return draft, [0.99**place for place in range(len(draft))]

    return Oracle


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("architecture", FAMILIES + RECURRENT)
def test_the_same_tokens_with_drafts_on_and_off(tiny, tmp_path, monkeypatch, architecture, kernels):
    """Replies cross a page, alone and in a batch. The next turn reads what they stored."""
    chance, said = random.Random(architecture + kernels), {}
    monkeypatch.setattr(speculation, "Drafter", flawed_oracle(said, chance))
    lengths = chance.sample(range(50, 80), len(MANNERS))
    prompts = [conversation(text(length, length), "go on") for length in lengths]
    calls = [
        {"agent": str(n), "seed": chance.randrange(1000), "max_tokens": 36, **manner}
        for n, manner in enumerate(chance.sample(MANNERS, len(MANNERS)))
    ]

    def talk(speculate):
        options = {"cache_dir": tmp_path / str(speculate), "kernels": kernels, "kv_bits": 16}
        with Engine(tiny(architecture), speculate=speculate, **options) as engine:
            asks = [
                functools.partial(ask, engine, p, **c) for p, c in zip(prompts, calls, strict=True)
            ]
            replies = [call() for call in asks[:3]] + together(engine, asks[3:])
            check(engine)
        with Engine(tiny(architecture), speculate=False, **options) as engine:
            turns = [follow_up(p, reply, "and?") for p, reply in zip(prompts, replies, strict=True)]
            return replies + [ask(engine, turn, agent=str(n)) for n, turn in enumerate(turns)]

    plain = talk(speculate=False)
    said |= {reply.usage.prompt_tokens: tokens_of(reply) for reply in plain}
    drafted = talk(speculate=True)
    for reply, expected in zip(drafted, plain, strict=True):
        assert tokens_of(reply) == tokens_of(expected)
        assert (reply.text, reply.finish_reason) == (expected.text, expected.finish_reason)
        assert reply.usage.cached_tokens == expected.usage.cached_tokens
        np.testing.assert_allclose(
            distributions(reply), distributions(expected), atol=20 * ROUNDING
        )
        assert expected.usage.drafted_tokens == 0
    accepted = sum(reply.usage.accepted_tokens for reply in drafted)
    assert 15 < accepted < sum(reply.usage.drafted_tokens for reply in drafted)


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_rejected_token_is_never_sealed(tiny, monkeypatch, kernels):
    """At 4 bits, a wrong key in a page would move the scales of the whole page."""
    said, prompt = {}, conversation(text(70), "go on")
    monkeypatch.setattr(speculation, "Drafter", flawed_oracle(said, random.Random(0)))
    replies = []
    for speculate in (False, True):
        with Engine(tiny(), disk_budget=0, kernels=kernels, speculate=speculate) as engine:
            replies.append(ask(engine, prompt, max_tokens=110, temperature=1, seed=1))
        said[replies[0].usage.prompt_tokens] = tokens_of(replies[0])
    assert tokens_of(replies[1]) == tokens_of(replies[0])
    assert 30 < replies[1].usage.accepted_tokens < replies[1].usage.drafted_tokens
    np.testing.assert_allclose(*map(distributions, replies), atol=max(0.02, 20 * ROUNDING))


def test_on_a_gpu_a_draft_under_a_grammar_is_sampled_in_one_draw(tiny, monkeypatch):
    said, replies, draws, wait = {}, [], [], sampling.Draw.wait
    monkeypatch.setattr(sampling, "device", SimpleNamespace(array_library=lambda: mx))
    monkeypatch.setattr(sampling.Draw, "wait", lambda self: draws.append(1) or wait(self))
    monkeypatch.setattr(speculation, "Drafter", flawed_oracle(said, random.Random(0)))
    monkeypatch.setattr(constraint, "_FORESIGHT_SECONDS", 60)
    for speculate in (False, True):
        with Engine(tiny(), disk_budget=0, kernels="portable", speculate=speculate) as engine:
            steps, prompt = record_batches(engine), conversation(text(20), "go on")
            draws.clear()
            replies.append(ask(engine, prompt, max_tokens=70, seed=1, **MANNERS[4]))
        said[replies[0].usage.prompt_tokens] = tokens_of(replies[0])
    assert tokens_of(replies[1]) == tokens_of(replies[0])
    assert 20 < replies[1].usage.accepted_tokens < replies[1].usage.drafted_tokens
    assert len(draws) <= len(steps)


def test_an_agent_drafts_from_its_own_past_alone_even_after_a_restart(tiny, tmp_path):
    def say(engine, **options):
        steps = record_batches(engine)
        reply = ask(engine, conversation(text(30), "go on"), max_tokens=60, **sampled, **options)
        return reply, len(steps)

    sampled = {"temperature": 2, "seed": 3, "logit_bias": dict.fromkeys(range(64, 90), 30)}
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        first, _ = say(engine, agent="a")
    assert first.usage.accepted_tokens < 10
    with Engine(tiny(), cache_dir=tmp_path) as engine:
        again, steps = say(engine, agent="a")
        assert again.text == first.text
        assert again.usage.accepted_tokens > 45
        assert steps < 20
        assert say(engine, agent="b")[0].usage.accepted_tokens < 10
        assert say(engine, agent="a", namespace="other")[0].usage.accepted_tokens < 10
        engine.agents.delete("a")
        assert say(engine, agent="a")[0].usage.accepted_tokens < 10


def test_a_stream_with_drafts_adds_up_to_the_reply(tiny):
    options = {"agent": "a", "max_tokens": 50, "temperature": 1, "seed": 2}
    with Engine(tiny(), disk_budget=0) as engine:
        first = engine.chat(prompt := conversation(text(30), "go on"), **options)
        chunks = list(engine.stream(prompt, **options))
    assert "".join(chunk.text for chunk in chunks) == first.text
    assert chunks[-1].reply.usage.accepted_tokens > 20


def test_tokens_that_a_grammar_forces_are_drafts(tiny, monkeypatch):
    monkeypatch.setattr(Drafter, "_match", lambda self, end: [])
    schema = {"const": {"a_long_and_fixed_name": "and a long fixed value"}}
    shape = {"type": "json_schema", "json_schema": {"schema": schema}}
    with Engine(tiny(), disk_budget=0) as engine:
        reply = engine.chat(conversation("be brief", "go on"), response_format=shape, temperature=0)
    assert reply.finish_reason == "stop"
    assert reply.usage.accepted_tokens == reply.usage.drafted_tokens > 25
