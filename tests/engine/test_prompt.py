"""A prompt whose identity, input and positions differ, through the whole engine."""

import dataclasses

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import cache

from kvmem import Engine
from kvmem_core.engine.drafter import AcceptanceRates, Drafter
from kvmem_core.model.model import Model
from kvmem_core.model.network import Route
from kvmem_core.prompt import Placeholder
from tests.helpers import BOUNDS, check
from tests.tiny import ask, conversation, distributions, text

MESSAGES = conversation(text(300), "hi")
PICTURE = Placeholder(start=100, end=170, input_id=7, positions=9)
DENSE = Route(paged_decode=False, paged_prefill=False, mixed=False)


def show(engine, content, placeholder=PICTURE):
    """Make every prompt of the engine hold a placeholder, whose ids come from `content`."""
    chat = engine._preparer.chat

    def prompt(*arguments):
        plain = type(chat).prompt(chat, *arguments)
        tokens = plain.tokens.copy()
        run = tokens[placeholder.start : placeholder.end]
        run[:] = np.random.default_rng(content).integers(-(2**31), -1, len(run))
        shown = dataclasses.replace(plain, tokens=tokens, placeholders=(placeholder,))
        shown.end = plain.end
        return shown

    chat.prompt = prompt


class Shifted(cache.KVCache):
    """mlx-lm's cache, which gives the model an offset other than its length."""

    shift = 0

    def update_and_fetch(self, keys, values):
        self.offset -= self.shift
        both = super().update_and_fetch(keys, values)
        self.offset += self.shift
        return both


def error(stock, reply, shift):
    tokens = stock.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)
    tokens[PICTURE.start : PICTURE.end] = [PICTURE.input_id] * (PICTURE.end - PICTURE.start)
    tokens += [step.token_id for step in reply.logprobs[:-1]]
    caches = [Shifted() for _ in stock.model.layers]
    stock.model(mx.array([tokens[: PICTURE.end]]), cache=caches)
    for each in caches:
        each.shift = shift
        each.offset += shift
    logits = stock.model(mx.array([tokens[PICTURE.end :]]), cache=caches)[0, -len(reply.logprobs) :]
    expected = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    return ((distributions(reply) - expected).std(-1) / expected.std(-1)).max()


@pytest.mark.parametrize("dense", [False, True])
def test_the_model_reads_the_inputs_at_their_positions(tiny, stock, tmp_path, monkeypatch, dense):
    if dense:
        monkeypatch.setattr(Model, "_routes", lambda self, spec: iter([DENSE]))
    for source in ("none", "disk"):
        with Engine(tiny(), cache_dir=tmp_path, kv_bits=16, prefill_chunk=128) as engine:
            show(engine, 1)
            reply = ask(engine, MESSAGES, agent="a", max_tokens=12)
            check(engine)
        assert reply.cache.source == source
        assert error(stock(tiny()), reply, 9 - 70) < BOUNDS[16]
        assert error(stock(tiny()), reply, 0) > 0.03


def test_a_window_goes_by_indices_whatever_the_route(tiny, monkeypatch):
    def answer():
        with Engine(tiny("gemma3_text"), disk_budget=0, kv_bits=16, prefill_chunk=64) as engine:
            show(engine, 1)
            return distributions(ask(engine, MESSAGES))

    paged = answer()
    monkeypatch.setattr(Model, "_routes", lambda self, spec: iter([DENSE]))
    assert ((answer() - paged).std(-1) / paged.std(-1)).max() < BOUNDS[16]


def test_other_content_with_the_same_input_shares_only_what_comes_before(tiny):
    with Engine(tiny(), disk_budget=0) as engine:
        cached = []
        for content in (1, 2, 1):
            show(engine, content)
            reply = engine.chat(MESSAGES, agent=str(content), max_tokens=3, repetition_penalty=1.3)
            cached.append(reply.usage.cached_tokens)
        assert cached[:2] == [0, 64] and cached[2] > PICTURE.end


def test_a_draft_stops_at_a_placeholder():
    seen, latest = np.int32([1, 2, 3, 4, -50, -60, 5]), np.int32([9, 1, 2])
    for context, history in [(np.concatenate([seen, latest]), []), (latest, [seen])]:
        assert Drafter(context, history, AcceptanceRates()).propose(context)[0] == [3, 4]
