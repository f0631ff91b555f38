"""Images through the engine: what is reused, and when the tower runs."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvmem import ContextLengthError, Engine, InvalidRequestError, image_block
from kvmem_core.cache.keys import Chain
from kvmem_core.options import Options
from tests.helpers import BOUNDS, KERNELS, check, follow_up, inside, record_batches, together
from tests.tiny import ask, conversation, distributions, text
from tests.vision.pictures import TILE_TOKENS, noise, tiles_run, user

OPENING = text(150)
TILES = 5  # of a picture of 64 x 64


@pytest.fixture(scope="module")
def engine(seeing):
    with Engine(seeing, disk_budget=0, kv_bits=16, prefill_chunk=64) as engine:
        yield engine


def distance(a, b):
    return ((distributions(a) - distributions(b)).std(-1) / distributions(b).std(-1)).max()


def test_another_picture_is_a_miss_from_that_picture_on(engine):
    first = ask(engine, [user(OPENING, noise(1), "what?")], agent="first")
    before = tiles_run(engine)
    other = ask(engine, [user(OPENING, noise(2), "what?")], agent="other")
    assert tiles_run(engine) == before + TILES
    assert 128 <= other.usage.cached_tokens <= 160
    assert distance(first, other) > 0.02

    again = ask(engine, [user(OPENING, noise(1), "what?")], agent="first")
    assert again.usage.cached_tokens == again.usage.prompt_tokens - 1
    assert again.usage.images == 1
    assert tiles_run(engine) == before + TILES
    assert distance(first, again) < BOUNDS[16]
    check(engine)


def test_a_restart_resumes_without_the_tower(seeing, engine, tmp_path):
    messages = [user(OPENING, noise(3), "what?")]
    with Engine(seeing, cache_dir=tmp_path, kv_bits=16) as first:
        messages = follow_up(messages, ask(first, messages, agent="a"), "more")
    with Engine(seeing, cache_dir=tmp_path, kv_bits=16) as second:
        resumed = ask(second, messages, agent="a")
        assert inside(second, lambda core: "tower" not in vars(core.model))
    assert resumed.cache.source == "disk"
    assert resumed.usage.cached_tokens > 0.9 * resumed.usage.prompt_tokens
    assert distance(resumed, ask(engine, messages, cache_salt="cold")) < BOUNDS[16]


def test_others_decode_between_the_layers_of_a_tower(engine):
    talking = conversation("s", "hello")
    looking = [user(noise(4), "and", noise(5, (32, 32)))]
    batches = record_batches(engine)
    calls = [
        functools.partial(ask, engine, talking, max_tokens=60, logit_bias={257: -100}),
        functools.partial(ask, engine, looking, repetition_penalty=1.2),
    ]
    _, batched = together(engine, calls)
    first_image_step = next(at for at, batch in enumerate(batches) if (0, 64) in batch)
    assert first_image_step > 4
    alone = ask(engine, looking, repetition_penalty=1.2, cache_salt="alone")
    assert distance(batched, alone) < BOUNDS[16]


def test_a_picture_that_an_edit_moves_is_not_looked_at_again(engine):
    ask(engine, [user("one", noise(6), "two", noise(7))], agent="window")
    before = tiles_run(engine)
    moved = ask(engine, [user("one", "two", noise(7))], agent="window")
    assert tiles_run(engine) == before
    assert "messages[0] (user) has other images" in moved.cache.reason
    cold = ask(engine, [user("one", "two", noise(7))], cache_salt="stranger")
    assert tiles_run(engine) == before + TILES
    assert distance(moved, cold) < BOUNDS[16]


def test_a_tool_result_shows_its_picture(engine):
    def after(seed):
        call = {"id": "1", "function": {"name": "screenshot", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "1", "content": [image_block(noise(seed))]}
        return ask(engine, [user("look"), {"role": "assistant", "tool_calls": [call]}, result])

    assert after(8).usage.images == 1
    assert distance(after(8), after(9)) > 0.02


def test_typed_tokens_stay_text(engine):
    typed = "<image><fake_token_around_image>"
    plain = engine.count_tokens([user(noise(1))])
    reply = ask(engine, [user(noise(1), typed)])
    assert reply.usage.prompt_tokens == plain + len(typed)


@pytest.mark.parametrize(
    ("options", "detail", "tiles"),
    [
        ({}, None, 17),
        ({"image_tokens": 100}, None, 5),
        ({"image_tokens": 1}, None, 1),
        ({"image_tokens": 100}, "low", 1),
        ({"image_tokens": 100}, "high", 17),
    ],
)
def test_a_large_picture_is_scaled_to_its_tokens(engine, options, detail, tiles):
    messages = [user(image_block(noise(1, (500, 500)), detail=detail))]
    text = engine.render(messages, **options)
    assert text.count("<image>") == tiles
    prompt = engine._preparer.request(messages, options, prime=False).prompt
    assert (prompt.tokens < 0).sum() == tiles * TILE_TOKENS
    assert engine.count_tokens(messages, **options) == len(prompt.tokens)


def test_too_many_pictures_are_a_context_error(engine):
    with pytest.raises(ContextLengthError):
        engine.chat([user(*[image_block(noise(1, (128, 128)))] * 5000)])


def test_checkpoints_stand_before_the_oldest_picture(engine):
    def prompt(first):
        messages = [*conversation(text(70), "hi", "hello"), user(text(90), first), user(noise(2))]
        return engine._preparer.chat.prompt(messages, Options())

    whole = prompt(noise(1))
    dropped = prompt("(dropped)")
    parting = np.flatnonzero(whole.tokens[:300] != dropped.tokens[:300])[0]
    assert parting - max(at for at in whole.checkpoints() if at <= parting) <= 2


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 130), st.integers(1, 90), st.integers(1, 90), st.data())
def test_different_pictures_share_no_page_past_their_first_token(engine, lead, wide, high, data):
    image = noise(0, (wide, high))
    other = image.copy()
    place = data.draw(st.integers(0, wide - 1)), data.draw(st.integers(0, high - 1))
    other.putpixel(place, tuple((value + 128) % 256 for value in image.getpixel(place)))
    chat = engine._preparer.chat
    a, b = (chat.prompt([user(text(lead), each, text(70))], Options()) for each in (image, other))
    first = a.placeholders[0].start
    chains = [Chain(b"", prompt.tokens) for prompt in (a, b)]
    for end in range(1, len(a.tokens) + 1):
        assert (chains[0].key(0, end) == chains[1].key(0, end)) == (end <= first)


def test_a_model_whose_tower_we_cannot_run_says_so(tiny):
    with Engine(tiny(vision_config="present"), disk_budget=0) as engine:
        assert not engine.sees
        with pytest.raises(InvalidRequestError, match="cannot run the vision of llama"):
            engine.chat([user(noise(1))])


@pytest.mark.parametrize("kernels", KERNELS)
def test_at_4_bits_text_is_packed_and_pictures_are_not(seeing, engine, tmp_path, kernels):
    def packed(engine):
        return inside(engine, lambda core: len(core.pages.packed[0].pages))

    def opened():
        return Engine(seeing, cache_dir=tmp_path, kernels=kernels, prefill_chunk=64)

    pictures = [user(noise(10, (128, 128)), "what?")]
    with opened() as first:
        assert distance(ask(first, pictures, agent="a"), ask(engine, pictures)) < 0.02
        assert packed(first) == 0
        mixed = [user(text(200), noise(11, (128, 128)), text(200))]
        warm = ask(first, mixed, agent="b")
        assert packed(first) in (4, 5)
    with opened() as second:
        calls = [functools.partial(ask, second, mixed, agent="b"), lambda: ask(second, pictures)]
        resumed, _ = together(second, calls)
        check(second)
    assert resumed.cache.source == "disk" and resumed.usage.cached_tokens > 640
    assert distance(resumed, warm) < 0.02


def test_the_budget_allows_for_exact_pictures(seeing):
    with Engine(seeing, disk_budget=0, memory_budget="1MiB", prefill_chunk=64) as engine:
        pictures = [user(*[noise(seed, (128, 128)) for seed in range(4)])]
        assert engine.count_tokens(pictures) < engine.capacity
        with pytest.raises(ContextLengthError, match="memory_budget"):
            engine.chat(pictures)
        assert engine.chat([user(noise(1, (128, 128)))], max_tokens=3).usage.images == 1
