"""Every supported kind of layer gives mlx-lm's logits, by every route through the cache."""

import functools

import numpy as np
import pytest

from kvmem import Engine
from tests.helpers import KERNELS, ROUNDING, check, follow_up, inside, record_batches, together
from tests.tiny import ARCHITECTURES, Packing, ask, conversation, distributions, text

# By the model's dtype and `kv_bits`. At 4 bits the reference packs its cache as we do, but in
# float16 the two round differently, which moves some values to the next code.
BOUNDS = {"float32": {16: ROUNDING, 4: 0.02}, "float16": {16: 0.005, 4: 0.03}}
SHARP_BOUND = 0.06  # in place of that 0.03, for the tiny ministral3: it scales its queries up
WRONG_PAGE = 0.1  # the least that one wrong page moves the logits of any architecture
LATENT = ("deepseek_v3", "glm4_moe_lite")
# The fused CUDA kernels take 16-bit models only.
SETUPS = [(kernels, "float16" if kernels == "cuda" else "float32") for kernels in KERNELS]


@pytest.mark.parametrize("kernels, dtype", SETUPS)
@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_solo_batched_restarted_and_edited(
    tiny, stock, tmp_path, architecture, bits, kernels, dtype
):
    folder = tiny(architecture, dtype=dtype)
    options = {"cache_dir": tmp_path, "kv_bits": bits, "kernels": kernels, "prefill_chunk": 64}

    reference = stock(folder) if bits == 16 else Packing(folder, architecture in LATENT)

    bound = BOUNDS[dtype][bits]
    if (architecture, dtype, bits) == ("ministral3", "float16", 4):
        bound = SHARP_BOUND

    def right(messages, reply):
        assert reference.error(messages, reply) < bound

    first = conversation(text(130), text(70, 1))
    with Engine(folder, **options) as engine:
        assert kernels != "cuda" or inside(engine, lambda core: core.model.route.shortcuts)
        reply = ask(engine, first, agent="a")
        right(first, reply)
        second = follow_up(first, reply, text(80, 2))
        earlier = engine.count_tokens(second[:-1]) - 1  # the last one sampled is not computed
        engine.flush()
        engine.agents.fork("a", "twin")

    with Engine(folder, **options) as engine:
        batches = record_batches(engine)
        # A restored agent, a short new one and one far past any window.
        prompts = {"a": second, "b": conversation("", "hi"), "c": conversation(text(140, 3), "so")}
        calls = [
            functools.partial(ask, engine, m, agent=a, max_tokens=8) for a, m in prompts.items()
        ]
        engine.agents.prefetch("a")
        replies = together(engine, calls)
        for messages, reply in zip(prompts.values(), replies, strict=True):
            right(messages, reply)
        assert max(len(batch) for batch in batches) == 3
        assert replies[0].usage.cached_tokens >= earlier
        check(engine)

    with Engine(folder, **options) as engine:
        edited = [*second[:-1], {"role": "user", "content": text(50, 4)}]
        reply = ask(engine, edited, agent="a")
        right(edited, reply)
        assert (reply.cache.source, reply.cache.match) == ("disk", "diverge")
        assert reply.usage.cached_tokens >= earlier - earlier % 64
        assert "messages[3] (user) differs" in reply.cache.reason
        check(engine)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_bounds_would_catch_a_wrong_history(tiny, stock, architecture):
    """One page of other text, as a stale cache would have it, is beyond every bound."""
    folder = tiny(architecture)
    with Engine(folder, disk_budget=0, kv_bits=16) as engine:
        reply = ask(engine, conversation(text(130), "hi"))
        fast = inside(engine, lambda core: core.model.route.paged_decode)
    stale = text(130)[:56] + text(64, 9) + text(130)[120:]  # the template takes eight tokens
    assert stock(folder).error(conversation(stale, "hi"), reply) > WRONG_PAGE > SHARP_BOUND
    assert fast == (architecture != "gemma2")


@pytest.mark.parametrize("architecture", ["llama", "gemma4", "deepseek_v3", "qwen3_5"])
@pytest.mark.parametrize("kernels", KERNELS)
def test_disk_and_memory_give_identical_logits(tiny, tmp_path, architecture, kernels):
    first = conversation(text(300), "hello")
    options = {"kernels": kernels, "prefill_chunk": 128}
    with Engine(tiny(architecture), cache_dir=tmp_path / "a", **options) as engine:
        second = follow_up(first, ask(engine, first, agent="a"), "more")
        engine.flush()
        from_memory = ask(engine, second, agent="a")
    with Engine(tiny(architecture), cache_dir=tmp_path / "b", **options) as engine:
        ask(engine, first, agent="a")
    with Engine(tiny(architecture), cache_dir=tmp_path / "b", **options) as engine:
        from_disk = ask(engine, second, agent="a")
    assert (from_memory.cache.source, from_disk.cache.source) == ("memory", "disk")
    np.testing.assert_array_equal(distributions(from_disk), distributions(from_memory))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("architecture", ["gemma3_text", "gpt_oss"])
def test_prompts_around_the_window(tiny, stock, architecture, kernels):
    folder = tiny(architecture)
    with Engine(folder, disk_budget=0, kv_bits=16, kernels=kernels) as engine:
        empty = engine.count_tokens([{"role": "user", "content": "x"}]) - 1
        for length in (31, 32, 33, 100):
            messages = [{"role": "user", "content": text(length - empty, length)}]
            reply = ask(engine, messages)
            assert reply.usage.prompt_tokens == length
            assert stock(folder).error(messages, reply) < ROUNDING


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    "architecture, options",
    [
        ("llama", {"dtype": "bfloat16"}),
        ("llama", {"dtype": "float16"}),
        ("qwen3_moe", {"dtype": "bfloat16", "bits": 4}),
        ("gemma3_text", {"dtype": "bfloat16", "bits": 8}),
        ("qwen3_5", {"dtype": "bfloat16"}),
        ("deepseek_v3", {"dtype": "bfloat16", "first_k_dense_replace": 2}),
    ],
)
def test_half_precision_and_quantized_weights(
    tiny, stock, tmp_path, architecture, options, kernels
):
    if "bits" in options and "cuda" in KERNELS:
        pytest.skip("MLX takes minutes to compile these products")
    folder, messages = tiny(architecture, **options), conversation(text(150), "hello")
    for source in ("none", "disk"):
        with Engine(folder, cache_dir=tmp_path, kv_bits=8, kernels=kernels) as engine:
            reply = ask(engine, messages)
        assert reply.cache.source == source
        assert stock(folder).error(messages, reply) < 0.05
