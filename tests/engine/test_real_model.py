"""SmolLM2-135M itself."""

import functools

import numpy as np
import pytest

from kvmem import Engine
from tests.helpers import follow_up, together
from tests.tiny import Stock, ask, conversation, distributions

WORDS = ["apple", "river", "tiger", "piano", "cloud", "lemon", "horse", "chair"]
FILLER = " ".join(f"Shelf {n} is empty." for n in range(30))


@pytest.fixture(scope="module")
def engine(smol, tmp_path_factory):
    with Engine(smol, cache_dir=tmp_path_factory.mktemp("cache")) as engine:
        yield engine


def test_a_fact_is_recalled_from_disk_exactly_as_from_memory(engine):
    first = conversation(f"{FILLER} The door code is 4821. {FILLER}", "Say hello.")
    second = follow_up(first, ask(engine, first, agent="a"), "What is the door code?")
    replies = []
    for namespace in ("stays", "leaves"):
        ask(engine, first, agent="a", namespace=namespace)
        engine.agents.evict("a", namespace=namespace) if namespace == "leaves" else engine.flush()
        replies.append(ask(engine, second, agent="a", namespace=namespace, max_tokens=16))
    assert [reply.cache.source for reply in replies] == ["memory", "disk"]
    assert replies[0].logprobs == replies[1].logprobs
    assert "4821" in replies[1].text


def test_no_code_word_crosses_over_in_a_batch_of_sixteen(engine):
    codes = [f"{word}{n + 10}" for n, word in enumerate(WORDS * 2)]
    calls = []
    for n, code in enumerate(codes):
        question = f"{FILLER[: 18 * n]} The code word is {code}. What is the code word?"
        messages = conversation("Be brief.", question, "The code word is")
        calls.append(functools.partial(ask, engine, messages, agent=code, max_tokens=6))
    for code, reply in zip(codes, together(engine, calls), strict=True):
        assert [other for other in codes if other in reply.text] == [code]


def test_16_bits_match_stock_mlx_lm(smol):
    messages = conversation("Be brief.", "What is the capital of France?")
    with Engine(smol, disk_budget=0, kv_bits=16) as engine:
        reply = ask(engine, messages, max_tokens=6, top_logprobs=49152)
    expected, got = Stock(smol).distributions(messages, reply), distributions(reply)
    assert (np.exp(expected) * (expected - got)).sum(-1).max() < 0.01  # bfloat16's own noise
